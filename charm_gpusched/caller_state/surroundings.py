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
from .snapshot import Surroundings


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

    def read(self) -> Surroundings:
        """Return the present state, without what runners have anyway."""
        start, directory, variables = _at_start, working_directory(), dict(os.environ)
        changed = {name for then in self._earlier for name, _ in then.items() ^ variables.items()}
        file = getattr(sys.modules["__main__"], "__file__", None)
        usual = switches.DEFAULTS | start.switches if start else switches.DEFAULTS
        return Surroundings(
            None if start and directory == start.directory else directory,
            None if start and sys.path == start.path else tuple(map(str, sys.path)),
            None if start else tuple(sys.argv),
            file if isinstance(file, str) and not start else "",
            tuple((n, variables.get(n)) for n in sorted(changed) if environment.may_travel(n)),
            tuple((name, now) for name, now in switches.read().items() if now != usual.get(name)),
            log_forwarding.read_loggers(),
            logging.root.manager.disable,
        )


def _inherited() -> dict[str, str]:
    """Return the variables with which this process began."""
    with contextlib.suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        parts = [entry.partition("=") for entry in entries]
        return {name: value for name, equals, value in parts if name and equals}
    return dict(os.environ)
