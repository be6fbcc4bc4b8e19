"""The transport that always works, and is slow: the owner sends the blob in Charm++ messages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..blobs import BlobId
from .blob_copy import BlobCopy
from .transports import Download, Messenger

_PIECE_BYTES = 2 << 20


class AskPiece(NamedTuple):
    blob: BlobId
    offset: int


class BlobPiece(NamedTuple):
    blob: BlobId
    offset: int
    data: bytes


@dataclass
class CharmBlobTransport:
    """Fetches one piece in each step, so a faster transport can take over between two pieces."""

    messenger: Messenger
    copies: Mapping[BlobId, BlobCopy]
    downloads: Mapping[BlobId, Download]

    def __post_init__(self) -> None:
        self.messenger.on({AskPiece: self._on_ask_piece, BlobPiece: self._on_piece})

    def fetch(self, download: Download) -> bool:
        name = download.original.id
        self.messenger.send(name.owner, AskPiece(name, download.copy.received))
        return True

    def _on_ask_piece(self, request: AskPiece) -> None:
        if copy := self.copies.get(request.blob):
            data = copy.read(request.offset, _PIECE_BYTES)
            self.messenger.send(self.messenger.sender, BlobPiece(*request, data))

    def _on_piece(self, piece: BlobPiece) -> None:
        download = self.downloads.get(piece.blob)
        if download and download.copy.append(piece.offset, piece.data):
            download.advance(download)
