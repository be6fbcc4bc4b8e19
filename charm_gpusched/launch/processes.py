"""Child processes: reading them, and making sure that they end."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO

from ..runner.reaper import adopt_orphans, die_with_parent, end_descendants, reap

__all__ = [
    "Inbox",
    "adopt_orphans",
    "chunks",
    "die_with_parent",
    "end_descendants",
    "in_background",
    "pump",
    "reap",
]

_TICK_SECONDS = 0.2


def in_background(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def chunks(pipe: IO[bytes] | None) -> Iterator[bytes]:
    """What arrives on a pipe, as it arrives."""
    assert pipe is not None
    while data := os.read(pipe.fileno(), 65536):
        yield data


def pump(pipe: IO[bytes] | None, receive: Callable[[bytes], object]) -> threading.Thread:
    def read() -> None:
        for data in chunks(pipe):
            receive(data)

    return in_background(read)


class Inbox:
    """Events from threads and signal handlers, for the main thread."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[object] = queue.SimpleQueue()

    def put(self, event: object) -> None:
        self._queue.put(event)

    def events(self, seconds: float) -> Iterator[object]:
        """The events of the next `seconds`, and None whenever there has been none for a moment.

        Those pauses also let Python run the handler of a signal that hit another thread.
        """
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline or not self._queue.empty():
            try:
                yield self._queue.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                yield None
