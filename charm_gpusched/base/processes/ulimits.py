"""Turns a lack of descriptors or processes into an error that names the limit."""

import contextlib
import errno
import os
import resource
import socket
import threading
from collections.abc import Iterator

from ..errors import ConfigError


@contextlib.contextmanager
def naming_limits() -> Iterator[None]:
    """Raise ConfigError in place of a failure to open a file, or to start a process or thread."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise _too_few("open files", "-n", resource.RLIMIT_NOFILE) from None
        if error.errno == errno.EAGAIN:
            raise _too_few_processes() from None
        raise
    except RuntimeError as error:
        if "can't start new thread" in str(error):
            raise _too_few_processes() from None
        raise


def require_room(*, processes: int, descriptors: int) -> None:
    """Raise ConfigError unless so many more processes can be started, and descriptors opened.

    It tries, as what is left depends on all of the user's processes. Threads count as processes.
    """
    with naming_limits(), contextlib.ExitStack() as undo:
        for _ in range(descriptors):
            undo.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        for _ in range(processes):
            release = threading.Event()
            thread = threading.Thread(target=release.wait, daemon=True)
            thread.start()
            undo.callback(thread.join)
            undo.callback(release.set)


def _too_few_processes() -> ConfigError:
    cgroup = " If that is not it, a cgroup's pids.max or a lack of memory is."
    return _too_few("processes and threads", "-u", resource.RLIMIT_NPROC, cgroup)


def _too_few(what: str, option: str, limit: int, other_causes: str = "") -> ConfigError:
    soft, _ = resource.getrlimit(limit)
    value = "unlimited" if soft == resource.RLIM_INFINITY else soft
    return ConfigError(
        f"{socket.gethostname()} allows too few {what} for the pool: `ulimit {option}` is "
        f"{value}. Raise that limit.{other_causes}"
    )
