"""Gives the caller's globals to a process that a task starts with `spawn` or `forkserver`.

Left alone, such a child imports the script's file to find its functions. The plain form has none to
import, and in the Charm4py form it would get the top level's values. So it starts as a runner does.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ...base.program import script
from ...base.program.interpreter import after_import
from ...base.program.script import Script
from ...caller_state.mirror import Mirror
from ...values.serialize import Parcel, Payload

_mirror: Mirror | None = None


class _Inheritance(NamedTuple):
    """Sets the child's path and globals when it is unpickled, which the child does first of all."""

    path: list[str]
    main: Script | None
    position: tuple[int, int]
    state: Payload

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, tuple(self)


class _ReachedStart(BaseException):
    """Ends the script's top level at `charm.start`."""


def pass_globals_on(main: Script | None, state: Callable[[], Payload]) -> None:
    """Have `multiprocessing` send each new child the script, and what `state` returns then."""

    def hook(spawn: Any) -> None:
        stock = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {
            **{key: value for key, value in stock(name).items() if "main_from" not in key},
            "charm_gpusched": _Inheritance(list(sys.path), main, script.position, state()),
        }

    after_import("multiprocessing.spawn", hook)


def _inherit(
    path: list[str], main: Script | None, position: tuple[int, int], state: Payload
) -> None:
    global _mirror
    sys.path[:] = path
    if main:
        _run_top_level(main, position)
    _mirror = Mirror(lambda _: None)  # It keeps the caller's classes and functions alive.
    if isinstance(state, Parcel):
        with contextlib.suppress(Exception):  # The child may well not need any global.
            _mirror.follow(state)
    pass_globals_on(main, lambda: state)


def _run_top_level(main: Script, position: tuple[int, int]) -> None:
    from ...base.program import repeats  # The plain form's runners start sooner without it.

    def stop() -> NoReturn:
        raise _ReachedStart

    script.instead_of_start, script.position = stop, position
    with repeats.sparing_files(), contextlib.suppress(_ReachedStart):
        main.run()
    script.mark_top_level()
