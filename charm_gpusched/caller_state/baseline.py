"""Tells whether a global is still what the script's top level has made.

In the Charm4py form each runner runs the top level too, so such a global need not be sent.
"""

import argparse
import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ..base.program import script
from ..base.program.bytecode import names_in
from ..values import origins
from ..values.checksum import checksum
from ..values.serialize import Trace, pack, parts_of
from .plain_data import is_constant, plain_digest
from .references import Reference, attributes_of
from .snapshot import GlobalName

_DEEPEST = 3
"""How many levels of containers are searched for changes in a value that cannot be pickled."""


@dataclass
class _Original:
    """A global as the top level has left it."""

    value: Any
    state: object

    @functools.cached_property
    def digest(self) -> bytes | None:
        return plain_digest(self.value)


_originals: dict[GlobalName, _Original] = {}


def is_unchanged(reference: Reference, trace: Trace) -> bool:
    """Return True if a global is as it was at `charm.start`.

    For a module that was imported later, the first call records its state and returns True.
    """
    name, _, value = reference
    if name not in _originals:
        if name.origin.module in script.modules_at_start:
            return False
        _originals[name] = _Original(value, _state(value, trace))
        return True
    original = _originals[name]
    return original.value is value and original.state == _state(value, trace)


def original_digest(name: GlobalName) -> bytes | None:
    """Return the `plain_digest` of a global that `is_unchanged`."""
    return _originals[name].digest


def _state(value: Any, trace: Trace, depth: int = 0) -> object:
    """Return a checksum of the value's pickle or, failing that, the states or ids of its parts."""
    if isinstance(value, FunctionType | type):
        trace.definitions.append(value)
        return id(value)
    is_charms = str(type(value).__module__).startswith("charm4py")
    if is_charms or is_constant(value):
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


def _note_start(program: script.Script) -> None:
    for name, _, value in _all_globals(program):
        with contextlib.suppress(Exception):  # A lazy proxy may refuse even `isinstance`.
            _originals[name] = _Original(value, _state(value, Trace(is_global=True)))


def _all_globals(program: script.Script) -> Iterator[Reference]:
    """Yield the globals of the user's modules, and those of the script that its functions name."""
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
