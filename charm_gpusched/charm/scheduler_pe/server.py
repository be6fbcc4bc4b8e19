"""Serves the caller of the plain form, for which PE 0 stands in at this end of the Unix socket."""

from collections import deque

from ...api.plain import local_sockets
from ...api.plain.channel import (
    BlobReply,
    Channel,
    ClosePool,
    FetchBlobs,
    FreeBlob,
    KeepBytes,
    KeepFile,
    ShowNotice,
)
from ...runs.records.endings import KILLED, Ending
from ...scheduler.messages import ReleaseAllocation, RequestAllocation
from ...values.blobs import BlobId, Buffer
from ..messages import ExitRequest
from ..pe import Pe
from ..router import SCHEDULER_PE

_LAST_WORDS_SECONDS = 1


class CallerServer:
    """Passes messages both ways, and keeps and fetches the caller's large values."""

    def __init__(self, pe: Pe, socket_path: str) -> None:
        """Call this before the PE is awake, while no other thread can turn its loop."""
        self._pe = pe
        self._unhandled: deque[object] = deque()
        self._missing: set[BlobId] = set()
        """Blobs whose files could not be opened. Later messages, which may name them, wait."""
        caller = local_sockets.connect(socket_path)
        self._channel = Channel(pe.loop, caller, self._on_message, self._exit)
        for_caller = ShowNotice, RequestAllocation, ReleaseAllocation
        pe.router.on(dict.fromkeys(for_caller, self._channel.send))
        self._connection = pe.connect(self._channel.send)

    def send_last_messages(self) -> None:
        self._channel.write_all(patience=_LAST_WORDS_SECONDS)

    def _on_message(self, message: object) -> None:
        if isinstance(message, KeepBytes):
            self._pe.storage.keep([message.data], message.blob)
            self._missing.discard(message.blob)
        else:
            self._unhandled.append(message)
        while self._unhandled and not self._missing:
            self._handle(self._unhandled.popleft())

    def _handle(self, message: object) -> None:
        if isinstance(message, KeepFile):
            self._keep_file(message)
        elif isinstance(message, FetchBlobs):
            self._fetch(message)
        elif isinstance(message, FreeBlob):
            self._connection.free(message.blob, message.is_shared)
        elif isinstance(message, ClosePool):
            self._exit(message.ending)
        else:
            self._connection.send(message)

    def _keep_file(self, offer: KeepFile) -> None:
        try:
            self._pe.storage.keep(offer.blob.open(), offer.blob.id)
        except OSError:
            self._missing.add(offer.blob.id)
        self._channel.send(BlobReply(offer.request, offer.blob.id not in self._missing))

    def _fetch(self, wanted: FetchBlobs) -> None:
        def reply(found: object) -> None:
            self._channel.send(BlobReply(wanted.request, found))

        def reply_with_bytes(contents: dict[BlobId, Buffer]) -> None:
            reply({name: bytes(content) for name, content in contents.items()})

        if wanted.as_bytes:
            self._connection.fetch(wanted.blobs, reply_with_bytes)
        else:
            self._pe.storage.localize_all(wanted.blobs, (), reply)

    def _exit(self, ending: Ending = KILLED) -> None:
        """End the pool. A caller that has gone without closing it has been killed."""
        self._pe.router.send(SCHEDULER_PE, ExitRequest(0, ending))
