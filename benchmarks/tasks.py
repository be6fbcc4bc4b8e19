"""The tasks. Sleeping stands in for a GPU kernel: it takes time and leaves the core free."""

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


def negate(array):
    return -array
