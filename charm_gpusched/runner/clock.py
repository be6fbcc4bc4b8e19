"""A clock that stands still while its process is stopped or frozen."""

import time

from .loop import Loop

_TICK = 0.2
_LONGEST_GAP = 0.5


class TimeoutClock:
    """It is read often, so a long gap in which the process did no work was a stop.

    SIGCONT would not do: a frozen cgroup or a paused machine sends none.
    """

    def __init__(self, loop: Loop) -> None:
        self._seconds = 0.0
        self._last, self._cpu = time.monotonic(), time.process_time()
        loop.every(_TICK, self._tick)

    def now(self) -> float:
        """In the loop only. Seconds since it was made."""
        last, self._last = self._last, time.monotonic()
        gap = self._last - last
        if gap > _LONGEST_GAP:  # The user's code may have kept the GIL, and that time counts.
            gap = min(gap, max(_LONGEST_GAP, time.process_time() - self._cpu))
        self._seconds += gap
        return self._seconds

    def _tick(self) -> None:
        self.now()
        self._cpu = time.process_time()
