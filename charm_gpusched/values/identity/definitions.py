"""What a function or a class is made of, leaving out whatever does not change its behaviour."""

import dataclasses
import dis
import enum
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from ...base.program.callables import innermost
from ...base.program.user_code import is_installed, is_standard

_GENERATED = ("<string>", "<attrs generated")
_SCALARS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, os.PathLike)
_CALL_FLAGS = (
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
)


def is_library(cls: type) -> bool:
    """Whether a class comes with Python or an installed package, not from the user's files."""
    module = sys.modules.get(cls.__module__)
    if cls.__module__ == "__main__":
        return False
    if file := getattr(module, "__file__", None):
        return is_installed(file) or is_standard(file)
    immutable_type = 1 << 8  # Only classes written in C have this flag.
    return cls.__module__ in sys.stdlib_module_names or bool(cls.__flags__ & immutable_type)


def name_of(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def code_parts(code: CodeType) -> tuple[object, ...]:
    """Bytecode with its constants in place, which leaves out the docstring and line numbers."""
    steps: list[tuple[str, object]] = []
    for step in _instructions(code):
        if step.opname == "STORE_NAME" and step.argval == "__firstlineno__":
            steps.pop()
        elif step.opcode in dis.hasconst and step.arg is not None:
            steps.append((step.opname, code.co_consts[step.arg]))
        else:
            steps.append((step.opname, step.arg))
    return (
        steps,
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        code.co_flags & _CALL_FLAGS,
        getattr(code, "co_exceptiontable", b""),
    )


def _global_names(code: CodeType) -> Iterator[str]:
    for step in _instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def neighbours(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The functions and classes of its own module that a function names."""
    module = function.__globals__.get("__name__")
    for name in _global_names(function.__code__):
        value = function.__globals__.get(name)
        inner = innermost(value)
        if isinstance(inner, FunctionType | type) and inner.__module__ == module:
            # The object behind a global bound method is data, like any other global object.
            yield f"{module}.{name}", inner if isinstance(value, MethodType) else value


def class_parts(cls: type) -> dict[str, object]:
    """The methods that its author wrote, and its public constants."""
    parts: dict[str, object] = {}
    for name, member in vars(cls).items():
        if methods := [method for method in _methods(member) if _is_written(method)]:
            parts[name] = (type(member).__name__, methods)
        elif name.startswith("_") or issubclass(cls, enum.Enum):
            continue  # Python and libraries cache things under private names, when they like.
        elif isinstance(member, type) or _is_plain(member):
            parts[name] = member
    if issubclass(cls, enum.Enum):
        parts["<members>"] = {name: member.value for name, member in cls.__members__.items()}
    elif dataclasses.is_dataclass(cls):
        parts["<fields>"] = [
            (field.name, field.default_factory if callable(field.default_factory) else None)
            for field in dataclasses.fields(cls)
        ]
    elif issubclass(cls, tuple):
        parts["<fields>"] = (getattr(cls, "_fields", ()), getattr(cls, "_field_defaults", {}))
    return parts


def _methods(member: object) -> list[Any]:
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    if isinstance(member, property):
        return [member.fget, member.fset, member.fdel]
    if isinstance(member, functools.cached_property):
        return [member.func]
    if isinstance(member, functools.partialmethod):
        return [functools.partial(member.func, *member.args, **member.keywords)]
    return [member]


def _is_written(method: object) -> bool:
    """False for what dataclasses, enums and the like add, which varies with Python's version."""
    function = innermost(method)
    if not isinstance(function, FunctionType):
        return False
    file = function.__code__.co_filename
    return not file.startswith(_GENERATED) and not is_standard(file)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, tuple | list | set | frozenset):
        return all(map(_is_plain, value))
    return isinstance(value, _SCALARS)
