"""The fast transport: TCP, which carries many times as much as Charm++'s datagrams.

A download asks the blob's owner for a source, and then receives from that on a thread. If the
source fails, the download asks again, and the owner names itself. If that fails too, the download
is passed over to the next transport until the owner's port is due for another try.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...base.loop import Loop
from ...base.processes import descriptors
from ..blobs import BlobId
from . import tcp_sockets
from .blob_copy import BlobCopy
from .copy_tree import CopyTree
from .tcp_sockets import BlobServer, TcpSource
from .transports import Download, Messenger

_MOST_THREADS = 16
_PAUSE_IF_UNREACHABLE, _PAUSE_IF_CONNECTED = 30, 2
"""Seconds for which a source is left alone after a failure. A connected one may only be busy."""
_REPORTING_PE = 0


class AskSource(NamedTuple):
    """Asks a blob's owner from whose server to fetch it."""

    blob: BlobId
    own_source: TcpSource | None
    """The asker's server, if others may fetch the blob from it."""


class SourceNamed(NamedTuple):
    blob: BlobId
    source: TcpSource | None
    """The server to use, or None if the owner can open no port."""


class Unreachable(NamedTuple):
    """Reports that Charm++ gets through to a host, and TCP does not."""

    host: str
    address: tuple[str, int]


class TcpTransport:
    """Chooses sources in the PE's loop. Only `_receive` and the server run on other threads."""

    def __init__(
        self,
        loop: Loop,
        messenger: Messenger,
        copies: Mapping[BlobId, BlobCopy],
        downloads: Mapping[BlobId, Download],
        address: str | None,
        say: Callable[[str], None],
    ) -> None:
        self._loop, self._messenger = loop, messenger
        self._copies, self._downloads = copies, downloads
        self.address, self._say = address, say
        self._server: BlobServer | None = None
        self._trees: WeakKeyDictionary[BlobCopy, CopyTree] = WeakKeyDictionary()
        self._servers_of_others: dict[int, TcpSource] = {}
        self._sources: WeakKeyDictionary[Download, TcpSource | None] = WeakKeyDictionary()
        self._paused_until: dict[int, float] = {}
        self._unreachable: set[int] = set()
        self._threads = 0
        self._waiting_for_thread: deque[Download] = deque()
        self._has_warned = False
        messenger.on({AskSource: self._on_ask_source, SourceNamed: self._on_source_named})
        messenger.on({Unreachable: self._on_unreachable})

    def fetch(self, download: Download) -> bool:
        blob = download.original
        if blob.host == download.copy.blob.host:
            return False  # A run on one host opens no port, even without shared memory.
        if download not in self._sources:
            own_source = self._own_source() if download.may_pass_on else None
            self._messenger.send(blob.id.owner, AskSource(blob.id, own_source))
            return True
        if (source := self._sources[download]) is None:
            return False
        if time.monotonic() < self._paused_until.get(source.pe, 0):
            if source.pe == blob.id.owner:
                return False
            del self._sources[download]
            return self.fetch(download)
        if not self._has_free_thread():
            self._waiting_for_thread.append(download)
            return True
        try:
            threading.Thread(target=self._receive, args=[download, source], daemon=True).start()
        except RuntimeError:  # `ulimit -u` allows no more threads.
            return False
        self._threads += 1
        return True

    def _has_free_thread(self) -> bool:
        return self._threads < min(_MOST_THREADS, descriptors.most_connections())

    def _receive(self, download: Download, source: TcpSource) -> None:
        has_connected = False
        try:
            with contextlib.suppress(OSError), tcp_sockets.connect(source) as connection:
                has_connected = True
                tcp_sockets.receive(connection, source, download.copy)
        finally:
            self._loop.call_soon(lambda: self._on_ended(download, source.pe, has_connected))

    def _on_ended(self, download: Download, source_pe: int, has_connected: bool) -> None:
        if not (download.copy.is_complete or download.copy.is_closed):
            pause = _PAUSE_IF_CONNECTED if has_connected else _PAUSE_IF_UNREACHABLE
            self._paused_until[source_pe] = time.monotonic() + pause
            self._sources.pop(download, None)
        if not has_connected:
            self._unreachable.add(source_pe)
        self._threads -= 1
        download.advance(download)
        while self._waiting_for_thread and self._has_free_thread():
            waiting = self._waiting_for_thread.popleft()
            waiting.advance(waiting)

    def _own_source(self) -> TcpSource | None:
        """Return this PE's server. Its port opens only now, when another host needs it."""
        if self._server is None and self.address:
            with contextlib.suppress(OSError, RuntimeError):
                self._server = BlobServer(self._messenger.pe, self.address, self._copies)
        return self._server.source if self._server else None

    def _on_ask_source(self, request: AskSource) -> None:
        asker = self._messenger.sender
        if request.own_source:
            self._servers_of_others[asker] = request.own_source
        if copy := self._copies.get(request.blob):
            tree = self._trees.setdefault(copy, CopyTree())
            other = tree.source_for(asker, bool(request.own_source), self._messenger.lost)
            source = self._own_source() if other is None else self._servers_of_others[other]
            self._messenger.send(asker, SourceNamed(request.blob, source))

    def _on_source_named(self, answer: SourceNamed) -> None:
        if (download := self._downloads.get(answer.blob)) is None:
            return
        source = self._sources[download] = answer.source
        if source and source.pe == answer.blob.owner and source.pe in self._unreachable:
            # This answer shows that the owner is alive, so the network is to blame.
            self._messenger.send(_REPORTING_PE, Unreachable(download.original.host, source.address))
        download.advance(download)

    def _on_unreachable(self, news: Unreachable) -> None:
        if not self._has_warned:
            self._has_warned = True
            address, port = news.address
            self._say(
                f"PE {self._messenger.sender} gets no TCP connection to {news.host} ({address}, "
                f"port {port}), so large values go through Charm++, which is many times slower. "
                "Allow TCP between the hosts, on any port."
            )
