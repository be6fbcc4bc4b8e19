"""Child processes: reading them, and making sure that they end."""

import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import IO

from ..base.clock import RunningClock
from ..base.processes.reaper import (
    WATCHDOG_NAME,
    adopt_orphans,
    descendants,
    die_with_parent,
    end_descendants,
    reap,
)

__all__ = [
    "Inbox",
    "adopt_orphans",
    "around_ctrl_z",
    "chunks",
    "die_with_parent",
    "end_descendants",
    "in_background",
    "pump",
    "reap",
    "resume_descendants",
    "suspend_descendants",
]

_TICK_SECONDS = 0.2
_MOST_ROUNDS = 10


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


@contextlib.contextmanager
def around_ctrl_z(pause: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Meanwhile, this process enters `pause()` before Ctrl-Z stops it, and leaves it after `fg`."""
    previous = signal.getsignal(signal.SIGTSTP)

    def handle(*_: object) -> None:
        with pause():
            signal.signal(signal.SIGTSTP, previous)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handle)

    if previous != signal.SIG_IGN:
        signal.signal(signal.SIGTSTP, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, previous)


def suspend_descendants() -> None:
    """All but the watchdog, which must still end this host's tasks if the host is cut off."""
    seen: set[int] = set()
    # Again and again, as one may have forked before its signal came.
    for _ in range(_MOST_ROUNDS):
        if not (new := [pid for pid in descendants() if pid not in seen]):
            break
        _signal_all([pid for pid in new if not _is_watchdog(pid)], signal.SIGSTOP)
        seen.update(new)


def resume_descendants() -> None:
    """Children first, so that nobody who watches a process sees it stopped."""
    _signal_all(descendants()[::-1], signal.SIGCONT)


def _is_watchdog(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as name:
        return name.read().strip() == WATCHDOG_NAME
    return False


def _signal_all(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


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
        clock = RunningClock()
        while clock.now() < seconds or not self._queue.empty():
            try:
                yield self._queue.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                yield None
