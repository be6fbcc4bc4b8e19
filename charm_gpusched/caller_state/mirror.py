"""Makes the process that runs a job's tasks look like the job's caller."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .runner_globals import Loader, RunnerGlobals
from .snapshot import Snapshot
from .surroundings.following import SurroundingsFollower
from .surroundings.log_forwarding import LogEntry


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
        self.surroundings = SurroundingsFollower(
            lambda entry: send(entry._replace(attempt=running_attempt())),
            lambda text: send(TaskNotice(text)),
            on_script,
        )

    def follow(self, snapshot: bytes | None, load: Loader) -> None:
        """Apply the caller's globals and environment. None restores this process's own."""
        caller = pickle.loads(snapshot) if snapshot else Snapshot()
        self.surroundings.follow(caller.surroundings, lambda blob: load(blob, set()))
        self.globals.replace(caller, load)

    def add(self, snapshot: bytes, load: Loader) -> None:
        """Apply the further globals that an item's code names."""
        self.globals.add(pickle.loads(snapshot), load)

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """Protect whatever is set within the block from later snapshots."""
        with self.surroundings.initializing(), self.globals.initializing():
            yield
