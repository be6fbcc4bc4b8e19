"""Tells when this process began, without psutil, which would slow the start of every runner."""

import os
import time


def start_time() -> float:
    """Return the time of this process's start, on the clock of `time.time`."""
    with open("/proc/self/stat", "rb") as stat:
        ticks = int(stat.read().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
