"""A clock that stands still while its process is stopped or frozen."""

import time

TICK_SECONDS = 0.2
"""How often a `RunningClock` should be read, at the least."""


class RunningClock:
    """Counts the seconds for which this process has been able to run.

    Time limits go by this clock, so that Ctrl-Z, a frozen cgroup or a paused machine does not
    use them up. The last two send no SIGCONT. So the clock must be read at every tick, and takes a
    longer gap between two readings for a stop.
    """

    def __init__(self, longest_gap: float = 1) -> None:
        self._longest_gap = longest_gap
        self._seconds = 0.0
        self._last_reading = self._cpu_read_at = time.monotonic()
        self._cpu_seconds = time.process_time()

    def now(self) -> float:
        """Return the running time since the clock was made. Call this from one thread at a time."""
        reading = time.monotonic()
        gap, self._last_reading = reading - self._last_reading, reading
        if gap > self._longest_gap:
            # The user's code may have kept the GIL, and the time that it computed for counts.
            gap = min(gap, max(self._longest_gap, time.process_time() - self._cpu_seconds))
        if reading - self._cpu_read_at > TICK_SECONDS / 2:  # Not every time: it is a system call.
            self._cpu_read_at, self._cpu_seconds = reading, time.process_time()
        self._seconds += gap
        return self._seconds
