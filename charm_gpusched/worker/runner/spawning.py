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
from ...runs.trials.context import Context, running_attempt
from ...values.serialize import Parcel
from ..execution import TaskExecutor


class _Inheritance(NamedTuple):
    """Sets the child's path and globals when it is unpickled, which the child does first of all."""

    path: list[str]
    parcels: list[Parcel]

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, tuple(self)


def pass_globals_on(parcels: Callable[[], list[Parcel]]) -> None:
    """Have `multiprocessing` send each new child the globals that `parcels` returns then."""

    def hook(spawn: Any) -> None:
        stock = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {
            **stock(name),
            "charm_gpusched": _Inheritance(list(sys.path), parcels()),
        }

    after_import("multiprocessing.spawn", hook)


def _inherit(path: list[str], parcels: list[Parcel]) -> None:
    sys.path[:] = path
    executor = TaskExecutor(Context("", -1, [], []), mirror=Mirror(lambda _: None, running_attempt))
    for parcel in parcels:
        with contextlib.suppress(Exception):  # The child may well not need that global.
            executor.add_globals(parcel)
    pass_globals_on(lambda: parcels)
