"""Messages between a plain caller and PE 0, over a Unix socket, with memory files beside them."""

import contextlib
import os
import pickle
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ...base.loop import Loop
from ...values.blobs import Blob, BlobId

_HEADER = struct.Struct("<Q?")
"""The length of a pickled list of messages, and whether a file came with it."""
_READ_BYTES = 1 << 18
_NO_ROOM_FOR_FILE = int(socket.MSG_CTRUNC)


class Keep(NamedTuple):
    """The caller gives PE 0 a blob. Here and below, `data` is None if a file holds it."""

    blob: BlobId
    data: bytes | None


class Kept(NamedTuple):
    pass


class FetchBlob(NamedTuple):
    blob: Blob
    as_file: bool = True


class FetchedBlob(NamedTuple):
    blob: Blob
    data: bytes | None
    """Empty if its worker is lost."""


class FreeBlob(NamedTuple):
    blob: Blob
    is_shared: bool


class Printed(NamedTuple):
    """A task's output or a notice, for the caller's own streams."""

    text: str
    is_error: bool


class Close(NamedTuple):
    """The caller ends the pool."""


OpenFile = Callable[[], int]
"""Gives a descriptor when its turn has come, so that a long queue holds none. It is then closed."""


class Channel:
    """`send` and `send_now` are safe from any thread. All else runs in the loop."""

    def __init__(
        self,
        loop: Loop,
        connected: socket.socket,
        on_message: Callable[[Any, int | None], None],
        on_closed: Callable[[], None],
    ) -> None:
        """`on_message` also gets the message's file, if it had one and there was room for that."""
        self.is_open = True
        self._loop = loop
        self._socket = connected
        self._on_message = on_message
        self._on_closed = on_closed
        self._queued: deque[tuple[object, OpenFile | None]] = deque()
        self._unsent = memoryview(b"")
        self._unsent_file: list[int] = []
        self._writing = threading.Lock()
        self._flush_is_due = False
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._received = bytearray()
        self._received_files: deque[int | None] = deque()
        connected.setblocking(False)
        loop.watch(connected.fileno(), self._on_ready)

    @property
    def has_unsent(self) -> bool:
        return self.is_open and bool(self._queued or self._unsent)

    def send(self, message: object, file: OpenFile | None = None) -> None:
        self._queued.append((message, file))
        if not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)

    def send_now(self, message: object) -> None:
        """Unless others are ahead of it, the calling thread writes it. Not for a finalizer."""
        with self._writing:
            if self.is_open and not self._queued and not self._unsent:
                frame = _frame([message], has_file=False)
                try:
                    self._unsent = frame[self._socket.send(frame, socket.MSG_NOSIGNAL) :]
                except OSError:  # The loop deals with that.
                    self._unsent = frame
                if self._unsent:
                    self._loop.call_soon(self._flush)
                return
        self.send(message)

    def read_all(self) -> None:
        while self.is_open and self._read():
            pass

    def close(self) -> None:
        if self.is_open:
            with self._writing:
                self.is_open = False
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
            for file in (*self._unsent_file, *self._received_files):
                if file is not None:
                    os.close(file)
            self._on_closed()

    def _on_ready(self) -> None:
        self._read()
        if self._unsent:
            self._flush()

    def _flush(self) -> None:
        self._flush_is_due = False
        events = select.POLLIN
        try:
            with self._writing:
                while self.is_open and (self._unsent or self._queued):
                    if not self._unsent:
                        self._take_frame()
                    self._write()
        except BlockingIOError:
            events |= select.POLLOUT
        except ConnectionError:
            self.read_all()  # The other side has gone, perhaps after some last words.
            self.close()
        if self.is_open:
            self._loop.watch(self._socket.fileno(), self._on_ready, events)

    def _take_frame(self) -> None:
        """All messages up to the next with a file, which goes last."""
        messages, file = [], None
        while self._queued and file is None:
            message, file = self._queued.popleft()
            messages.append(message)
        if file:
            with contextlib.suppress(OSError):  # The other side then asks for the bytes instead.
                self._unsent_file = [file()]
        self._unsent = _frame(messages, bool(self._unsent_file))

    def _write(self) -> None:
        files = [
            (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", f)) for f in self._unsent_file
        ]
        sent = self._socket.sendmsg([self._unsent], files, socket.MSG_NOSIGNAL)
        self._unsent = self._unsent[sent:]
        while self._unsent_file:
            os.close(self._unsent_file.pop())

    def _read(self) -> bool:
        try:
            size, extras, flags, _ = self._socket.recvmsg_into(
                [self._buffer], socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            return False
        except ConnectionError:
            size = 0
        if not size:
            self.close()
            return False
        if flags & _NO_ROOM_FOR_FILE:  # This process is out of descriptors.
            self._received_files.append(None)
        elif extras:
            self._received_files.extend(struct.unpack("i", extra[2])[0] for extra in extras)
        self._received += self._buffer[:size]
        self._handle_whole_frames()
        return True

    def _handle_whole_frames(self) -> None:
        received = self._received
        while len(received) >= _HEADER.size:
            length, has_file = _HEADER.unpack_from(received)
            end = _HEADER.size + length
            if len(received) < end:
                return
            with memoryview(received) as view:
                *messages, last = pickle.loads(view[_HEADER.size : end])
            del received[:end]
            file = self._received_files.popleft() if has_file else None
            for message in messages:
                self._on_message(message, None)
            self._on_message(last, file)


def _frame(messages: list[object], has_file: bool) -> memoryview:
    data = pickle.dumps(messages, 5)
    return memoryview(_HEADER.pack(len(data), has_file) + data)
