"""Picks out the parts of a function or class that decide its behaviour, for a fingerprint."""

import dataclasses
import enum
import os
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from ...base.program.bytecode import names_in
from ...base.program.callables import innermost, methods_in
from ...base.program.user_code import is_standard

_GENERATED = ("<string>", "<attrs generated")
_SCALARS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, os.PathLike)


def neighbours(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the functions and classes of its own module that a function names, with the names."""
    module = function.__globals__.get("__name__")
    for name in names_in(function.__code__).read:
        value = function.__globals__.get(name)
        inner = innermost(value)
        if isinstance(inner, FunctionType | type) and inner.__module__ == module:
            # The object behind a global bound method is data, like any other global object.
            yield f"{module}.{name}", inner if isinstance(value, MethodType) else value


def class_parts(cls: type) -> dict[str, object]:
    """Return the methods that the class's author wrote, and its public constants."""
    parts: dict[str, object] = {}
    for name, member in vars(cls).items():
        if methods := [method for method in methods_in(member) if _is_handwritten(method)]:
            parts[name] = (type(member).__name__, methods)
        elif name.startswith("_") or issubclass(cls, enum.Enum):
            continue  # Python and libraries cache things under private names, when they like.
        elif isinstance(member, type) or is_constant(member):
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


def _is_handwritten(method: object) -> bool:
    """Return False for what dataclasses and enums generate, which varies with Python's version."""
    function = innermost(method)
    if not isinstance(function, FunctionType):
        return False
    file = function.__code__.co_filename
    return not file.startswith(_GENERATED) and not is_standard(file)


def is_constant(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(is_constant, value.items()))
    if isinstance(value, tuple | list | set | frozenset):
        return all(map(is_constant, value))
    return isinstance(value, _SCALARS)
