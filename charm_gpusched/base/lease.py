"""Keeps a lease: a file that tells processes on any host whether its owner is still alive.

The owner holds a flock on it, which the kernel drops however the owner dies. Some network file
systems have no flock, or one that other hosts do not see, so a thread also keeps touching it.
That heartbeat also exposes a dead host whose lock an NFSv3 server goes on holding.
"""

import contextlib
import fcntl
import functools
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from . import files

BEAT_SECONDS = 0.5
WATCH_SECONDS = 3.0
SILENCE_SECONDS = 120
"""How long another host's lock counts without a heartbeat, as while its owner holds the GIL."""


class FileLease:
    """Announces this process at `path` until it is closed or the process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._closing = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="gpusched-lease", daemon=True)
        # Locked under another name first, or a reader could find it unlocked and call it dead.
        draft = files.draft_of(path)
        self._file = files.create(draft)
        try:
            owner = {"host": socket.gethostname(), "pid": os.getpid(), "locked_on": self._lock()}
            files.write_all(self._file, files.encode_json(owner))
            # Closing any descriptor makes an NFS client send the content, and costs no fsync.
            os.close(os.dup(self._file.fileno()))
            draft.replace(path)
            self._heartbeat.start()
        except BaseException:
            self._closing.set()
            self._file.close()
            files.remove(draft)
            files.remove(path)
            raise
        _held.add(self)

    def close(self) -> None:
        if not self._file.closed:
            self._closing.set()
            self._heartbeat.join()
            files.remove(self.path)
            with contextlib.suppress(OSError):
                self._file.close()

    def _beat(self) -> None:
        while not self._closing.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._file.fileno())

    def _lock(self) -> str | None:
        """Lock the file. Return the kernel that holds the lock, or None without flock."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return None
        return _kernel()


_held: "weakref.WeakSet[FileLease]" = weakref.WeakSet()


def _disown_after_fork() -> None:
    """Close the child's copies of the locks, which would keep a killed parent looking alive."""
    for lease in _held:
        lease._file.close()


os.register_at_fork(after_in_child=_disown_after_fork)


@functools.cache
def _kernel() -> str:
    """Return an id of the running kernel. Processes that share it see each other's locks."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def is_locked(path: Path) -> bool | None:
    """Return None if that cannot be found out, as on a file system without locks."""
    try:
        with files.open_private(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def alive_by_lock(path: Path) -> bool | None:
    """Return whether the owner lives, or None where only its heartbeat can tell."""
    locked = is_locked(path)
    try:
        if files.read_json(path).get("locked_on") == _kernel():
            return locked
        return True if locked and files.age(path) < SILENCE_SECONDS else None
    except FileNotFoundError:
        return False
    except (OSError, ValueError):
        return locked or None


def living(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the leases whose owners live. It may watch their heartbeats for `WATCH_SECONDS`."""
    watched = {}
    for path in paths:
        alive = alive_by_lock(path)
        if alive:
            yield path
        elif alive is None:
            watched[path] = last_beat(path)
    deadline = time.monotonic() + WATCH_SECONDS
    while watched and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 5)
        for path, before in list(watched.items()):
            beat = last_beat(path)
            if beat is None or beat != before:
                del watched[path]
                if beat is not None:
                    yield path


def describe_owner(path: Path) -> str:
    try:
        owner = files.read_json(path)
        return f"process {owner['pid']} on {owner['host']}"
    except (OSError, ValueError, KeyError):
        return "an unknown process"


def last_beat(path: Path) -> float | None:
    """Return when the lease was last touched, or None if it is gone."""
    try:
        return files.modified(path)
    except OSError:
        return None
