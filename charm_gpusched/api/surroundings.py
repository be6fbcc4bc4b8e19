"""Reads what a task is to see of its caller's process, apart from globals."""

import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ..runner import environment, logs, script, switches
from ..runner.snapshot import Surroundings
from ..store.files import working_directory


class _AtStart(NamedTuple):
    """What runners get by running the script's top level."""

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
    def __init__(self) -> None:
        """Call as the pool starts. A runner has the variables of then, or of a fresh login."""
        self._earlier = [_at_start.variables] if _at_start else [_inherited(), dict(os.environ)]
        self._last: tuple[object, tuple[tuple[str, str | None], ...]] = None, ()

    def read(self) -> Surroundings:
        directory, start = working_directory(), _at_start
        usual = switches.DEFAULTS | start.switches if start else switches.DEFAULTS
        file = getattr(sys.modules["__main__"], "__file__", None)
        return Surroundings(
            None if start and directory == start.directory else directory,
            None if start and sys.path == start.path else tuple(map(str, sys.path)),
            None if start else tuple(sys.argv),
            file if isinstance(file, str) and not start else "",
            self._changed_variables(),
            tuple(item for item in switches.read().items() if item[1] != usual.get(item[0])),
            logs.read_loggers(),
            logging.root.manager.disable,
        )

    def _changed_variables(self) -> tuple[tuple[str, str | None], ...]:
        # Going through os.environ decodes every variable, which would double the cost of a call.
        raw = getattr(os.environ, "_data", os.environ)
        seen, changed = self._last
        if raw != seen:
            seen, now = dict(raw), dict(os.environ)
            names = {name for then in self._earlier for name, _ in then.items() ^ now.items()}
            changed = tuple((n, now.get(n)) for n in sorted(names) if environment.may_travel(n))
            self._last = seen, changed
        return changed


def _inherited() -> dict[str, str]:
    """The variables with which this process began."""
    with contextlib.suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        parts = [entry.partition("=") for entry in entries]
        return {name: value for name, equals, value in parts if name and equals}
    return dict(os.environ)
