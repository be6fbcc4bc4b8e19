"""The blobs that a PE keeps, and how one reaches another host."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from ..core.cluster import Host
from ..runner import blobs, descriptors
from ..runner.blobs import Blob, BlobId, Buffer
from .router import Router

_PIECE = 1 << 20
_PIECES_IN_FLIGHT = 4
_LEAST_SIZE_BY_QUARTER = 0, 1 << 16, 1 << 19, 1 << 24
"""As a PE's descriptors run out they go only to ever larger blobs, whose copies cost the most."""

Local = Blob | bytes
"""A blob that this host can open, or its content. Empty if its owner has let it go, or is lost."""
Then = Callable[[Local], None]


class Fetch(NamedTuple):
    blob: BlobId
    offset: int


class Piece(NamedTuple):
    blob: BlobId
    data: bytes


class Locate(NamedTuple):
    """A worker asks its agent for the host's one copy."""

    blob: Blob


class Located(NamedTuple):
    blob: Blob
    copy: Blob | None


class Free(NamedTuple):
    """To the owner, and from it to those with copies."""

    blob: BlobId


@dataclass
class _Download:
    blob: Blob
    waiting: list[Then]
    content: int | bytearray
    """A memory file's descriptor, or plain memory where there is none to be had."""
    received: int = 0
    requested: int = 0


@dataclass
class _Kept:
    blob: Blob
    content: int | bytes
    copied_by: set[int] = field(default_factory=set)


class Storage:
    """`keep` and `kept` are safe from any thread: nobody else frees that blob. The rest is not."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._host: Host | None = None
        self.agent = -1
        """The host's first PE that is not lost."""
        self._observers: list[Callable[[BlobId], None]] = []
        # From a random start, so that the blobs of two Charm++ jobs never share an id.
        self._serial = count(int.from_bytes(os.urandom(7), "little"))
        self._kept: dict[BlobId, _Kept] = {}
        self._downloads: dict[BlobId, _Download] = {}
        self._asked_agent: dict[BlobId, tuple[Blob, list[Then]]] = {}
        self._files: set[BlobId] = set()
        """The blobs that take a descriptor."""
        router.on({Fetch: self._on_fetch, Piece: self._on_piece, Free: self._on_free})
        router.on({Locate: self._on_locate, Located: self._on_located})

    def bind(self, host: Host) -> None:
        """Nothing is kept or fetched before the pool has started."""
        self._host, self.agent = host, host.agent_pe

    def note_losses(self) -> None:
        """Stop waiting for the PEs that the router now has for lost."""
        assert self._host is not None
        lost = self._router.lost
        for name in [name for name in self._downloads if name.owner in lost]:
            self._on_piece(Piece(name, b""))
        if self.agent in lost:
            self.agent = next(pe for pe in self._host.pes if pe not in lost)
            for name, kept in list(self._kept.items()):
                # An empty fetch, so that the owner of a copy knows whom to tell to free it.
                if name.owner != self._router.pe:
                    self._router.send(name.owner, Fetch(name, kept.blob.size))
            asked, self._asked_agent = self._asked_agent, {}
            for blob, waiting in asked.values():
                for then in waiting:
                    self.localize(blob, then)

    def observe_frees(self, observer: Callable[[BlobId], None]) -> None:
        self._observers.append(observer)

    def keep(self, content: int | Sequence[Buffer], name: BlobId | None = None) -> Blob:
        """Own these bytes, or this memory file, until `free`."""
        held: int | bytes
        if not isinstance(content, int):
            file = (
                blobs.file_holding(content) if self._has_file_for(sum(map(len, content))) else None
            )
            held = b"".join(content) if file is None else file
        elif self._has_file_for(os.fstat(content).st_size):
            held = content
        else:
            with open(content, "rb") as reader:
                reader.seek(0)
                held = reader.read()
        return self._register(name or BlobId(self._router.pe, next(self._serial)), held)

    def kept(self, blob: Blob) -> Local:
        kept = self._kept[blob.id]
        return kept.content if isinstance(kept.content, bytes) else kept.blob

    def localize(self, blob: Blob, then: Then, for_whole_host: bool = True) -> None:
        assert self._host is not None
        if blob.id in self._kept:
            then(self.kept(blob))
        elif blob.host == self._host.name and blob.is_readable_here():
            then(blob)
        elif (
            for_whole_host
            and (blob.host != self._host.name or not blob.path)
            and self._router.pe != self.agent
        ):
            if blob.id not in self._asked_agent:
                self._router.send(self.agent, Locate(blob))
            self._asked_agent.setdefault(blob.id, (blob, []))[1].append(then)
        else:
            self._download(blob, then)

    def localize_all(
        self, wanted: Sequence[Blob], then: Callable[[dict[BlobId, Local]], None], shared: bool
    ) -> None:
        missing = {blob.id: blob for blob in wanted}
        found: dict[BlobId, Local] = {}

        def collect(name: BlobId) -> Then:
            def on_local(local: Local) -> None:
                found[name] = local
                if len(found) == len(missing):
                    then(found)

            return on_local

        if not missing:
            then(found)
        for name, blob in missing.items():
            self.localize(blob, collect(name), shared)

    def _has_file_for(self, size: int) -> bool:
        quarter = 4 * (len(self._files) + len(self._downloads)) // descriptors.most_for_blobs()
        return quarter < 4 and size >= _LEAST_SIZE_BY_QUARTER[quarter]

    def _register(self, name: BlobId, content: int | bytes) -> Blob:
        assert self._host is not None
        if isinstance(content, bytes):
            blob = Blob(name, len(content), self._host.name)
        else:
            content = descriptors.moved_up(content)
            self._files.add(name)
            file = os.fstat(content)
            path = f"/proc/{os.getpid()}/fd/{content}"
            blob = Blob(name, file.st_size, self._host.name, path, file.st_ino)
        self._kept[name] = _Kept(blob, content)
        return blob

    def _download(self, blob: Blob, then: Then) -> None:
        if blob.id.owner in self._router.lost:
            then(b"")
            return
        if blob.id not in self._downloads:
            file = blobs.file_holding([]) if self._has_file_for(blob.size) else None
            self._downloads[blob.id] = _Download(blob, [], bytearray() if file is None else file)
            self._request_pieces(self._downloads[blob.id])
        self._downloads[blob.id].waiting.append(then)

    def _request_pieces(self, download: _Download) -> None:
        limit = min(download.blob.size, download.received + _PIECES_IN_FLIGHT * _PIECE)
        while download.requested < limit:
            self._router.send(download.blob.id.owner, Fetch(download.blob.id, download.requested))
            download.requested += _PIECE

    def _on_fetch(self, request: Fetch) -> None:
        data = b""
        if kept := self._kept.get(request.blob):
            kept.copied_by.add(self._router.sender)
            if isinstance(kept.content, bytes):
                data = kept.content[request.offset : request.offset + _PIECE]
            else:
                data = os.pread(kept.content, _PIECE, request.offset)
        self._router.send(self._router.sender, Piece(request.blob, data))

    def _on_piece(self, piece: Piece) -> None:
        download = self._downloads.get(piece.blob)
        if download is None:
            return
        self._append(download, piece.data)
        if piece.data and download.received < download.blob.size:
            self._request_pieces(download)
            return
        del self._downloads[piece.blob]
        content = download.content if isinstance(download.content, int) else bytes(download.content)
        copy = self._register(piece.blob, content)
        local = copy if copy.path else content
        if not piece.data:
            self._drop(piece.blob)
            local = b""
        for then in download.waiting:
            then(local)  # type: ignore[arg-type]

    def _append(self, download: _Download, data: bytes) -> None:
        if isinstance(download.content, int):
            try:
                blobs.write_all(download.content, data)
            except OSError:
                with open(download.content, "rb") as reader:
                    reader.seek(0)
                    download.content = bytearray(reader.read(download.received))
        if isinstance(download.content, bytearray):
            download.content += data
        download.received += len(data)

    def _on_locate(self, request: Locate) -> None:
        asker = self._router.sender

        def answer(local: Local) -> None:
            if kept := self._kept.get(request.blob.id):
                kept.copied_by.add(asker)
            copy = local if isinstance(local, Blob) else None
            self._router.send(asker, Located(request.blob, copy))

        self.localize(request.blob, answer)

    def _on_located(self, answer: Located) -> None:
        copy = answer.copy
        if copy and self._has_file_for(copy.size):
            # The same memory under a descriptor of our own, which no loss of the agent can take.
            with contextlib.suppress(OSError):
                copy = self._register(copy.id, copy.open())
        for then in self._asked_agent.pop(answer.blob.id)[1]:
            if copy and copy.is_readable_here():
                then(copy)
            else:
                self._download(answer.blob, then)

    def _on_free(self, request: Free) -> None:
        self._drop(request.blob)
        for observer in self._observers:
            observer(request.blob)

    def _drop(self, name: BlobId) -> None:
        if kept := self._kept.pop(name, None):
            if isinstance(kept.content, int):
                os.close(kept.content)
                self._files.discard(name)
            for pe in kept.copied_by:
                self._router.send(pe, Free(name))
