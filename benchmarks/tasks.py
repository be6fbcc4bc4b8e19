"""The tasks. Sleeping stands in for a GPU kernel: it takes time and leaves the core free."""

import contextlib
import os
import time


def nothing(item):
    return item


def kernel(seconds):
    """Gives the time that it took."""
    start = time.perf_counter()
    if seconds:
        time.sleep(seconds)
    return time.perf_counter() - start


def warm_up(_):
    time.sleep(0.2)
    return os.getpid()


def total(array):
    return float(array.sum())


def host_with(array):
    assert array[-1] == array[0]
    time.sleep(0.5)  # So that each worker gets one.
    return os.uname().nodename


def processes_of_host():
    """No task. Nothing but the program that is measured runs in the host's network namespace."""
    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if os.path.samefile(f"/proc/{process.pid}/ns/net", "/proc/self/ns/net"):
                yield process
