"""Makes the process that runs a job's tasks look like the job's caller."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..base.notices import say
from ..base.program import sources
from ..values.serialize import Contents, Parcel
from .globals.placing import RunnerGlobals
from .globals.sending import Globals
from .random_streams import Seeder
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
        send: Callable[[LogEntry | TaskNotice], None] | None = None,
        running_attempt: Callable[[], tuple[str, int] | None] = lambda: None,
        on_script: Callable[[str], None] = lambda path: None,
        is_replaceable: bool = False,
    ) -> None:
        """Without `send`, this process is the caller itself, and has its surroundings already.

        `is_replaceable` is True in a runner process, which the scheduler can start anew.
        """
        self.globals = RunnerGlobals(is_replaceable)
        self.seeder = Seeder(makes_calls=not is_replaceable)
        self.warn: Callable[[str], None] = (lambda text: send(TaskNotice(text))) if send else say
        self.surroundings = send and SurroundingsFollower(
            lambda entry: send(entry._replace(attempt=running_attempt())),
            self.warn,
            on_script,
            is_replaceable,
        )
        if is_replaceable:
            sources.importing = self.seeder.importing

    def follow(self, parcel: Parcel) -> None:
        """Apply the snapshot that has come with a function or an item."""
        surroundings, *wanted = pickle.loads(parcel.snapshot or b"")
        contents = Contents(parcel)
        if self.surroundings:
            self.surroundings.follow(surroundings, contents.value_of)
        self.globals.follow(Globals(*wanted), contents)

    def leave(self) -> None:
        """Give this process its own globals and surroundings back."""
        self.globals.leave()
        if self.surroundings:
            self.surroundings.follow(None, Contents().value_of)

    @contextlib.contextmanager
    def initializing(self, setup_key: str) -> Iterator[None]:
        """Protect whatever is set within the block from later snapshots."""
        kept = self.surroundings.initializing() if self.surroundings else contextlib.nullcontext()
        with kept, self.globals.initializing(setup_key):
            yield
