"""On PE 0 in the plain form: stands in for the caller at the other end of the local socket."""

import socket
import time
from collections.abc import Callable
from typing import Any

from ...api.plain.channel import (
    Channel,
    Close,
    FetchBlob,
    FetchedBlob,
    FreeBlob,
    Keep,
    Kept,
    Printed,
)
from ...values.transfer.storage import Local
from ..messages import Exit
from ..pe import Pe
from ..router import SCHEDULER_PE

_LAST_WORDS_SECONDS = 1


class Server:
    def __init__(self, pe: Pe, socket_path: str) -> None:
        """Call before the PE is awake."""
        self._pe = pe
        caller = socket.socket(socket.AF_UNIX)
        caller.connect(socket_path)
        self._channel = Channel(pe.loop, caller, self._on_message, self._exit)
        pe.router.on({Printed: self._channel.send})
        self._connection = pe.connect(self._channel.send)

    def when_all_is_sent(self, then: Callable[[], None]) -> None:
        deadline = time.monotonic() + _LAST_WORDS_SECONDS

        def check() -> None:
            if self._channel.has_unsent and time.monotonic() < deadline:
                self._pe.loop.call_later(0.002, check)
            else:
                then()

        self._pe.loop.call_soon(check)

    def _on_message(self, message: Any, file: int | None) -> None:
        storage = self._pe.storage
        if isinstance(message, Keep):
            storage.keep([message.data or b""] if file is None else file, message.blob)
            self._channel.send(Kept())
        elif isinstance(message, FetchBlob):
            storage.localize(message.blob, lambda local: self._hand_over(message, local), False)
        elif isinstance(message, FreeBlob):
            self._connection.free(message.blob, message.is_shared)
        elif isinstance(message, Close):
            self._exit()
        else:
            self._connection.send(message)

    def _hand_over(self, request: FetchBlob, local: Local) -> None:
        blob = request.blob
        if isinstance(local, bytes):
            self._channel.send(FetchedBlob(blob, local))
        elif request.as_file:
            self._channel.send(FetchedBlob(blob, None), local.open)
        else:
            try:
                self._channel.send(FetchedBlob(blob, bytes(local.view(writable=False))))
            except OSError:  # Its owner has died just now, so it can only be asked in vain.
                self._on_message(FetchBlob(blob._replace(path=None), as_file=False), None)

    def _exit(self) -> None:
        self._pe.router.send(SCHEDULER_PE, Exit(0))
