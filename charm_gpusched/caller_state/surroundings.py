"""Reads what a task is to see of its caller's process, apart from globals."""

import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ..base.files import working_directory
from ..base.processes import environment
from ..base.program import script
from . import log_forwarding, switches
from .snapshot import LoggerState, Surroundings

Variables = tuple[tuple[str, str | None], ...]


class _AtStart(NamedTuple):
    """The state at `charm.start`, which runners get by running the script's top level."""

    directory: str | None
    path: list[str]
    variables: dict[str, str]
    switches: dict[str, Any]


_at_start: _AtStart | None = None


def _note_start(_: script.Script) -> None:
    global _at_start
    _at_start = _AtStart(environment.directory(), list(sys.path), dict(os.environ), switches.read())


script.at_start.append(_note_start)


class SurroundingsReader:
    """Reads the caller's `Surroundings` for each call. Make it as the pool starts."""

    def __init__(self) -> None:
        # A runner starts with the variables that the pool started with, or those of a fresh login.
        self._earlier = [_at_start.variables] if _at_start else [_inherited(), dict(os.environ)]
        self._last: tuple[object, Surroundings] = None, Surroundings()
        self._variables: tuple[object, Variables] = None, ()

    def read(self) -> Surroundings:
        """Return the present state. This is quick while nothing changes."""
        state = (
            working_directory(),
            list(sys.path),
            tuple(sys.argv),
            getattr(sys.modules["__main__"], "__file__", None),
            self._changed_variables(),
            switches.read(),
            log_forwarding.read_loggers(),
            logging.root.manager.disable,
        )
        seen, surroundings = self._last
        if state != seen:
            self._last = state, (surroundings := _to_send(*state))
        return surroundings

    def _changed_variables(self) -> Variables:
        # Going through os.environ decodes every variable, which would double the cost of a call.
        raw = getattr(os.environ, "_data", os.environ)
        seen, changed = self._variables
        if raw != seen:
            seen, now = dict(raw), dict(os.environ)
            names = {name for then in self._earlier for name, _ in then.items() ^ now.items()}
            changed = tuple((n, now.get(n)) for n in sorted(names) if environment.may_travel(n))
            self._variables = seen, changed
        return changed


def _to_send(
    directory: str,
    path: list[str],
    argv: tuple[str, ...],
    file: object,
    variables: Variables,
    settings: dict[str, Any],
    loggers: tuple[LoggerState, ...],
    disabled_level: int,
) -> Surroundings:
    """Leave out what runners have anyway."""
    start = _at_start
    usual = switches.DEFAULTS | start.switches if start else switches.DEFAULTS
    return Surroundings(
        None if start and directory == start.directory else directory,
        None if start and path == start.path else tuple(map(str, path)),
        None if start else argv,
        file if isinstance(file, str) and not start else "",
        variables,
        tuple(item for item in settings.items() if item[1] != usual.get(item[0])),
        loggers,
        disabled_level,
    )


def _inherited() -> dict[str, str]:
    """Return the variables with which this process began."""
    with contextlib.suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        parts = [entry.partition("=") for entry in entries]
        return {name: value for name, equals, value in parts if name and equals}
    return dict(os.environ)
