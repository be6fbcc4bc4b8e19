"""The blobs that a PE holds: its own, and its copies of other PEs'.

Only a blob's owner knows when it is freed. So a PE that takes a copy subscribes to the blob, and
the owner passes `Free` on to its subscribers.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from ...base.loop import Loop
from ...base.model.cluster import Host, node_of
from ...base.processes import descriptors
from .. import blobs
from ..blobs import Blob, BlobId, Buffer
from .blob_copy import BlobCopy
from .tcp import TcpTransport
from .through_charm import CharmBlobTransport
from .transports import BlobTransport, Download, Messenger

_LEAST_SIZE_BY_QUARTER = 0, 1 << 16, 1 << 19, 1 << 24
"""As a PE's descriptors run out they go only to ever larger blobs, whose copies cost the most."""

Local = Blob | bytes
"""A blob that this host can open, or its content. It is empty if the blob is freed or lost."""
OnLocal = Callable[[Local], None]


class Subscribe(NamedTuple):
    """Asks a blob's owner to send `Free` when the blob is freed, or at once if it has been."""

    blob: BlobId


class Free(NamedTuple):
    """Tells a PE to drop a blob, and to tell its subscribers."""

    blob: BlobId


class Locate(NamedTuple):
    """Asks a host's agent for the one copy that all of the host's workers share."""

    blob: Blob


class Located(NamedTuple):
    blob: Blob
    copy: Blob | None
    """The agent's copy, or None if it has none in shared memory."""


class Storage:
    """Keeps this PE's blobs, and gets those of other PEs by the shortest way.

    Any thread may call `keep`, and `kept` for a blob that only it frees. The rest runs in the loop.
    """

    def __init__(
        self,
        loop: Loop,
        messenger: Messenger,
        address: str | None,
        say: Callable[[str], None],
    ) -> None:
        """`address` is this PE's IP address, if PEs use IP. `say` shows the user a notice."""
        self._messenger = messenger
        self._host: Host | None = None
        self.agent = -1
        """The host's first PE that is not lost."""
        # From a random start, so that the blobs of two Charm++ jobs never share an id.
        self._serial = count(int.from_bytes(os.urandom(7), "little"))
        self._copies: dict[BlobId, BlobCopy] = {}
        self._in_files: set[BlobId] = set()
        self._downloads: dict[BlobId, Download] = {}
        self._waiting_for_agent: dict[Blob, list[OnLocal]] = {}
        self.on_freed: Callable[[BlobId], None] = lambda _: None
        self._tcp = TcpTransport(loop, messenger, self._copies, self._downloads, address, say)
        self._transports: list[BlobTransport] = [
            self._tcp,
            CharmBlobTransport(messenger, self._copies, self._downloads),
        ]
        """The ways to fetch a blob, the fastest first. The last one takes every download."""
        messenger.on({Subscribe: self._on_subscribe, Free: self._on_free})
        messenger.on({Locate: self._on_locate, Located: self._on_located})

    def bind(self, host: Host) -> None:
        """Learn which host this PE is on. Call this before anything is kept or fetched."""
        self._host, self.agent = host, host.agent_pe

    def serve_at(self, address: str) -> None:
        """Learn this PE's address from others, as one that is alone in its job knows none."""
        self._tcp.address = address

    def keep(self, content: int | Sequence[Buffer], name: BlobId | None = None) -> Blob:
        """Own these bytes, or this memory file, until a `Free` message comes."""
        held: int | bytes
        if not isinstance(content, int):
            may_use_file = self._has_file_for(sum(map(len, content)))
            file = blobs.file_holding(content) if may_use_file else None
            held = b"".join(content) if file is None else file
        elif self._has_file_for(size := os.fstat(content).st_size):
            held = content
        else:
            held = bytes(blobs.read_file(content, size))
            os.close(content)
        return self._add_copy(name or BlobId(self._messenger.pe, next(self._serial)), held).blob

    def kept(self, blob: Blob) -> Local:
        return self._copies[blob.id].local

    def read(self, local: Local) -> Buffer:
        """Return a local blob's content. One that this PE holds needs no further descriptor."""
        if isinstance(local, bytes):
            return local
        copy = self._copies.get(local.id)
        return copy.view() if copy and copy.is_complete else local.view(writable=True)

    def localize(self, blob: Blob, then: OnLocal, for_whole_host: bool = True) -> None:
        """Make the blob readable on this host, and pass it to `then`, perhaps at once.

        A blob `for_whole_host` comes through the agent, so that the host has only one copy.
        """
        assert self._host is not None
        is_here = blob.host == node_of(self._host.name)
        may_ask_agent = self._messenger.pe != self.agent and not (is_here and blob.path)
        if blob.id in self._downloads:
            self._downloads[blob.id].waiting.append(then)
        elif blob.id in self._copies:
            then(self.kept(blob))
        elif is_here and blob.is_readable_here():
            then(blob)
        elif may_ask_agent and (for_whole_host or blob.id.owner == self.agent):
            if blob not in self._waiting_for_agent:
                self._messenger.send(self.agent, Locate(blob))
            self._waiting_for_agent.setdefault(blob, []).append(then)
        else:
            self._download(blob, then, may_pass_on=for_whole_host)

    def localize_all(
        self,
        private: Sequence[Blob],
        shared: Sequence[Blob],
        then: Callable[[dict[BlobId, Local]], None],
    ) -> None:
        """Localize blobs for this PE alone and blobs for its whole host, and then call `then`."""
        wanted = {blob.id: blob for blob in (*private, *shared)}
        shared_ids = {blob.id for blob in shared}
        found: dict[BlobId, Local] = {}

        def collect(name: BlobId, local: Local) -> None:
            found[name] = local
            if len(found) == len(wanted):
                then(found)

        if not wanted:
            then(found)
        for name, blob in wanted.items():
            self.localize(blob, partial(collect, name), for_whole_host=name in shared_ids)

    def note_losses(self) -> None:
        """Stop waiting for the PEs that the messenger now lists as lost."""
        assert self._host is not None
        lost = self._messenger.lost
        for name in [name for name in self._downloads if name.owner in lost]:
            self._drop(name)
        if self.agent in lost:
            self.agent = next(pe for pe in self._host.pes if pe not in lost)
            for name in list(self._copies):  # The agent would have passed their `Free` on.
                if name.owner != self._messenger.pe:
                    self._messenger.send(name.owner, Subscribe(name))
            waiting, self._waiting_for_agent = self._waiting_for_agent, {}
            for blob, callbacks in waiting.items():
                for then in callbacks:
                    self.localize(blob, then)

    def _has_file_for(self, size: int) -> bool:
        quarter = 4 * len(self._in_files) // descriptors.most_for_blobs()
        return quarter < 4 and size >= _LEAST_SIZE_BY_QUARTER[quarter]

    def _add_copy(self, name: BlobId, content: int | bytes, size: int | None = None) -> BlobCopy:
        assert self._host is not None
        if isinstance(content, int):
            self._in_files.add(name)
        copy = self._copies[name] = BlobCopy(name, node_of(self._host.name), content, size)
        return copy

    def _download(self, blob: Blob, then: OnLocal, may_pass_on: bool) -> None:
        if blob.id.owner in self._messenger.lost or blob.id.owner == self._messenger.pe:
            then(b"")
            return
        file = blobs.file_holding([]) if self._has_file_for(blob.size) else None
        copy = self._add_copy(blob.id, b"" if file is None else file, blob.size)
        self._downloads[blob.id] = Download(blob, copy, may_pass_on, self._advance, [then])
        self._messenger.send(blob.id.owner, Subscribe(blob.id))
        self._advance(self._downloads[blob.id])

    def _advance(self, download: Download) -> None:
        if self._downloads.get(download.original.id) is not download:
            return
        if download.copy.is_complete:
            self._end_download(download.original.id, download.copy.local)
            return
        for transport in self._transports:
            if transport.fetch(download):
                return

    def _end_download(self, name: BlobId, local: Local) -> None:
        for then in self._downloads.pop(name).waiting:
            then(local)

    def _on_subscribe(self, request: Subscribe) -> None:
        if copy := self._copies.get(request.blob):
            copy.subscribers.add(self._messenger.sender)
        else:
            self._messenger.send(self._messenger.sender, Free(request.blob))

    def _on_locate(self, request: Locate) -> None:
        asker = self._messenger.sender

        def answer(local: Local) -> None:
            if copy := self._copies.get(request.blob.id):
                copy.subscribers.add(asker)
            shared = local if isinstance(local, Blob) else None
            self._messenger.send(asker, Located(request.blob, shared))

        self.localize(request.blob, answer)

    def _on_located(self, answer: Located) -> None:
        blob, shared = answer
        if shared and blob.id not in self._copies and self._has_file_for(blob.size):
            # The same memory under a descriptor of our own, which no loss of the agent can take.
            with contextlib.suppress(OSError):
                self._add_copy(blob.id, shared.open())
        for then in self._waiting_for_agent.pop(blob):
            if blob.id in self._copies:
                self.localize(blob, then)
            elif shared and shared.is_readable_here():
                then(shared)
            else:
                self._download(blob, then, may_pass_on=False)

    def _on_free(self, request: Free) -> None:
        self._drop(request.blob)
        self.on_freed(request.blob)

    def _drop(self, name: BlobId) -> None:
        if copy := self._copies.pop(name, None):
            copy.close()
            self._in_files.discard(name)
            for pe in copy.subscribers:
                self._messenger.send(pe, Free(name))
        if name in self._downloads:
            self._end_download(name, b"")
