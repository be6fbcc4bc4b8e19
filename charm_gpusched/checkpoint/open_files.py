"""A few files kept open between uses, however many are used."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

_KEPT = 16


class OpenFiles:
    """Lends a file to one thread at a time. Its lock is never held while the disk is at work."""

    def __init__(self, opener: Callable[[Path], BinaryIO]) -> None:
        self._opener = opener
        self._lock = threading.Lock()
        self._idle: dict[Path, BinaryIO] = {}
        self._room = _KEPT

    @contextlib.contextmanager
    def borrow(self, path: Path) -> Iterator[BinaryIO]:
        with self._lock:
            file = self._idle.pop(path, None)
        file = file or self._opener(path)
        try:
            yield file
        finally:
            with self._lock:
                surplus = self._idle.pop(path, None)
                self._idle[path] = file
                if len(self._idle) > self._room:
                    surplus = self._idle.pop(next(iter(self._idle)))
            if surplus:
                surplus.close()

    def discard(self, path: Path) -> None:
        with self._lock:
            file = self._idle.pop(path, None)
        if file:
            file.close()

    def close(self) -> None:
        """A file that is on loan is closed when it comes back."""
        with self._lock:
            idle, self._idle, self._room = self._idle, {}, 0
        for file in idle.values():
            with contextlib.suppress(OSError):
                file.close()
