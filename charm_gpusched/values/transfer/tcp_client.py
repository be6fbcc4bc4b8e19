"""Fetches pieces of blobs over TCP, and knows which sources do not answer."""

from __future__ import annotations

import contextlib
import errno
import functools
import select
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ...base.loop import Loop
from ...base.processes import descriptors
from ..blobs import BlobId
from .tcp_wire import FRAME, REQUEST, TICK_SECONDS, Source, prepared

_STALL_TICKS = 4
"""Giving up early does little harm: a source that answers late is used again."""
_IDLE_TICKS = 60
"""Then a connection is closed, before a firewall forgets it. One that failed may be tried again."""
_BUFFER_BYTES = 1 << 20
_READS_IN_A_TURN = 8
_PROBE_BYTES = 1 << 16
"""More than a packet, as some networks drop only the full ones."""


@dataclass(eq=False)
class _Link:
    source: Source
    socket: socket.socket | None
    """None once it has failed."""
    unsent: bytearray = field(default_factory=bytearray)
    requests: deque[tuple[BlobId, int, int]] = field(default_factory=deque)
    """Each with the offsets between which nothing has come."""
    header: bytes = b""
    left_in_frame: int = 0
    was_accepted: bool = False
    has_answered: bool = False
    idle_ticks: int = 0

    @property
    def is_stalled(self) -> bool:
        return bool(self.requests) and self.idle_ticks > _STALL_TICKS


class TcpClient:
    """It keeps one connection to each source. Its callbacks run only from the loop."""

    def __init__(
        self,
        loop: Loop,
        pe: int,
        on_data: Callable[[BlobId, int, memoryview], None],
        on_missing: Callable[[Source, BlobId], None],
        on_failure: Callable[[Source], None],
    ) -> None:
        """`on_data` gets an offset, and bytes that last only for the call.

        After `on_failure`, what that source was asked for may come late or never.
        """
        self._loop = loop
        self._pe = pe
        self._on_data, self._on_missing, self._on_failure = on_data, on_missing, on_failure
        self._links: dict[Source, _Link] = {}
        self._failing: set[Source] = set()
        self._any_has_answered = False
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        loop.every(TICK_SECONDS, self._on_tick)

    def cannot_reach(self, source: Source) -> bool:
        """Whether it has refused or ignored a connection. Its kernel answers however busy it is."""
        link = self._links.get(source)
        return bool(link and not link.was_accepted and (not link.socket or link.is_stalled))

    def is_worth_asking(self, source: Source, blob: BlobId, size: int) -> bool:
        """If not, it may be probed for the start of that blob, and is worth it once it answers."""
        if source not in self._links:
            if self._failing and not self._any_has_answered:
                self._failing.add(source)  # Probably a firewall, which should cost only one wait.
            self._connect(source)
            if source in self._failing:
                self.request(source, blob, 0, min(size, _PROBE_BYTES))
        return source not in self._failing

    def request(self, source: Source, blob: BlobId, offset: int, length: int) -> None:
        """Only right after `is_worth_asking`."""
        link = self._links[source]
        if not link.requests:
            link.idle_ticks = 0
        if not link.unsent:
            self._loop.call_soon(lambda: self._flush(link))
        link.requests.append((blob, offset, offset + length))
        link.unsent += REQUEST.pack(source.client_key, self._pe, *blob, offset, length)

    def _connect(self, source: Source) -> None:
        link = self._links[source] = _Link(source, None)
        if len(self._links) <= descriptors.most_connections():
            with contextlib.suppress(OSError):
                link.socket = prepared(socket.socket())
        if not link.socket or link.socket.connect_ex(source.address) not in (0, errno.EINPROGRESS):
            self._close(link)
            self._failing.add(source)

    def _flush(self, link: _Link) -> None:
        if link.socket and link.unsent:
            try:
                del link.unsent[: link.socket.send(link.unsent, socket.MSG_NOSIGNAL)]
                link.was_accepted = True
            except BlockingIOError:
                pass
            except OSError:
                self._on_broken(link)
                return
        if link.socket:
            events = select.POLLIN | (select.POLLOUT if link.unsent else 0)
            self._loop.watch(link.socket.fileno(), functools.partial(self._on_ready, link), events)

    def _on_ready(self, link: _Link) -> None:
        for _ in range(_READS_IN_A_TURN):
            if not self._read(link):
                break
        if link.socket:
            # Or the PE would wake for every few packets. Old kernels do not grow the buffer to fit.
            room = link.socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 4
            wake_at = min(link.left_in_frame, _BUFFER_BYTES, room) or 1
            link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wake_at)
        self._flush(link)

    def _read(self, link: _Link) -> bool:
        """Whether there may be more."""
        if link.socket is None:
            return False
        wanted = min(link.left_in_frame, _BUFFER_BYTES) or FRAME.size - len(link.header)
        try:
            count = link.socket.recv_into(self._buffer, wanted)
        except BlockingIOError:
            return False
        except OSError:
            count = 0
        if not count or not link.requests:
            self._on_broken(link)
        elif link.left_in_frame:
            self._take_data(link, self._buffer[:count])
        else:
            link.header += self._buffer[:count]
            if len(link.header) == FRAME.size:
                self._take_header(link)
        return count == wanted and bool(link.requests)

    def _take_header(self, link: _Link) -> None:
        key, link.left_in_frame = FRAME.unpack(link.header)
        link.header = b""
        blob, offset, end = link.requests[0]
        if key != link.source.server_key or link.left_in_frame > end - offset:
            self._on_broken(link)  # Another program has that port.
        elif not link.left_in_frame:
            link.requests.popleft()
            self._note_answer(link)
            self._on_missing(link.source, blob)

    def _take_data(self, link: _Link, data: memoryview) -> None:
        blob, offset, end = link.requests.popleft()
        link.left_in_frame -= len(data)
        if offset + len(data) < end:
            link.requests.appendleft((blob, offset + len(data), end))
        self._note_answer(link)
        self._on_data(blob, offset, data)

    def _note_answer(self, link: _Link) -> None:
        link.has_answered, link.idle_ticks = True, 0
        self._any_has_answered = True
        self._failing.discard(link.source)

    def _on_broken(self, link: _Link) -> None:
        self._close(link)
        if link.has_answered:
            del self._links[link.source]  # A new connection may well work.
        else:
            self._failing.add(link.source)
        self._on_failure(link.source)

    def _on_tick(self) -> None:
        for link in [link for link in self._links.values() if link.left_in_frame]:
            self._on_ready(link)  # On a slow network, too little may have come to wake us.
        for source, link in list(self._links.items()):
            link.idle_ticks += 1
            if link.idle_ticks > _IDLE_TICKS:
                self._close(link)
                del self._links[source]
            elif link.is_stalled and source not in self._failing:
                self._failing.add(source)
                self._on_failure(source)

    def _close(self, link: _Link) -> None:
        if link.socket:
            self._loop.unwatch(link.socket.fileno())
            link.socket.close()
            link.socket = None
