"""Copies blobs to this PE, piece by piece: over TCP where that works, and else through Charm++.

A download has one route at a time, on which pieces come in order. When the route changes it asks
again for all that it lacks, and takes from any late piece only the bytes that come next.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ...base.loop import Loop
from ...charm.router import SCHEDULER_PE, Router
from .. import blobs
from ..blobs import Blob, BlobId, Buffer
from .tcp_client import TcpClient
from .tcp_server import FilePart
from .tcp_wire import Source

PIECE_BYTES = 1 << 20
_TCP_PIECE_BYTES = 4 << 20
"""Downloads from one source take turns by the piece, so none waits long for a larger one."""
_PIECES_IN_FLIGHT = 4
_ALLOCATION_BYTES = 4 * blobs.HUGE_PAGE
_LEAST_FOR_TCP = 1 << 16
"""A smaller blob is there sooner than a connection is."""

OwnSource = Callable[[], Source | None]


class AskSources(NamedTuple):
    """To a blob's owner."""

    blob: BlobId
    asker: Source | None
    """Where others could copy it from the asker."""


class Sources(NamedTuple):
    blob: BlobId
    sources: list[Source]
    """The best first."""


class Fetch(NamedTuple):
    """To the owner, for a piece through Charm++."""

    blob: BlobId
    offset: int


class Piece(NamedTuple):
    blob: BlobId
    offset: int
    data: bytes
    """Empty if the owner has let the blob go."""


class Unreachable(NamedTuple):
    """To PE 0, for the user: Charm++ gets through to that server's PE, and TCP does not."""

    host: str
    address: tuple[str, int]


@dataclass
class _Download:
    blob: Blob
    content: int | bytearray
    """A memory file's descriptor, or plain memory where there is none to be had."""
    sources: list[Source] | None = None
    """None until the owner has named them."""
    route: Source | None = None
    """None stands for Charm++."""
    received: int = 0
    requested: int = 0
    allocated: int = 0


class Downloads:
    def __init__(
        self,
        loop: Loop,
        router: Router,
        on_growth: Callable[[], None],
        on_end: Callable[[BlobId, int | bytes | None], None],
    ) -> None:
        """`on_end` gets the content, or None if the owner has let the blob go or is lost."""
        self._loop = loop
        self._router = router
        self._on_growth, self._on_end = on_growth, on_end
        self._by_id: dict[BlobId, _Download] = {}
        self._owners: dict[int, Source] = {}
        """The servers that owners have named as their own."""
        self._has_complained = False
        router.on({Sources: self._on_sources, Piece: self._on_piece})

    def file_of(self, name: BlobId) -> FilePart | None:
        download = self._by_id.get(name)
        if download and isinstance(download.content, int):
            return FilePart(download.content, download.received)
        return None

    def start(self, blob: Blob, file: int | None, own_source: OwnSource | None) -> None:
        """Into this empty memory file. With `own_source`, it joins the blob's tree of copies."""
        self._by_id[blob.id] = _Download(blob, bytearray() if file is None else file)
        owner = blob.id.owner
        if blob.size < _LEAST_FOR_TCP:
            self._on_sources(Sources(blob.id, []))
        elif own_source is None and owner in self._owners:
            self._on_sources(Sources(blob.id, [self._owners[owner]]))
        else:
            asker = own_source() if own_source and file is not None else None
            self._router.send(owner, AskSources(blob.id, asker))

    def abandon(self, name: BlobId) -> None:
        if download := self._by_id.pop(name, None):
            if isinstance(download.content, int):
                os.close(download.content)
            self._on_growth()
            self._on_end(name, None)

    def note_losses(self) -> None:
        for name in [name for name in self._by_id if name.owner in self._router.lost]:
            self.abandon(name)
        for download in self._by_id.values():
            self._request_pieces(download)

    @functools.cached_property
    def _tcp(self) -> TcpClient:
        return TcpClient(
            self._loop, self._router.pe, self._on_data, self._on_missing, self._on_failure
        )

    def _on_sources(self, answer: Sources) -> None:
        if answer.sources and answer.sources[-1].pe == answer.blob.owner:
            self._owners[answer.blob.owner] = answer.sources[-1]
        if download := self._by_id.get(answer.blob):
            download.sources = answer.sources
            self._request_pieces(download)

    def _request_pieces(self, download: _Download) -> None:
        if download.sources is None:
            return
        name, size = download.blob.id, download.blob.size
        living = (source for source in download.sources if source.pe not in self._router.lost)
        route = next((s for s in living if self._tcp.is_worth_asking(s, name, size)), None)
        if route != download.route or download.requested < download.received:
            download.route, download.requested = route, download.received
        step = _TCP_PIECE_BYTES if route else PIECE_BYTES
        limit = min(size, download.received + _PIECES_IN_FLIGHT * step)
        while (offset := download.requested) < limit:
            download.requested = min(size, offset + step)
            if route:
                self._tcp.request(route, name, offset, download.requested - offset)
            else:
                self._router.send(name.owner, Fetch(name, offset))

    def _on_piece(self, piece: Piece) -> None:
        if not piece.data:
            self.abandon(piece.blob)
            return
        if download := self._by_id.get(piece.blob):
            self._complain_if_unreachable(download.blob)
        self._on_data(piece.blob, piece.offset, memoryview(piece.data))

    def _complain_if_unreachable(self, blob: Blob) -> None:
        owner = self._owners.get(blob.id.owner)
        if owner and not self._has_complained and self._tcp.cannot_reach(owner):
            self._has_complained = True
            self._router.send(SCHEDULER_PE, Unreachable(blob.host, owner.address))

    def _on_data(self, name: BlobId, offset: int, data: memoryview) -> None:
        download = self._by_id.get(name)
        if download is None or not offset <= download.received < offset + len(data):
            return
        _append(download, data[download.received - offset :])
        self._on_growth()
        if download.received < download.blob.size:
            self._request_pieces(download)
        else:
            content = self._by_id.pop(name).content
            self._on_end(name, content if isinstance(content, int) else bytes(content))

    def _on_missing(self, source: Source, name: BlobId) -> None:
        if (download := self._by_id.get(name)) and download.sources and source in download.sources:
            download.sources.remove(source)
            self._request_pieces(download)

    def _on_failure(self, source: Source) -> None:
        for download in self._by_id.values():
            if download.route == source:
                download.requested = download.received
                self._request_pieces(download)


def _append(download: _Download, data: Buffer) -> None:
    if isinstance(download.content, int):
        try:
            if download.received + len(data) > (start := download.allocated):
                download.allocated = min(start + _ALLOCATION_BYTES, download.blob.size)
                blobs.use_huge_pages(download.content, start, download.allocated)
            blobs.write_all(download.content, data)
        except OSError:
            with open(download.content, "rb") as reader:
                reader.seek(0)
                download.content = bytearray(reader.read(download.received))
    if isinstance(download.content, bytearray):
        download.content += data
    download.received += len(data)
