"""The Unix socket between a plain caller and PE 0, and the messages that only these two exchange.

Large values do not cross the socket. Each side opens the other's memory file, and asks for the
bytes only if it cannot: a container may hide the file, or the process may be out of descriptors.
"""

import pickle
import select
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...base.framing import FrameReader, frame
from ...base.loop import Loop
from ...runs.records.endings import Ending
from ...values.blobs import Blob, BlobId

_READ_BYTES = 1 << 18


class KeepFile(NamedTuple):
    """The caller asks PE 0 to own a memory file. If the reply is False, `KeepBytes` follows."""

    request: int
    blob: Blob


class KeepBytes(NamedTuple):
    blob: BlobId
    data: bytes


class FetchBlobs(NamedTuple):
    """The caller asks for blobs. The reply maps each id to a blob of this host, or to bytes."""

    request: int
    blobs: Sequence[Blob]
    as_bytes: bool


class BlobReply(NamedTuple):
    request: int
    value: object


class FreeBlob(NamedTuple):
    blob: Blob
    is_shared: bool


class ShowNotice(NamedTuple):
    text: str


class ClosePool(NamedTuple):
    ending: Ending


class Channel:
    """One end of the socket. Any thread may call `send`. All else runs in the loop."""

    def __init__(
        self,
        loop: Loop,
        connected: socket.socket,
        on_message: Callable[[Any], None],
        on_closed: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._socket = connected
        self._on_message = on_message
        self._on_closed = on_closed
        self._is_open = True
        self._flush_is_due = False
        self._queued: deque[object] = deque()
        self._unsent = bytearray()
        self._frames = FrameReader()
        self._buffer = memoryview(bytearray(_READ_BYTES))
        connected.setblocking(False)
        loop.watch(connected.fileno(), self._on_ready)

    def send(self, message: object) -> None:
        """Queue a message. All that are queued by the loop's next turn travel in one frame."""
        self._queued.append(message)
        if not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)

    def write_all(self, patience: float) -> None:
        """Block until all is sent, or the other end has taken nothing for `patience` seconds."""
        if self._is_open:
            self._socket.settimeout(patience)
            self._flush()

    def read_all(self) -> None:
        """Handle all the messages that have arrived."""
        while self._is_open and self._read():
            pass

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._unsent.clear()
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
            self._on_closed()

    def _on_ready(self) -> None:
        self._read()
        if self._unsent:
            self._flush()

    def _flush(self) -> None:
        self._flush_is_due = False
        messages = [self._queued.popleft() for _ in range(len(self._queued))]
        if not self._is_open:
            return
        if messages:
            self._unsent += frame(pickle.dumps(messages, 5))
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except (BlockingIOError, TimeoutError):
            pass
        except ConnectionError:
            self.read_all()  # The other end has gone, perhaps after some last messages.
            self.close()
            return
        events = select.POLLIN | (select.POLLOUT if self._unsent else 0)
        self._loop.watch(self._socket.fileno(), self._on_ready, events)

    def _read(self) -> bool:
        """Read once from the socket. Return True if more data may be waiting."""
        try:
            size = self._socket.recv_into(self._buffer)
        except (BlockingIOError, TimeoutError):
            return False
        except ConnectionError:
            size = 0
        if not size:
            self.close()
        for content in self._frames.feed(self._buffer[:size]):
            for message in pickle.loads(content):
                self._on_message(message)
        return size > 0
