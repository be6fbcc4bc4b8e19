"""Reads compiled code: which names it uses, and which of its parts decide what it does."""

import dis
import functools
import inspect
from types import CodeType, FunctionType
from typing import NamedTuple

_READS = "LOAD_GLOBAL", "LOAD_NAME"
_CALL_FLAGS = (
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
)


class UsedNames(NamedTuple):
    """The names in a code object and in the functions and classes that are nested in it."""

    globals: tuple[str, ...]
    """The globals that it reads, assigns or deletes, in the order of their first use."""
    read: frozenset[str]
    assigned: frozenset[str]
    assigned_first: frozenset[str]
    """The globals that the outermost code assigns before it reads them."""
    imports: tuple[tuple[str, int], ...]
    """Each imported module, with its number of leading dots."""
    words: tuple[str, ...]
    """The names of globals, attributes and imports alike."""


@functools.lru_cache(4096)
def names_in(code: CodeType) -> UsedNames:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    first_use: dict[str, str] = {}
    for step in steps:
        if step.opname in (*_READS, "STORE_GLOBAL", "DELETE_GLOBAL"):
            first_use.setdefault(step.argval, step.opname)
    read = frozenset(step.argval for step in steps if step.opname in _READS)
    assigned = frozenset(step.argval for step in steps if step.opname == "STORE_GLOBAL")
    imports = [
        (step.argval, steps[at - 2].argval)  # The number of dots is loaded two steps earlier.
        for at, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    ]
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return UsedNames(
        tuple(dict.fromkeys([*first_use, *(name for each in inner for name in each.globals)])),
        read.union(*(each.read for each in inner)),
        assigned.union(*(each.assigned for each in inner)),
        frozenset(name for name, use in first_use.items() if use == "STORE_GLOBAL"),
        (*imports, *(name for each in inner for name in each.imports)),
        tuple(dict.fromkeys([*code.co_names, *(word for each in inner for word in each.words)])),
    )


def imports_of(function: FunctionType) -> list[str]:
    """Return the full names of the modules that the function's body imports."""
    package = function.__globals__.get("__package__") or ""
    imports = names_in(function.__code__).imports
    return [absolute_import(name, dots, package) for name, dots in imports]


def absolute_import(name: str, dots: int, package: str) -> str:
    """Return the module that `name`, with that many leading dots, means inside `package`."""
    return ".".join(filter(None, [package.rsplit(".", dots - 1)[0], name])) if dots else name


@functools.lru_cache(1024)
def code_parts(code: CodeType) -> tuple[object, ...]:
    """Return the bytecode with its constants in place, without the docstring and line numbers.

    Checkpoints store digests of this, so it must not change.
    """
    steps: list[tuple[str, object]] = []
    for step in dis.get_instructions(code):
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
