"""Connects a caller that runs inside a PE, be it `main()`, a chare, a task or any thread."""

import os
import time
from collections.abc import Callable, Sequence

from ..api.connection import (
    Connection,
    FromTask,
    Receiver,
    Refusal,
    RunnersEnded,
    Status,
    ThreadWaiter,
    Waiter,
    Welcome,
    WorkersJoined,
)
from ..base.errors import ConfigError
from ..base.loop import Loop
from ..base.processes.forks import refuse_forked_child
from ..scheduler.messages import AbortJob, AskCallersGpus, ControlAnswer, DeliverResults, FailTask
from ..values.blobs import Blob, BlobId, Buffer
from ..values.transfer.storage import Free, Local, Storage
from . import pe_runner
from .internals import coroutines, libcharm
from .internals.runtime import Runtime
from .messages import Connect, Exiting
from .router import SCHEDULER_PE, Router

_YIELD_AFTER = 0.005
"""Seconds for which a coroutine that uses the pool without waiting may keep its PE."""
_EXIT_POLL_SECONDS = 0.2
_FOR_CALLER = (
    *(DeliverResults, FailTask, AbortJob, AskCallersGpus),
    *(Refusal, ControlAnswer, Status, FromTask),
)


class PeConnection(Connection):
    """Sends by the PE's router, and lets a coroutine wait without stopping its PE."""

    runs_script = True

    def __init__(
        self, loop: Loop, router: Router, runtime: Runtime, storage: Storage, receive: Receiver
    ) -> None:
        self._loop = loop
        self._router = router
        self._runtime = runtime
        self._storage = storage
        self._receive = receive
        self._pid = os.getpid()
        self._workers: list[int] = []
        self._exits: list[Exiting] = []
        router.on(dict.fromkeys((*_FOR_CALLER, RunnersEnded), receive))
        router.on({Welcome: self._on_welcome, Exiting: self._exits.append})
        router.on({WorkersJoined: self._on_workers_joined})
        self.send(Connect())

    def send(self, message: object) -> None:
        self._router.send(SCHEDULER_PE, message)

    def keep(self, parts: Sequence[Buffer]) -> Blob:
        return self._storage.keep(parts)

    def read(self, blob: Blob) -> Buffer:
        return self._storage.read(self._storage.kept(blob))

    def fetch(self, blobs: Sequence[Blob], then: Callable[[dict[BlobId, Buffer]], None]) -> None:
        self._loop.call_soon(lambda: self._fetch(blobs, {}, then))

    def _fetch(
        self,
        wanted: Sequence[Blob],
        contents: dict[BlobId, Buffer],
        then: Callable[[dict[BlobId, Buffer]], None],
    ) -> None:
        """Add the wanted blobs to `contents`, and ask again for any that vanish meanwhile."""

        def on_local(found: dict[BlobId, Local]) -> None:
            vanished = []
            for blob in wanted:
                try:
                    if content := self._storage.read(found[blob.id]):
                        contents[blob.id] = content
                except (FileNotFoundError, ProcessLookupError, PermissionError):
                    vanished.append(blob._replace(path=None))  # Its owner has died just now.
            if vanished:
                self._fetch(vanished, contents, then)
            else:
                then(contents)

        self._storage.localize_all(wanted, (), on_local)

    def free(self, blob: Blob, is_shared: bool = False) -> None:
        # The owner cannot pass this on to all: workers map a blob without asking it, and an owner
        # that is lost cannot tell this PE to drop its copy.
        for pe in {blob.id.owner, self._router.pe, *(self._workers if is_shared else ())}:
            self._router.send(pe, Free(blob.id))

    def waiter(self) -> Waiter:
        refuse_forked_child(self._pid)
        if coroutines.in_coroutine():
            return _CoroutineWaiter(self._loop, self._runtime)
        if coroutines.on_main_thread():
            raise ConfigError(
                "A plain entry method cannot wait for the pool, as that would stop its PE. "
                "Call the pool from main(), from a method marked @coro, or from a thread."
            )
        if pe_runner.is_tasks_thread():
            raise ConfigError(
                "A thread that a task with @coro or isolate=False has started cannot wait for the "
                "pool, which may need that task's GPU. Wait in the task itself, which lends it."
            )
        return _UsersThreadWaiter(self._exits)

    def flush(self) -> None:
        if os.getpid() == self._pid:  # A forked child must never enter Charm++.
            self._runtime.flush()

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        self._loop.call_later(seconds, callback)

    def yield_to_loop(self) -> None:
        runtime = self._runtime
        is_due = time.monotonic() - runtime.last_main_turn > _YIELD_AFTER
        if is_due and coroutines.in_coroutine() and os.getpid() == self._pid:
            coroutine = coroutines.current()
            runtime.call_on_main(lambda: coroutines.resume(coroutine))
            coroutines.pause()

    def note_busy(self, is_busy: bool) -> None:
        """Count the pool's work, which quiescence detection cannot see, as a message in flight."""
        if is_busy:
            libcharm.hold_quiescence(True)
        else:  # Only after the coroutines that were waiting have gone on.
            self._runtime.call_on_main(lambda: libcharm.hold_quiescence(False))

    def nesting(self) -> int:
        task = pe_runner.current()
        return task.nesting + 1 if task else 0

    def _on_welcome(self, welcome: Welcome) -> None:
        self._workers = [pe for host in welcome.cluster.hosts for pe in host.worker_pes]
        self._receive(welcome)

    def _on_workers_joined(self, news: WorkersJoined) -> None:
        joined = [pe for host in news.hosts for pe in host.worker_pes]
        self._workers = [pe for pe in (*self._workers, *joined) if pe not in self._router.lost]
        self._receive(news)


class _UsersThreadWaiter(ThreadWaiter):
    """Ends its thread when the program exits, which would hang if main() is joining the thread."""

    def __init__(self, exits: list[Exiting]) -> None:
        super().__init__()
        self._exits = exits

    def sleep(self, seconds: float | None) -> None:
        if self._exits:
            raise SystemExit(self._exits[0].code)
        super().sleep(_EXIT_POLL_SECONDS if seconds is None else min(seconds, _EXIT_POLL_SECONDS))


class _CoroutineWaiter(Waiter):
    """Pauses a coroutine. If that is a task, it lends its GPU to others while it waits."""

    def __init__(self, loop: Loop, runtime: Runtime) -> None:
        self._loop = loop
        self._runtime = runtime
        self._coroutine = coroutines.current()
        self._task = pe_runner.current()
        self._is_woken = self._is_paused = False

    def __enter__(self) -> Waiter:
        if self._task:
            self._task.lend_resources()
        return self

    def __exit__(self, *_: object) -> None:
        if self._task:
            self._task.wait_for_resources()

    def sleep(self, seconds: float | None) -> None:
        self._runtime.flush()
        if not self._is_woken:
            timer = None if seconds is None else self._loop.call_later(seconds, self.wake)
            self._is_paused = True
            coroutines.pause()
            if timer:
                timer.cancel()
        self._is_woken = False

    def wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._runtime.call_on_main(self._resume)

    def _resume(self) -> None:
        if self._is_paused:  # Otherwise the coroutine has gone on, and waits for something else.
            self._is_paused = False
            coroutines.resume(self._coroutine)
