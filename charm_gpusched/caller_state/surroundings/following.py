"""Gives a process that runs tasks the surroundings of their caller."""

import contextlib
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...base.errors import ConfigError
from ...base.processes import environment
from ...base.program import script, sources
from ...base.program.interpreter import after_import
from ...values.blobs import BlobId
from . import loguru_forwarding, process_state, table
from .log_forwarding import LogEntry, RunnerLogging
from .reading import Surroundings

_NOWHERE = "/proc/self/ns"
"""A folder in which nobody can create a file, not even root."""


class SurroundingsFollower:
    """Applies each job's surroundings. Make one, after the script's top level has run.

    Only what the caller has changed since the last job is written, so an import's changes stay.
    """

    def __init__(
        self,
        send: Callable[[LogEntry], None],
        warn: Callable[[str], None],
        on_script: Callable[[str], None] = lambda path: None,
        is_runner: bool = False,
    ) -> None:
        """`is_runner` is False in a process that also logs for itself, such as a PE."""
        self.own_variables: set[str] = set()
        """The environment variables that no caller may change."""
        self._warn, self._on_script = warn, on_script
        self._logging = RunnerLogging(send)
        self._loguru = loguru_forwarding.RunnerLoguru(
            lambda record: send(LogEntry(loguru_forwarding.LOGGER, (), record))
        )
        self._is_runner = is_runner
        self._data: bytes | None = None
        self._caller = Surroundings({})
        self._code: object = None
        self._own: table.Values = {}
        self._followed: table.Values = {}
        self._initialized: tuple[table.Values, table.Values] = {}, {}
        """The settings before and after the initializer, whose changes no caller may undo."""
        self._directory: str | None = None
        sources.repeating = self._repeating
        for library in table.TRAVELLING.keys() - sys.modules.keys():
            after_import(library, self._on_import)

    def follow(self, data: bytes | None, open_shared: Callable[[BlobId], Any]) -> None:
        """Apply pickled `Surroundings`. None restores this process's own."""
        # The directory may have been moved, and another been made in its place.
        if data == self._data and (not data or environment.directory() == self._directory):
            return
        process_state.watch_imports()
        before, now = self._caller, table.read(table.TRAVELLING)
        if self._data is None:
            self._own = self._followed = now
        self._own = now | self._own
        self._caller = caller = pickle.loads(data) if data else Surroundings({})
        self._data = b""  # If the rest fails, the next job must try again.
        followed = {library: self._settings_of(library) for library in now}
        wanted = table.with_change(now, self._followed, followed)
        wanted = wanted | {"os": wanted["os"] | {"getcwd()": followed["os"]["getcwd()"]}}
        self._write(table.with_change(wanted, *self._initialized))
        self._followed, self._directory = self._followed | followed, environment.directory()
        if (code := caller.code) and code != self._code:
            _take_code(pickle.loads(code) if isinstance(code, bytes) else open_shared(code))
            self._code = code
        if caller.script != before.script:
            self._on_script(caller.script)
        self._logging.follow(caller.loggers, caller.disabled_level)
        self._loguru.follow(caller.loguru_level if self._is_runner else None)
        importlib.invalidate_caches()
        self._data = data

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """Protect whatever is set within the block from later callers."""
        before = table.read(table.TRAVELLING)
        yield
        self._initialized = self._followed | before, table.read(table.TRAVELLING)

    def _settings_of(self, library: str) -> dict[str, Any]:
        """Return the caller's settings of a library, completed by this process's own."""
        own, data = self._own[library], self._caller.settings.get(library)
        settings: dict[str, Any] = own | (pickle.loads(data) if data else {})
        if library == "sys":  # This host's entries stay, as its packages may be elsewhere.
            settings["path"] = list(dict.fromkeys(settings["path"] + own["path"]))
        elif library == "os":
            sent = settings["environ"].items()
            free = {name: v for name, v in sent if os.fsdecode(name) not in self.own_variables}
            variables = (own["environ"] | free).items()
            settings["environ"] = {name: value for name, value in variables if value is not None}
            if data and not os.path.isdir(directory := settings["getcwd()"] or _NOWHERE):
                settings["getcwd()"] = _NOWHERE
                self._warn(
                    f"{os.uname().nodename} has no directory {directory}, so tasks there can "
                    "neither find nor create files by relative paths."
                )
        return settings

    def _on_import(self, module: Any) -> None:
        library = module.__name__
        self._own |= table.read({library: table.TRAVELLING[library]})
        self._followed = self._followed | {library: self._settings_of(library)}
        self._write({library: self._followed[library]})

    def _write(self, wanted: table.Values) -> None:
        if failure := table.write(wanted):
            raise ConfigError(f"A runner cannot take on its caller's {failure}.")

    @contextlib.contextmanager
    def _repeating(self) -> Iterator[None]:
        """Import a module as the caller has, whose settings already hold what that changes."""
        from ...base.program import repeats  # A runner that needs none starts sooner without it.

        if repeats.is_under_way():
            yield
            return
        before, sinks = table.read(table.TRAVELLING), self._loguru.sinks()
        with repeats.sparing_files():
            yield
        if self._loguru.sinks() != sinks:
            self._loguru.forward()
        for name, value in os.environb.items():
            if not environment.may_travel(os.fsdecode(name)):
                before["os"]["environ"][name] = value
        self._write(self._followed | before)


def _take_code(code: sources.Code) -> None:
    """Serve the caller's code, and reload the modules of which this process has another text."""
    sources.serve(code)
    for name, source in code.loaded.items():
        own = sources.loaded_source(getattr(sys.modules.get(name), "__dict__", {}))
        if own and own.text != source.text:
            if name in script.modules_at_start and name not in code.reloaded:
                raise ConfigError(
                    f"{own.file} on {os.uname().nodename} differed from the caller's when the "
                    "program started. Give every host the same file, and start it again."
                )
            importlib.reload(sys.modules[name])
