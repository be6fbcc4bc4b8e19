"""In the Charm4py form: tells whether a global is still what each runner has made for itself."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ..base.program import script
from ..values import origins
from ..values.serialize import Trace, pack, parts_of
from .references import Reference, attributes_of, names_in
from .snapshot import GlobalName, checksum, is_mapped_read_only, plain_checksum

_DEEPEST = 3


@dataclass
class _First:
    value: Any
    state: object
    plain: tuple[bytes | None] | None = None


_first: dict[GlobalName, _First] = {}


def is_unchanged(reference: Reference, trace: Trace) -> bool:
    """A module that was imported after `charm.start` counts from its first use in a call."""
    name, _, value = reference
    if name not in _first:
        if name.origin.module in script.modules_at_start:
            return False
        _first[name] = _First(value, _state(value, trace))
        return True
    first = _first[name]
    return first.value is value and first.state == _state(value, trace)


def first_plain_checksum(name: GlobalName) -> bytes | None:
    """Of a global that is unchanged."""
    first = _first[name]
    first.plain = first.plain or (plain_checksum(first.value),)
    return first.plain[0]


def _state(value: Any, trace: Trace, depth: int = 0) -> object:
    """Equal for as long as the value is, as far as that can be told."""
    if isinstance(value, FunctionType | type):
        trace.definitions.append(value)
        return id(value)
    is_charms = str(type(value).__module__).startswith("charm4py")
    if is_charms or isinstance(value, ModuleType | str | bytes) or is_read_only(value):
        return id(value)
    with contextlib.suppress(Exception):
        return checksum(parts_of(pack(value, trace=trace)))
    if isinstance(value, argparse.Namespace | SimpleNamespace) or origins.is_users(
        origins.namespace_of_class(type(value))
    ):
        trace.definitions.append(type(value))
        value = getattr(value, "__dict__", value)
    if depth < _DEEPEST and isinstance(value, dict | list | tuple):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return [_state(part, trace, depth + 1) for part in parts]
    return id(value)


def is_read_only(value: Any) -> bool:
    """Whether it is an array that nothing can write to, which need not be read at each call."""
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    if not isinstance(value, array) or value.flags.writeable or value.dtype.hasobject:
        return False
    return value.base is None or is_mapped_read_only(value)


def _note_start(program: script.Script) -> None:
    for name, _, value in _all_globals(program):
        with contextlib.suppress(Exception):  # A lazy proxy may refuse even `isinstance`.
            _first[name] = _First(value, _state(value, Trace(is_global=True)))


def _all_globals(program: script.Script) -> Iterator[Reference]:
    """Of the script, only those that one of its functions names: the rest need not be read."""
    code = compile(program.source, program.path, "exec", dont_inherit=True)
    functions = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    named = {word for function in functions for word in names_in(function).words}
    for module in list(sys.modules.values()):
        if type(module) is not ModuleType or not origins.is_users(namespace := vars(module)):
            continue
        origin = origins.Origin(module.__name__)
        for name, value in list(namespace.items()):
            if issubclass(type(value), type):
                yield from attributes_of(value)
            if not name.startswith("__") and (origin.module != "__main__" or name in named):
                yield Reference(GlobalName(origin, name), namespace, value)


script.at_start.append(_note_start)
