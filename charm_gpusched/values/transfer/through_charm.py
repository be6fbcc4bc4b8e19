"""The transport that always works, and is slow: the owner sends the blob in Charm++ messages."""

from collections.abc import Mapping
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


class CharmTransport:
    """Fetches one piece in each step, so a faster transport can take over between two pieces."""

    def __init__(
        self,
        messenger: Messenger,
        copies: Mapping[BlobId, BlobCopy],
        downloads: Mapping[BlobId, Download],
    ) -> None:
        self._messenger = messenger
        self._copies = copies
        self._downloads = downloads
        messenger.on({AskPiece: self._on_ask_piece, BlobPiece: self._on_piece})

    def fetch(self, download: Download) -> bool:
        name = download.original.id
        self._messenger.send(name.owner, AskPiece(name, download.copy.received))
        return True

    def _on_ask_piece(self, request: AskPiece) -> None:
        if copy := self._copies.get(request.blob):
            data = copy.read(request.offset, _PIECE_BYTES)
            self._messenger.send(self._messenger.sender, BlobPiece(*request, data))

    def _on_piece(self, piece: BlobPiece) -> None:
        download = self._downloads.get(piece.blob)
        if download and download.copy.append(piece.offset, piece.data):
            download.advance(download)
