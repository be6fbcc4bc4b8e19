"""Connects a plain caller to PE 0. A thread of its own reads and writes the socket."""

import contextlib
import contextvars
import os
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

from ...base import notices
from ...base.errors import ConfigError, GpuSchedError
from ...base.loop import Loop
from ...base.model.attempts import Cause, Failure
from ...base.processes.forks import refuse_forked_child
from ...base.processes.ulimits import naming_limits
from ...launch.request import LaunchRequest
from ...runs.records.endings import Ending
from ...scheduler.messages import ReleaseAllocation, RequestAllocation, TasksSubmitted
from ...values import blobs
from ...values.blobs import Blob, BlobId, Buffer
from ..connection import Connection, Disconnected, Receiver, ThreadWaiter, Waiter, Welcome
from . import interrupts
from .allocations import AllocationLaunchers
from .channel import (
    BlobReply,
    Channel,
    ClosePool,
    FetchBlobs,
    FreeBlob,
    KeepBytes,
    KeepFile,
    ShowNotice,
)
from .launched_run import LaunchedRun

_MOST_OPEN_FILES = 32
"""Memory files that PE 0 has yet to open. Each takes one of the caller's descriptors."""

OnFetched = Callable[[dict[BlobId, Buffer]], None]


class SocketConnection(Connection):
    """Launches a Charm++ job, and lasts until that job has ended."""

    runs_script = False
    uninterrupted = interrupts.deferred

    def __init__(self, request: Callable[[str], LaunchRequest], receive: Receiver) -> None:
        """`request` describes the job, given the path of the socket that PE 0 is to connect to."""
        self._receive = receive
        self._pid = os.getpid()
        self._channel: Channel | None = None
        self._host: str | None = None
        """The name of PE 0's host, once the pool has started."""
        # From a random start, so that the blobs of two pools never share an id.
        self._serial = count(int.from_bytes(os.urandom(7), "little"))
        self._on_reply: dict[int, Callable[[Any], None]] = {}
        self._room_for_files = threading.Semaphore(_MOST_OPEN_FILES)
        self._context = contextvars.copy_context()
        """The context of the latest call, by which Jupyter chooses the cell to show output in."""
        self._was_closed = self._has_ended = False
        self._earlier_error = id(_current_exception())
        """A pool may be made in an `except` block, whose exception is not why it ends."""
        with contextlib.ExitStack() as undo:
            self._loop = undo.enter_context(contextlib.closing(Loop()))
            show_notice = partial(self.show, is_error=True)
            self._job = LaunchedRun(
                self._loop, request, self._on_connected, show_notice, self._on_job_ended
            )
            undo.callback(self._job.terminate)
            self._allocations = AllocationLaunchers(
                self._loop, self._job.request, self.send, show_notice
            )
            with self.uninterrupted:
                threading.Thread(target=self._run, name="gpusched-connection", daemon=True).start()
                undo.pop_all()

    def send(self, message: object) -> None:
        is_call = isinstance(message, TasksSubmitted)
        if is_call and threading.current_thread() is threading.main_thread():
            self._context = contextvars.copy_context()
        if self._channel and not self._has_ended:
            with self.uninterrupted:
                self._channel.send(message)

    def keep(self, parts: Sequence[Buffer]) -> Blob:
        blob = Blob(BlobId(0, next(self._serial)), sum(map(len, parts)), self._host or "")
        with self.uninterrupted:
            self._room_for_files.acquire()
            if (file := blobs.file_holding(parts)) is None:
                self._room_for_files.release()
                self.send(KeepBytes(blob.id, b"".join(parts)))
            else:
                offer = KeepFile(next(self._serial), Blob.of_file(blob.id, blob.host, file))
                self._ask(offer, partial(self._on_file_taken, blob, file))
        return blob

    def read(self, blob: Blob) -> Buffer:
        refuse_forked_child(self._pid)
        fetched: queue.SimpleQueue[dict[BlobId, Buffer]] = queue.SimpleQueue()
        self.fetch([blob], fetched.put)
        if contents := fetched.get():
            return contents[blob.id]
        raise GpuSchedError("The pool that held this value has ended.")

    def fetch(self, blobs: Sequence[Blob], then: OnFetched, as_bytes: bool = False) -> None:
        def on_reply(found: dict[BlobId, Blob | bytes] | None) -> None:
            try:
                contents: dict[BlobId, Buffer] = {
                    name: local.view(writable=True) if isinstance(local, Blob) else local
                    for name, local in (found or {}).items()
                    if local  # The blob of a lost worker comes as no bytes.
                }
            except OSError:
                self.fetch(blobs, then, as_bytes=True)
            else:
                then(contents)

        self._ask(FetchBlobs(next(self._serial), blobs, as_bytes), on_reply)

    def free(self, blob: Blob, is_shared: bool = False) -> None:
        self.send(FreeBlob(blob, is_shared))

    def waiter(self) -> Waiter:
        refuse_forked_child(self._pid)
        return ThreadWaiter()

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        self._loop.call_later(seconds, callback)

    def show(self, text: str, is_error: bool) -> None:
        with contextlib.suppress(Exception):  # A broken stream must not cost the results.
            self._context.copy().run(notices.write, text, is_error)

    def close(self) -> None:
        with self.uninterrupted:
            if not self._was_closed and not self._has_ended:
                self._was_closed = True
                self._loop.call_soon(partial(self._end_job, self._how_it_ends()))

    def _how_it_ends(self) -> Ending:
        """Tell by the exception that is passing through the program, or that has ended it."""
        error = _current_exception()
        return Ending.by(None if id(error) == self._earlier_error else error)

    def _ask(self, question: KeepFile | FetchBlobs, on_reply: Callable[[Any], None]) -> None:
        """Call `on_reply` exactly once: with PE 0's reply, or with None if the pool ends first."""
        with self.uninterrupted:
            self._on_reply[question.request] = on_reply
            self.send(question)
            if self._has_ended:
                self._take_reply(question.request, None)

    def _take_reply(self, request: int, value: object) -> None:
        if on_reply := self._on_reply.pop(request, None):
            on_reply(value)

    def _on_file_taken(self, blob: Blob, file: int, could_open: bool | None) -> None:
        if could_open is False:
            self.send(KeepBytes(blob.id, bytes(blobs.map_file(file, blob.size, writable=False))))
        os.close(file)
        self._room_for_files.release()

    def _run(self) -> None:
        try:
            with naming_limits():
                while not self._has_ended:
                    self._loop.turn(60)
        except BaseException as error:
            self._job.terminate()
            self._allocations.end_all()
            failed = f"The connection to it has failed:\n{traceback.format_exc()}"
            self._disconnect(str(error) if isinstance(error, ConfigError) else failed)
        finally:
            self._loop.close()

    def _end_job(self, ending: Ending) -> None:
        if self._channel and self._host:
            self._channel.send(ClosePool(ending))
            self._job.expect_end()
        else:
            self._job.terminate()

    def _on_connected(self, connected: socket.socket) -> None:
        self._channel = Channel(self._loop, connected, self._on_message, self._job.expect_end)

    def _on_message(self, message: object) -> None:
        if isinstance(message, ShowNotice):
            self.show(notices.notice(message.text), is_error=True)
        elif isinstance(message, RequestAllocation | ReleaseAllocation):
            self._allocations.execute(message)
        elif isinstance(message, BlobReply):
            self._take_reply(message.request, message.value)
        else:
            if isinstance(message, Welcome):
                self._host = message.cluster.hosts[0].name
            self._receive(message)

    def _on_job_ended(self, last_words: str) -> None:
        if self._channel:
            self._channel.read_all()
        self._allocations.end_all(then=partial(self._disconnect, last_words))

    def _disconnect(self, why: str) -> None:
        if self._channel:
            self._channel.close()
        self._has_ended = True
        if self._was_closed:
            failure = Failure(Cause.CANCELLED, "The pool has been closed.")
        else:
            failure = Failure(Cause.SETUP, f"The pool has ended. {why}" if self._host else why)
        self._receive(Disconnected(failure))
        self._receive = lambda _: None  # A handle that the user keeps must not keep the client.
        for request in list(self._on_reply):
            self._take_reply(request, None)


def _current_exception() -> BaseException | None:
    is_interactive = hasattr(sys, "ps1")  # There, an uncaught exception does not end the program.
    return sys.exc_info()[1] or (None if is_interactive else getattr(sys, "last_value", None))
