"""Looks inside functions, decorators and closures, without running any of the user's code."""

import functools
import sys
from types import CellType, MethodType
from typing import Any


def wrapped_by(value: object) -> Any:
    """Return the callable that a decorator has wrapped, or None."""
    # Not getattr: a `__getattr__` of the user's may answer anything.
    return getattr(value, "__dict__", {}).get("__wrapped__") if callable(value) else None


def innermost(value: Any) -> Any:
    """Return the callable inside any partials, bound methods and decorators."""
    for _ in range(sys.getrecursionlimit()):
        if isinstance(value, functools.partial):
            value = value.func
        elif isinstance(value, MethodType):
            value = value.__func__
        elif (inner := wrapped_by(value)) is not None:
            value = inner
        else:
            break
    return value


def cell_contents(cell: CellType) -> tuple[object, ...]:
    """Return a tuple of the value in a closure's cell, or an empty one if that is unassigned."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def methods_in(member: object) -> list[Any]:
    """Return the callables inside a class's property, static method or the like, or else itself."""
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    if isinstance(member, property):
        return [member.fget, member.fset, member.fdel]
    if isinstance(member, functools.cached_property):
        return [member.func]
    if isinstance(member, functools.partialmethod):
        return [functools.partial(member.func, *member.args, **member.keywords)]
    return [member]
