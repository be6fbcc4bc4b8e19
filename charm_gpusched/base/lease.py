"""A file that tells other processes, on any host, whether its owner is still alive.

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


class LeaseRenewer:
    """One thread that keeps touching any number of leases."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._leases: set[FileLease] = set()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, lease: "FileLease") -> None:
        with self._lock:
            self._leases.add(lease)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="gpusched-lease", daemon=True
                )
                self._thread.start()

    def discard(self, lease: "FileLease") -> None:
        with self._lock:
            self._leases.discard(lease)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            thread = self._thread
        if thread:
            thread.join()

    def _run(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            with self._lock:
                leases = list(self._leases)
            for lease in leases:
                lease.touch()


class FileLease:
    """Announces this process at `path` until it is closed or the process ends."""

    def __init__(self, path: Path, renewer: LeaseRenewer | None = None) -> None:
        """Without a renewer to share, it has one of its own."""
        self.path = path
        self._renewer = renewer or LeaseRenewer()
        self._owns_renewer = renewer is None
        self._in_use = threading.Lock()
        # Locked under another name first, or a reader could find it unlocked and call it dead.
        draft = files.draft_of(path)
        self._file = files.create(draft)
        try:
            owner = {"host": socket.gethostname(), "pid": os.getpid(), "locked_on": self._lock()}
            self.content = files.encode_json({**owner, "name": path.name})
            files.write_all(self._file, self.content)
            # Closing any descriptor makes an NFS client send the content, and costs no fsync.
            os.close(os.dup(self._file.fileno()))
            draft.replace(path)
        except OSError:
            self._file.close()
            files.remove(draft)
            raise
        _held.add(self)
        self._renewer.add(self)

    def touch(self) -> None:
        with self._in_use, contextlib.suppress(OSError):
            if not self._file.closed:
                os.utime(self._file.fileno())

    def close(self) -> None:
        with self._in_use:
            if self._file.closed:
                return
            files.remove(self.path)
            with contextlib.suppress(OSError):
                self._file.close()
        self._renewer.discard(self)
        if self._owns_renewer:
            self._renewer.close()

    def _lock(self) -> str | None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return None
        return _kernel()

    def _disown(self) -> None:
        self._in_use = threading.Lock()  # A thread that was not forked may hold the old one.
        self._file.close()


_held: "weakref.WeakSet[FileLease]" = weakref.WeakSet()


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


def is_locked(path: Path) -> bool | None:
    """None if that cannot be found out, as on a file system without locks."""
    try:
        with files.open_private(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def alive_by_lock(path: Path) -> bool | None:
    """Whether the owner lives, or None where only its heartbeat can tell."""
    locked = is_locked(path)
    try:
        if files.read_json(path).get("locked_on") == _kernel():
            return locked
        return True if locked and files.age(path) < SILENCE_SECONDS else None
    except FileNotFoundError:
        return False
    except (OSError, ValueError):
        return locked or None


def find_alive(paths: Iterable[Path]) -> Path | None:
    return next(living(paths), None)


def living(paths: Iterable[Path]) -> Iterator[Path]:
    """Those whose owners live. Takes `WATCH_SECONDS` to be sure that a heartbeat has stopped."""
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
    try:
        return files.modified(path)
    except OSError:
        return None
