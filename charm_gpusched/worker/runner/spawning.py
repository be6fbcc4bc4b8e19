"""Gives the caller's globals to a process that a task starts with `spawn` or `forkserver`.

Such a child finds the script's functions by importing the script, and the plain form has none to
import. A `multiprocessing.Pool` whose worker cannot load its function waits for ever.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ...base.program.interpreter import after_import
from ...caller_state.mirror import Mirror
from ...values.serialize import Parcel, Payload

_mirror: Mirror | None = None


class _Inheritance(NamedTuple):
    """Sets the child's path and globals when it is unpickled, which the child does first of all."""

    path: list[str]
    state: Payload

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, tuple(self)


def pass_globals_on(state: Callable[[], Payload]) -> None:
    """Have `multiprocessing` send each new child the globals that `state` returns then."""

    def hook(spawn: Any) -> None:
        stock = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {
            **stock(name),
            "charm_gpusched": _Inheritance(list(sys.path), state()),
        }

    after_import("multiprocessing.spawn", hook)


def _inherit(path: list[str], state: Payload) -> None:
    global _mirror
    sys.path[:] = path
    _mirror = Mirror(lambda _: None)  # It keeps the caller's classes and functions alive.
    if isinstance(state, Parcel):
        with contextlib.suppress(Exception):  # The child may well not need any global.
            _mirror.follow(state)
    pass_globals_on(lambda: state)
