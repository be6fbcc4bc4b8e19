"""The seam between a caller and the scheduler. It is all that api/ knows of the other side.

A caller sends the core's events about jobs, `Control` and `AskStatus`. It receives a `Welcome` or a
`Refusal`, and then `Deliver`, `Fail`, `Abort`, `Answer`, `Status`, `FromTask` and `WorkersLost`.
`Disconnected` is the last message of a connection that has ended.
"""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..base.errors import GpuSchedError
from ..base.model.attempts import Failure
from ..base.model.cluster import Cluster
from ..base.settings.fields import Settings
from ..values.blobs import Blob, BlobId, Buffer

Receiver = Callable[[Any], None]
"""Takes each message from the scheduler, in order, on any thread. It must return quickly."""


class Welcome(NamedTuple):
    cluster: Cluster
    settings: Settings
    run_id: str
    first_job: int
    """The caller numbers its jobs from here."""


class Refusal(NamedTuple):
    """The pool could not start."""

    error: GpuSchedError


class AskStatus(NamedTuple):
    request: object


class Status(NamedTuple):
    request: object
    status: dict[str, Any]


class FromTask(NamedTuple):
    """What a task has to tell its caller beside its result. It comes before that result."""

    job: int
    content: object


class WorkersLost(NamedTuple):
    """The pool goes on without these PEs."""

    pes: Sequence[int]


class Disconnected(NamedTuple):
    failure: Failure
    """With which all unfinished tasks end, and every later call is refused."""


class Waiter(ABC):
    """One wait of a thread or a coroutine, from `__enter__` to `__exit__`."""

    def __enter__(self) -> "Waiter":
        return self

    def __exit__(self, *_: object) -> None:
        return None

    @abstractmethod
    def sleep(self, seconds: float | None) -> None:
        """Until `wake`, which may have come already. It may also return early."""

    @abstractmethod
    def wake(self) -> None:
        """From any thread."""


class ThreadWaiter(Waiter):
    """On a bare lock. Ctrl-C can leave an Event's inner lock locked, and before Python 3.13 a
    SimpleQueue may wait for ever if its timeout is a few microseconds or less.
    """

    def __init__(self) -> None:
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def sleep(self, seconds: float | None) -> None:
        limit = -1 if seconds is None else min(max(seconds, 0), threading.TIMEOUT_MAX)
        self._asleep.acquire(timeout=limit)

    def wake(self) -> None:
        if self._asleep.locked():
            with contextlib.suppress(RuntimeError):  # Another thread has just done it.
                self._asleep.release()


class Connection(ABC):
    """It is made with its `Receiver`. Any thread may use it, and a finalizer `send` and `free`."""

    runs_script: bool
    """Whether runners run the top level of the caller's script, as in the Charm4py form."""
    is_in_process = False
    """Whether tasks run in the calling process, so that nothing of its state need travel."""
    uninterrupted: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    """Holds Ctrl-C back, where the pool is to outlive one."""

    @abstractmethod
    def send(self, message: object) -> None:
        """Never blocks. Messages arrive in the order in which they were sent."""

    @abstractmethod
    def keep(self, parts: Sequence[Buffer]) -> Blob:
        """Copy bytes to where workers can fetch them, until `free`."""

    @abstractmethod
    def read(self, blob: Blob) -> Buffer:
        """What this caller has given to `keep`."""

    @abstractmethod
    def fetch(self, blobs: Sequence[Blob], then: Callable[[dict[BlobId, Buffer]], None]) -> None:
        """Call `then`, on any thread, with a private copy of each that could be had.

        One is missing if its worker is lost, or the connection has ended.
        """

    @abstractmethod
    def free(self, blob: Blob, is_shared: bool = False) -> None:
        """`is_shared`: it came from `pool.put`, so runners have kept its value."""

    def close(self) -> None:
        """Begin to end the pool behind it, if that is the caller's own."""
        return

    def waiter(self) -> Waiter:
        """Raises ConfigError if the calling code is not allowed to wait."""
        return ThreadWaiter()

    def flush(self) -> None:
        """Get what was sent on its way, as the user's code may now keep the GIL for long."""
        return

    def yield_to_loop(self) -> None:
        """Where the caller shares its thread with an event loop, let that run now and then."""
        return

    def note_busy(self, is_busy: bool) -> None:
        """Whether the caller has work out. A Charm4py program is not quiescent meanwhile."""
        return

    def nesting(self) -> int:
        """How many tasks deep the calling code runs."""
        return 0
