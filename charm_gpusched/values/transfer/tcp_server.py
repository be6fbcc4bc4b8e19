"""Sends pieces of a PE's blobs over TCP, also of those that are still arriving."""

import hmac
import os
import select
import signal
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ...base.loop import Loop
from ...base.processes import descriptors
from ..blobs import BlobId
from .tcp_wire import FRAME, KEY_BYTES, REQUEST, TICK_SECONDS, Source, prepared

_IDLE_TICKS = 240
"""Clients close long before this, unless their host has gone."""
_FRAMES_IN_A_TURN = 8
"""So that a fast client does not keep the loop from its other work."""


class FilePart(NamedTuple):
    """A blob's memory file, and how much of it has been written."""

    descriptor: int
    length: int


@dataclass(eq=False)
class _Client:
    socket: socket.socket
    pe: int = -1
    unread: bytes = b""
    """The beginning of a request."""
    requests: deque[tuple[BlobId, int, int]] = field(default_factory=deque)
    """Each with the offsets between which no frame has been begun."""
    header: bytes = b""
    file: int | None = None
    """Of the frame that is being sent. A duplicate, as the blob may be freed meanwhile."""
    offset: int = 0
    end: int = 0
    idle_ticks: int = 0


class TcpServer:
    def __init__(
        self, loop: Loop, pe: int, address: str, file_of: Callable[[BlobId, int], FilePart | None]
    ) -> None:
        """`file_of` also gets the PE that is asking. Raises OSError if it cannot listen."""
        self._loop = loop
        self._file_of = file_of
        self._listener = prepared(socket.create_server((address, 0), backlog=socket.SOMAXCONN))
        keys = os.urandom(KEY_BYTES), os.urandom(KEY_BYTES)
        self.source = Source(pe, self._listener.getsockname(), *keys)
        self._clients: set[_Client] = set()
        self._waiting: set[_Client] = set()
        """For bytes that have yet to arrive here."""
        self._listen()
        loop.every(TICK_SECONDS, self._on_tick)

    def note_change(self) -> None:
        """A file has grown, or gone."""
        for client in list(self._waiting):
            self._send(client)

    def _listen(self) -> None:
        self._loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            client = _Client(prepared(self._listener.accept()[0]))
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # Out of descriptors. The listener stays readable, so the loop would spin.
            self._loop.unwatch(self._listener.fileno())
            self._loop.call_later(TICK_SECONDS, self._listen)
            return
        if len(self._clients) >= descriptors.most_connections():
            client.socket.close()
        else:
            self._clients.add(client)
            self._on_ready(client)

    def _on_ready(self, client: _Client) -> None:
        try:
            self._read(client)
        except BlockingIOError:
            pass
        except OSError:
            self._close(client)
            return
        self._send(client)

    def _read(self, client: _Client) -> None:
        if not (data := client.socket.recv(1 << 16)):
            raise ConnectionResetError
        data = client.unread + data
        whole = len(data) - len(data) % REQUEST.size
        client.unread = data[whole:]
        for key, pe, owner, serial, offset, length in REQUEST.iter_unpack(data[:whole]):
            if not hmac.compare_digest(key, self.source.client_key):
                raise PermissionError
            client.pe = pe
            client.requests.append((BlobId(owner, serial), offset, offset + length))

    def _send(self, client: _Client) -> None:
        self._waiting.discard(client)
        events = select.POLLIN | select.POLLOUT
        try:
            for _ in range(_FRAMES_IN_A_TURN):
                if not (client.header or client.file is not None or self._begin_frame(client)):
                    events = select.POLLIN
                    break
                self._send_frame(client)
        except BlockingIOError:
            pass
        except OSError:
            self._close(client)
            return
        self._loop.watch(client.socket.fileno(), partial(self._on_ready, client), events)

    def _begin_frame(self, client: _Client) -> bool:
        """False if there is nothing to send for now."""
        if not client.requests:
            return False
        blob, offset, end = client.requests[0]
        if (file := self._file_of(blob, client.pe)) is None:
            client.header = FRAME.pack(self.source.server_key, 0)
            client.requests.popleft()
            return True
        client.offset, client.end = offset, min(end, file.length)
        if client.end <= offset:
            self._waiting.add(client)
            return False
        client.header = FRAME.pack(self.source.server_key, client.end - offset)
        client.file = os.dup(file.descriptor)
        client.requests.popleft()
        if client.end < end:
            client.requests.appendleft((blob, client.end, end))
        return True

    def _send_frame(self, client: _Client) -> None:
        flags = socket.MSG_NOSIGNAL | (0 if client.file is None else socket.MSG_MORE)
        while client.header:
            client.header = client.header[client.socket.send(client.header, flags) :]
        if client.file is not None:
            left = client.end - client.offset
            client.offset += _send_file(client.socket, client.file, client.offset, left)
            if client.offset == client.end:
                os.close(client.file)
                client.file = None
        client.idle_ticks = 0

    def _on_tick(self) -> None:
        for client in list(self._clients):
            client.idle_ticks += 1
            if client.idle_ticks > _IDLE_TICKS:
                self._close(client)

    def _close(self, client: _Client) -> None:
        self._clients.remove(client)
        self._waiting.discard(client)
        self._loop.unwatch(client.socket.fileno())
        client.socket.close()
        if client.file is not None:
            os.close(client.file)


def _send_file(to: socket.socket, file: int, offset: int, length: int) -> int:
    """sendfile has no MSG_NOSIGNAL, and the handler that Charm++ has for SIGPIPE crashes."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        return os.sendfile(to.fileno(), file, offset, length)
    finally:
        signal.sigtimedwait([signal.SIGPIPE], 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
