"""How a PE divides its descriptors between blobs, connections, runners and the user's code."""

import contextlib
import errno
import fcntl
import os
import resource

_WANTED = 1 << 16
"""Not the hard limit, which can be a billion: some programs close every number up to theirs."""
_SELECTABLE = 1024
"""select() refuses descriptors from here on, which is why that is the usual soft limit."""
_FOR_ONE_RUNNER = 16


def _limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED)), hard))


def most_for_blobs() -> int:
    return _limit() // 2


def most_connections() -> int:
    """To other PEs, and as many from them."""
    return _limit() // 16


def moved_up(descriptor: int) -> int:
    """The same file, where possible under a number that leaves the low ones to the user's code."""
    with contextlib.suppress(OSError):
        low, descriptor = descriptor, fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _SELECTABLE)
        os.close(low)
    return descriptor


def require_room_for_runner() -> None:
    """Raises before the last ones are gone, which the runners that exist need for their results."""
    most = _limit()
    if len(os.listdir("/proc/self/fd")) + _FOR_ONE_RUNNER > most - min(most // 8, 128):
        raise OSError(errno.EMFILE, f"Too many open files for `ulimit -n {most}`")
