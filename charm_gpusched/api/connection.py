"""Defines the connection from a caller to the scheduler, which is all that api/ knows of it.

A caller sends the scheduler's messages about jobs, `ControlRequest`, `AskStatus` and `Shutdown`.
It receives a `Welcome` or a `Refusal`, and then `DeliverResults`, `FailTask`, `AbortJob`,
`AskCallersGpus`, `ControlAnswer`, `Status`, `FromTask`, `WorkersJoined`, `WorkersLost` and
`RunnersEnded`. The last message of a connection is `Disconnected`.
"""

import contextlib
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..base import notices
from ..base.errors import GpuSchedError
from ..base.model.attempts import Failure
from ..base.model.cluster import Cluster, Host
from ..base.settings.fields import Settings
from ..values.blobs import Blob, BlobId, Buffer
from ..values.serialize import Shared

Receiver = Callable[[Any], None]
"""Takes each message from the scheduler, in order, on any thread. It must return quickly."""


class Welcome(NamedTuple):
    """The pool has started."""

    cluster: Cluster
    settings: Settings
    run_id: str
    first_job: int
    """The number that this caller gives to its first job."""
    allocations: int | None = None
    """The most SLURM jobs that may bring workers later, in a pool that has such."""


class Refusal(NamedTuple):
    """The pool could not start."""

    error: GpuSchedError


class AskStatus(NamedTuple):
    request: object


class Status(NamedTuple):
    request: object
    status: dict[str, Any]


class FromTask(NamedTuple):
    """A task sends its caller log records or a report. These arrive before the task's result."""

    job: int
    content: object


class WorkersJoined(NamedTuple):
    """A SLURM job has brought these hosts."""

    hosts: Sequence[Host]


class WorkersLost(NamedTuple):
    """The pool goes on without these PEs."""

    pes: Sequence[int]


class RunnersEnded(NamedTuple):
    """Answers `Shutdown`: the runners have gone, after the threads that their tasks started."""


class Disconnected(NamedTuple):
    """The pool has ended. Unfinished tasks and all later calls fail with `failure`."""

    failure: Failure


class Waiter(ABC):
    """Lets one thread or coroutine sleep. A wait lasts from `__enter__` to `__exit__`."""

    def __enter__(self) -> "Waiter":
        return self

    def __exit__(self, *_: object) -> None:
        return None

    @abstractmethod
    def sleep(self, seconds: float | None) -> None:
        """Sleep until `wake` is called, or not at all if it was. This may also return early."""

    @abstractmethod
    def wake(self) -> None:
        """End the current or the next sleep. Any thread may call this."""


class ThreadWaiter(Waiter):
    """Lets a thread sleep on a bare lock.

    Ctrl-C can leave an Event's inner lock locked, and before Python 3.13 a SimpleQueue may wait
    for ever if its timeout is a few microseconds or less.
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
    """Carries a caller's messages and large values. Each kind is constructed with a `Receiver`.

    Any thread may use it, and a finalizer may call `send` and `free`.
    """

    runs_script: bool
    """True if runners run the top level of the caller's script, as in the Charm4py form."""
    is_in_process = False
    """True if tasks run in the calling process, so that its globals need not be sent."""
    is_debug = False
    """True under the setting `debug`, where tasks run only while the caller waits."""
    uninterrupted: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    """A reentrant context that postpones Ctrl-C, for pools that stay usable after one."""

    @abstractmethod
    def send(self, message: object) -> None:
        """Send a message without blocking. Messages arrive in order."""

    @abstractmethod
    def keep(self, parts: Sequence[Buffer]) -> Blob:
        """Copy bytes to where workers can fetch them, until `free` is called.

        Call this and note the blob within one `uninterrupted` block, or Ctrl-C may leak it.
        """

    @abstractmethod
    def read(self, blob: Blob) -> Buffer:
        """Return the bytes that this caller has given to `keep`."""

    @abstractmethod
    def fetch(self, blobs: Sequence[Blob], then: Callable[[dict[BlobId, Buffer]], None]) -> None:
        """Call `then`, on any thread, with a private copy of each blob.

        A blob is missing if its worker is lost, or the connection has ended.
        """

    @abstractmethod
    def free(self, blob: Blob, is_shared: bool = False) -> None:
        """Free a blob. With `is_shared`, runners also drop the value that they have cached."""

    def share(self, parts: Sequence[Buffer], make: Callable[[Blob], Shared] = Shared) -> Shared:
        """Keep a packed value for many tasks, and return a handle that frees it when dropped."""
        free = None
        try:
            with self.uninterrupted:
                handle = make(self.keep(parts))
                free = weakref.finalize(handle, self.free, handle.blob, is_shared=True)
                free.atexit = False
        except KeyboardInterrupt:
            if free:
                free()  # The traceback holds the handle, and a notebook keeps the traceback.
            raise
        return handle

    def show(self, text: str, is_error: bool) -> None:
        """Write what a task has printed to the caller's stdout or stderr. This may block."""
        notices.write(text, is_error)

    def close(self) -> None:
        """Begin to end the pool, if it belongs to this caller."""
        return

    def waiter(self) -> Waiter:
        """Return a waiter for the calling code. Raise ConfigError if that code may not wait."""
        return ThreadWaiter()

    def flush(self) -> None:
        """Push out what was sent, because the user's code may now hold the GIL for long."""
        return

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        """Call back on any thread, after that time if the connection has an event loop."""
        callback()

    def yield_to_loop(self) -> None:
        """If the caller shares its thread with an event loop, let that run now and then."""
        return

    def note_busy(self, is_busy: bool) -> None:
        """Note whether the caller has work out, which keeps a Charm4py program from quiescence."""
        return

    def nesting(self) -> int:
        """Return how many tasks deep the calling code runs."""
        return 0


class Condition:
    """Lets threads and coroutines alike wait for something to become true.

    It needs no lock: a waiter signs up before it looks, so it misses no change.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._waiters: list[Waiter] = []

    def notify(self) -> None:
        for waiter in tuple(self._waiters):
            waiter.wake()

    def wait_for(self, predicate: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `predicate` is true. Return False if the time ran out first."""
        if predicate():
            return True
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._connection.waiter() as waiter:
            self._waiters.append(waiter)
            try:
                while not predicate():
                    left = None if deadline is None else max(0, deadline - time.monotonic())
                    waiter.sleep(left)  # Even without time left, so that polling gets somewhere.
                    if left == 0:
                        return bool(predicate())
                return True
            finally:
                self._waiters.remove(waiter)
