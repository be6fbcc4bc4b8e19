"""The blobs that a PE keeps, and how one reaches another host."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from ...base.loop import Loop
from ...base.model.cluster import Host
from ...base.processes import descriptors
from ...charm.router import Router
from .. import blobs
from ..blobs import Blob, BlobId, Buffer
from .copy_tree import CopyTree
from .downloads import PIECE_BYTES, AskSources, Downloads, Fetch, Piece, Sources
from .tcp_server import FilePart, TcpServer
from .tcp_wire import Source

_LEAST_SIZE_BY_QUARTER = 0, 1 << 16, 1 << 19, 1 << 24
"""As a PE's descriptors run out they go only to ever larger blobs, whose copies cost the most."""

Local = Blob | bytes
"""A blob that this host can open, or its content. Empty if its owner has let it go, or is lost."""
Then = Callable[[Local], None]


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
class _Kept:
    blob: Blob
    content: int | bytes
    copied_by: set[int] = field(default_factory=set)
    tree: CopyTree | None = None


class Storage:
    """`keep` and `kept` are safe from any thread: nobody else frees that blob. The rest is not."""

    def __init__(self, loop: Loop, router: Router, address: Callable[[], str | None]) -> None:
        """`address` gives the one at which the other PEs reach this one, if they use IP."""
        self._loop = loop
        self._router = router
        self._address = address
        self._host: Host | None = None
        self.agent = -1
        """The host's first PE that is not lost."""
        self._observers: list[Callable[[BlobId], None]] = []
        # From a random start, so that the blobs of two Charm++ jobs never share an id.
        self._serial = count(int.from_bytes(os.urandom(7), "little"))
        self._kept: dict[BlobId, _Kept] = {}
        self._downloads = Downloads(loop, router, self._on_growth, self._on_downloaded)
        self._downloading: dict[BlobId, list[Then]] = {}
        self._server: TcpServer | None = None
        self._servers_of_others: dict[int, Source] = {}
        self._asked_agent: dict[BlobId, tuple[Blob, list[Then]]] = {}
        self._files: set[BlobId] = set()
        """The blobs that take a descriptor."""
        router.on({Fetch: self._on_fetch, AskSources: self._on_ask_sources, Free: self._on_free})
        router.on({Locate: self._on_locate, Located: self._on_located})

    def bind(self, host: Host) -> None:
        """Nothing is kept or fetched before the pool has started."""
        self._host, self.agent = host, host.agent_pe

    def note_losses(self) -> None:
        """Stop waiting for the PEs that the router now has for lost."""
        assert self._host is not None
        lost = self._router.lost
        self._downloads.note_losses()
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
        """Unless `for_whole_host`, no other PE will need it, and it comes the shortest way."""
        assert self._host is not None
        is_here = blob.host == self._host.name
        may_ask_agent = self._router.pe != self.agent and not (is_here and blob.path)
        if blob.id in self._kept:
            then(self.kept(blob))
        elif is_here and blob.is_readable_here():
            then(blob)
        elif may_ask_agent and (for_whole_host or blob.id.owner == self.agent):
            if blob.id not in self._asked_agent:
                self._router.send(self.agent, Locate(blob))
            self._asked_agent.setdefault(blob.id, (blob, []))[1].append(then)
        else:
            self._download(blob, then, may_pass_on=for_whole_host)

    def localize_all(
        self,
        private: Sequence[Blob],
        shared: Sequence[Blob],
        then: Callable[[dict[BlobId, Local]], None],
    ) -> None:
        missing = {blob.id: (blob, False) for blob in private}
        missing |= {blob.id: (blob, True) for blob in shared}
        found: dict[BlobId, Local] = {}

        def collect(name: BlobId) -> Then:
            def on_local(local: Local) -> None:
                found[name] = local
                if len(found) == len(missing):
                    then(found)

            return on_local

        if not missing:
            then(found)
        for name, (blob, for_whole_host) in missing.items():
            self.localize(blob, collect(name), for_whole_host)

    def _has_file_for(self, size: int) -> bool:
        quarter = 4 * (len(self._files) + len(self._downloading)) // descriptors.most_for_blobs()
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

    def _download(self, blob: Blob, then: Then, may_pass_on: bool) -> None:
        if blob.id.owner in self._router.lost:
            then(b"")
            return
        if blob.id not in self._downloading:
            file = blobs.file_holding([]) if self._has_file_for(blob.size) else None
            self._downloads.start(blob, file, self._own_source if may_pass_on else None)
        self._downloading.setdefault(blob.id, []).append(then)

    def _on_growth(self) -> None:
        if self._server:
            self._server.note_change()

    def _on_downloaded(self, name: BlobId, content: int | bytes | None) -> None:
        local = b"" if content is None else self.kept(self._register(name, content))
        for then in self._downloading.pop(name):
            then(local)

    def _own_source(self) -> Source | None:
        """The port is opened only now, so a run on one host has none."""
        if self._server is None and (address := self._address()):
            with contextlib.suppress(OSError):
                self._server = TcpServer(self._loop, self._router.pe, address, self._file_of)
        return self._server.source if self._server else None

    def _file_of(self, name: BlobId, asker: int) -> FilePart | None:
        if kept := self._kept.get(name):
            if name.owner == self._router.pe:  # Which tells those who copy from others, too.
                kept.copied_by.add(asker)
            return FilePart(kept.content, kept.blob.size) if isinstance(kept.content, int) else None
        return self._downloads.file_of(name)

    def _on_ask_sources(self, request: AskSources) -> None:
        asker, sources = self._router.sender, []
        if request.asker:
            self._servers_of_others[asker] = request.asker
        if kept := self._kept.get(request.blob):
            kept.copied_by.add(asker)
            kept.tree = kept.tree or CopyTree()
            other = kept.tree.source_for(asker, bool(request.asker), self._router.lost)
            if other is not None:
                sources.append(self._servers_of_others[other])
            if isinstance(kept.content, int) and (own := self._own_source()):
                sources.append(own)
        self._router.send(asker, Sources(request.blob, sources))

    def _on_fetch(self, request: Fetch) -> None:
        data, offset = b"", request.offset
        if kept := self._kept.get(request.blob):
            kept.copied_by.add(self._router.sender)
            if isinstance(kept.content, bytes):
                data = kept.content[offset : offset + PIECE_BYTES]
            else:
                data = os.pread(kept.content, PIECE_BYTES, offset)
        self._router.send(self._router.sender, Piece(request.blob, offset, data))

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
                self._download(answer.blob, then, may_pass_on=False)

    def _on_free(self, request: Free) -> None:
        self._downloads.abandon(request.blob)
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
