"""Child processes: reading them, and making sure that they end."""

import ctypes
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_TICK_SECONDS = 0.2

_prctl = ctypes.CDLL(None).prctl


def die_with_parent() -> None:
    """For `preexec_fn`."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def adopt_orphans() -> None:
    """Keep every descendant a descendant, also one whose parent has died."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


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
