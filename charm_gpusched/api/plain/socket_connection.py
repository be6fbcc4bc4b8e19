"""The connection of a plain caller. A thread of its own turns the loop behind it."""

import contextlib
import contextvars
import os
import queue
import socket
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from ...base.errors import GpuSchedError
from ...base.loop import Loop
from ...base.model.attempts import Cause, Failure
from ...base.notices import write
from ...launch.request import LaunchRequest
from ...scheduler.messages import TasksSubmitted
from ...values import blobs
from ...values.blobs import Blob, BlobId, Buffer
from ..connection import Connection, Disconnected, Receiver, Welcome
from . import interrupts
from .channel import Channel, Close, FetchBlob, FetchedBlob, FreeBlob, Keep, Kept, Printed
from .job import LaunchedJob

_MOST_FILES_ON_THEIR_WAY = 32
"""Each takes one of the caller's descriptors."""

OnFetched = Callable[[BlobId, Buffer | None], None]


class SocketConnection(Connection):
    runs_script = False
    uninterrupted = interrupts.deferred

    def __init__(self, request: Callable[[str], LaunchRequest], receive: Receiver) -> None:
        self._receive = receive
        self._loop = Loop()
        self._channel: Channel | None = None
        self._host: str | None = None
        """PE 0's, once the pool has started."""
        self._serial = count(int.from_bytes(os.urandom(7), "little"))
        self._room_for_files = threading.Semaphore(_MOST_FILES_ON_THEIR_WAY)
        self._files: set[int] = set()
        self._fetching: defaultdict[BlobId, list[OnFetched]] = defaultdict(list)
        self._context = contextvars.copy_context()
        self._is_busy = self._was_closed = self._has_ended = False
        try:
            self._job = LaunchedJob(
                self._loop, request, self._on_connected, self._show_notice, self._on_ended
            )
        except BaseException:
            self._loop.close()
            raise
        threading.Thread(target=self._run, name="gpusched-connection", daemon=True).start()

    def send(self, message: object) -> None:
        is_call = isinstance(message, TasksSubmitted)
        if is_call and threading.current_thread() is threading.main_thread():
            self._context = contextvars.copy_context()
        if self._channel and not self._has_ended:
            with self.uninterrupted:
                # With work out, messages gather while the connection's thread wakes up.
                is_urgent = is_call and not self._is_busy
                (self._channel.send_now if is_urgent else self._channel.send)(message)

    def note_busy(self, is_busy: bool) -> None:
        self._is_busy = is_busy

    def keep(self, parts: Sequence[Buffer]) -> Blob:
        blob = Blob(BlobId(0, next(self._serial)), sum(map(len, parts)), self._host or "")
        while self._channel and not self._has_ended:  # Or nothing will ever ask for it.
            with self.uninterrupted:
                if self._room_for_files.acquire(timeout=0.2):
                    self._send_blob(self._channel, blob.id, parts)
                    break
        return blob

    def read(self, blob: Blob) -> Buffer:
        answer: queue.SimpleQueue[dict[BlobId, Buffer]] = queue.SimpleQueue()
        self.fetch([blob], answer.put)
        while not self._has_ended:
            with contextlib.suppress(queue.Empty):
                if contents := answer.get(timeout=0.2):
                    return contents[blob.id]
        raise GpuSchedError("The pool that held this value has ended.")

    def fetch(self, wanted: Sequence[Blob], then: Callable[[dict[BlobId, Buffer]], None]) -> None:
        found: dict[BlobId, Buffer | None] = {}

        def collect(name: BlobId, content: Buffer | None) -> None:
            found[name] = content
            if len(found) == len(wanted):
                then({name: data for name, data in found.items() if data is not None})

        for blob in wanted:
            self._fetching[blob.id].append(collect)
            self.send(FetchBlob(blob))

    def free(self, blob: Blob, is_shared: bool = False) -> None:
        self.send(FreeBlob(blob, is_shared))

    def close(self) -> None:
        with self.uninterrupted:
            if not self._was_closed and not self._has_ended:
                self._was_closed = True
                self._loop.call_soon(self._close)

    def _send_blob(self, channel: Channel, name: BlobId, parts: Sequence[Buffer]) -> None:
        if (file := blobs.file_holding(parts)) is None:
            channel.send(Keep(name, b"".join(parts)))
        else:
            self._files.add(file)
            channel.send(Keep(name, None), lambda: self._hand_over(file))

    def _hand_over(self, file: int) -> int:
        self._files.remove(file)
        return file

    def _run(self) -> None:
        try:
            while not self._has_ended:
                self._loop.turn(60)
        except BaseException:
            self._job.terminate()
            self._on_ended(f"The connection to it has failed:\n{traceback.format_exc()}")
        finally:
            self._loop.close()

    def _close(self) -> None:
        if self._channel and self._host:
            self._channel.send(Close())
            self._job.expect_end()
        else:
            self._job.terminate()

    def _on_connected(self, connected: socket.socket) -> None:
        self._channel = Channel(self._loop, connected, self._on_message, self._job.expect_end)

    def _on_message(self, message: Any, file: int | None) -> None:
        if isinstance(message, Printed):
            self._show(message.text, message.is_error)
        elif isinstance(message, FetchedBlob):
            self._on_fetched(message, file)
        elif isinstance(message, Kept):
            self._room_for_files.release()
        else:
            if isinstance(message, Welcome):
                self._host = message.cluster.hosts[0].name
            self._receive(message)

    def _on_fetched(self, fetched: FetchedBlob, file: int | None) -> None:
        content: Buffer | None = fetched.data
        if file is not None:
            content = blobs.map_file(file, fetched.blob.size, writable=True)
            os.close(file)
        if content is None:  # There was no descriptor to spare for it.
            self.send(FetchBlob(fetched.blob, as_file=False))
            return
        for collect in self._fetching.pop(fetched.blob.id, ()):
            collect(fetched.blob.id, content or None)

    def _show_notice(self, text: str) -> None:
        self._show(text, is_error=True)

    def _show(self, text: str, is_error: bool) -> None:
        # Jupyter goes by the context to choose a cell, and this is that of the latest call.
        with contextlib.suppress(Exception):  # A closed or full stream must not cost the results.
            self._context.run(write, text, is_error)

    def _on_ended(self, last_words: str) -> None:
        if self._channel:
            self._channel.read_all()
            self._channel.close()
        self._has_ended = True
        if self._was_closed:
            failure = Failure(Cause.CANCELLED, "The pool has been closed.")
        elif self._host:
            failure = Failure(Cause.SETUP, f"The pool has ended. {last_words}")
        else:
            failure = Failure(Cause.SETUP, last_words)
        self._receive(Disconnected(failure))
        while self._fetching:
            name, waiting = self._fetching.popitem()
            for collect in waiting:
                collect(name, None)
        while self._files:
            os.close(self._files.pop())
