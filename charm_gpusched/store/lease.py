"""A file that tells other processes, on any host, whether its owner is still alive.

The owner holds a flock on it, which the kernel drops however the owner dies. Some network file
systems have no flock, or one that other hosts do not see, so a thread also keeps touching it.
"""

import contextlib
import fcntl
import functools
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterable
from pathlib import Path

from . import files

BEAT_SECONDS = 0.5
WATCH_SECONDS = 3.0


class Lease:
    """Announces this process at `path` until it is closed or the process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._closed = threading.Event()
        # Locked under another name first, or a reader could find it unlocked and call it dead.
        draft = files.draft_of(path)
        self._file = files.create(draft)
        try:
            owner = {"host": socket.gethostname(), "pid": os.getpid(), "locked_on": self._lock()}
            files.write_all(self._file, files.encode_json(owner))
            os.fsync(self._file.fileno())
            draft.replace(path)
        except OSError:
            self._file.close()
            files.remove(draft)
            raise
        _held.add(self)
        self._heart = threading.Thread(target=self._beat, name="gpusched-lease", daemon=True)
        self._heart.start()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._heart.join()
            files.remove(self.path)
            with contextlib.suppress(OSError):
                self._file.close()

    def _lock(self) -> str | None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return None
        return _kernel()

    def _beat(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._file.fileno())

    def _disown(self) -> None:
        self._closed = threading.Event()
        self._closed.set()
        self._file.close()


_held: "weakref.WeakSet[Lease]" = weakref.WeakSet()


def _disown_after_fork() -> None:
    """A forked child shares the lock, and would keep a killed parent looking alive."""
    for lease in _held:
        lease._disown()


os.register_at_fork(after_in_child=_disown_after_fork)


@functools.cache
def _kernel() -> str:
    """Names the running kernel. Processes that share it see each other's locks."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def alive_by_lock(path: Path) -> bool | None:
    """Whether the owner lives, or None where only its heartbeat can tell."""
    try:
        with files.open_private(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return False if files.read_json(path).get("locked_on") == _kernel() else None
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except (OSError, ValueError):
        return None


def find_alive(paths: Iterable[Path]) -> Path | None:
    """One whose owner lives. Takes `WATCH_SECONDS` to be sure that a heartbeat has stopped."""
    watched = {}
    for path in paths:
        alive = alive_by_lock(path)
        if alive:
            return path
        if alive is None:
            watched[path] = _last_beat(path)
    deadline = time.monotonic() + WATCH_SECONDS
    while watched and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 5)
        for path, before in list(watched.items()):
            beat = _last_beat(path)
            if beat is None:
                del watched[path]
            elif beat != before:
                return path
    return None


def describe_owner(path: Path) -> str:
    try:
        owner = files.read_json(path)
        return f"process {owner['pid']} on {owner['host']}"
    except (OSError, ValueError, KeyError):
        return "an unknown process"


def _last_beat(path: Path) -> float | None:
    try:
        return files.modified(path)
    except OSError:
        return None
