"""Makes the process that runs a job's tasks look like the job's caller."""

import contextlib
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..base.errors import ConfigError
from .log_forwarding import LogEntry, RunnerLogging
from .runner_globals import Loader, RunnerGlobals
from .snapshot import Snapshot, Surroundings
from .switches import RunnerSwitches


class TaskNotice(NamedTuple):
    """A line for the user, shown once however many runners send it."""

    text: str


class FromRunner(NamedTuple):
    """Output, log records and notices on their way to the caller, inside a `FromTask`."""

    messages: list[bytes]
    """Pickles, each of a `LogEntry`, a `TaskNotice` or a `worker.output.TaskOutput`."""
    waiting_runner: int | None
    """The runner, if it can send no more until the caller has handled these."""


class Mirror:
    """Applies snapshots to this process. Make one, after the script's top level has run."""

    def __init__(
        self,
        send: Callable[[LogEntry | TaskNotice], None],
        running_attempt: Callable[[], tuple[str, int] | None],
        on_script: Callable[[str], None] = lambda path: None,
    ) -> None:
        self.globals = RunnerGlobals(lambda text: send(TaskNotice(text)))
        self.own_variables: set[str] = set()
        """The environment variables that no caller may change."""
        self._on_script = on_script
        self._logging = RunnerLogging(lambda entry: send(entry._replace(attempt=running_attempt())))
        self._switches = RunnerSwitches()
        self._followed = Surroundings()
        self._has_own_directory = False
        self._own_path: list[str] = []
        """The entries that the initializer has added to `sys.path`."""
        self._path_before = list(sys.path)
        self._directory_before: str | None = None
        self._variables_before: dict[str, str | None] = {}

    def follow(self, snapshot: bytes | None, load: Loader) -> None:
        """Apply the caller's globals and environment. None restores this process's own."""
        caller = pickle.loads(snapshot) if snapshot else Snapshot()
        self._follow_surroundings(caller.surroundings)
        self.globals.replace(caller, load)

    def add(self, snapshot: bytes, load: Loader) -> None:
        """Apply the further globals that an item's code names."""
        self.globals.add(pickle.loads(snapshot), load)

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """Protect whatever is set within the block from later snapshots."""
        directory, path, variables = os.getcwd(), set(sys.path), dict(os.environ)
        with self.globals.initializing():
            yield
        self._has_own_directory |= os.getcwd() != directory
        self._own_path += [entry for entry in sys.path if entry not in path]
        self.own_variables.update(name for name, _ in variables.items() ^ os.environ.items())

    def _follow_surroundings(self, caller: Surroundings) -> None:
        if not self._has_own_directory:
            self._enter(caller.directory)
        self._set_variables(dict(caller.variables))
        if (caller.path, caller.directory) != (self._followed.path, self._followed.directory):
            # This host's own entries stay, as its packages may be installed elsewhere.
            entries = [*self._own_path, *(caller.path or ()), *self._path_before]
            sys.path[:] = dict.fromkeys(entries)
            importlib.invalidate_caches()
        if caller.argv is not None:
            sys.argv = list(caller.argv)
        if caller.script != self._followed.script:
            self._on_script(caller.script)
        self._switches.follow(dict(caller.switches))
        self._logging.follow(caller)
        self._followed = caller

    def _enter(self, directory: str | None) -> None:
        """Change to the caller's directory, or with None back to this process's own."""
        if directory is None:
            directory, self._directory_before = self._directory_before, None
        elif self._directory_before is None:
            with contextlib.suppress(OSError):
                self._directory_before = os.getcwd()
        try:
            if directory:
                os.chdir(directory)
        except OSError as error:
            raise ConfigError(
                f"Tasks cannot enter their caller's directory {directory}: {error.strerror}. "
                "Make the call from a directory that every host has."
            ) from None

    def _set_variables(self, wanted: dict[str, str | None]) -> None:
        before = self._variables_before
        undone = {name: before.pop(name) for name in before.keys() - wanted.keys()}
        for name in wanted:
            before.setdefault(name, os.environ.get(name))
        for name, value in (undone | wanted).items():
            if name in self.own_variables:
                continue
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
