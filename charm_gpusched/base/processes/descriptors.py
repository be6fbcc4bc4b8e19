"""Divides a PE's file descriptors among blobs, connections, runners and the user's code."""

import contextlib
import errno
import fcntl
import os
import resource

_WANTED = 1 << 16
"""The soft limit to ask for. Some programs close every number up to it, so it is kept small."""
_SELECTABLE = 1024
"""The first descriptor that select() refuses."""
_FOR_ONE_RUNNER = 18


def _limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED)), hard))


def most_for_blobs() -> int:
    return _limit() // 2


def most_connections() -> int:
    """Return how many connections a PE may make to others. It may accept as many again."""
    return _limit() // 16


def moved_up(descriptor: int) -> int:
    """Move a descriptor to a high number if possible, as the user's select() needs the low ones."""
    with contextlib.suppress(OSError):
        low, descriptor = descriptor, fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _SELECTABLE)
        os.close(low)
    return descriptor


def require_room_for_runner() -> None:
    """Raise EMFILE if a new runner would take descriptors that others need for their results."""
    most = _limit()
    if len(os.listdir("/proc/self/fd")) + _FOR_ONE_RUNNER > most - min(most // 8, 128):
        raise OSError(errno.EMFILE, f"Too many open files for `ulimit -n {most}`")
