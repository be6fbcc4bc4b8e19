"""A small event loop that something else turns, one thread at a time.

asyncio's will not do: in a PE, Charm++'s scheduler and a standby thread take turns at it.
"""

import contextlib
import heapq
import math
import os
import select
import time
from collections import deque
from collections.abc import Callable
from itertools import count

Callback = Callable[[], object]


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """Runs callbacks, timers and watches on descriptors.

    Any thread, and any finalizer, may call `call_soon`, `call_later` and `wake`.
    """

    def __init__(self) -> None:
        self._poll = select.poll()
        self._callbacks: dict[int, Callback] = {}
        self._soon: deque[Callback] = deque()
        self._new_timers: deque[tuple[float, int, Timer]] = deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._serial = count()
        self._sweep_at = 0
        self._is_asleep = self._was_woken = False
        self._wake_ups, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(self._wake_ups, lambda: os.read(self._wake_ups, 4096))

    def watch(self, descriptor: int, callback: Callback, events: int = select.POLLIN) -> None:
        """Call back when a descriptor is ready. The callback may find that it no longer is."""
        self._callbacks[descriptor] = callback
        self._poll.register(descriptor, events)

    def unwatch(self, descriptor: int) -> None:
        if self._callbacks.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def call_soon(self, callback: Callback) -> None:
        self._soon.append(callback)
        if self._is_asleep:
            self.wake()

    def call_later(self, seconds: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        self._new_timers.append((time.monotonic() + seconds, next(self._serial), timer))
        if self._is_asleep:
            self.wake()
        return timer

    def every(self, seconds: float, callback: Callback) -> None:
        def repeat() -> None:
            self.call_later(seconds, repeat)
            callback()

        self.call_later(seconds, repeat)

    def wake(self) -> None:
        """End the sleep of this turn, or spare the next turn its sleep."""
        self._was_woken = True
        if self._is_asleep:
            self._is_asleep = False
            with contextlib.suppress(BlockingIOError):
                os.write(self._waker, b".")

    def run_soon_callbacks(self) -> bool:
        """Run the callbacks that `call_soon` has queued. Return True if there were any."""
        due = len(self._soon)
        for _ in range(due):
            self._soon.popleft()()
        return due > 0

    def turn(self, longest_wait: float) -> None:
        """Wait until something is due, and run that."""
        # Set before looking for work: whoever adds some later will see it, and wake us.
        self._is_asleep = True
        timers = self._current_timers()
        wait = 0 if self._soon or self._was_woken else longest_wait
        if wait and timers:
            wait = max(0, min(wait, timers[0][0] - time.monotonic()))
        ready = self._poll.poll(math.ceil(wait * 1000))
        self._is_asleep = self._was_woken = False
        for descriptor, _ in ready:
            if callback := self._callbacks.get(descriptor):  # An earlier one may have unwatched it.
                callback()
        now = time.monotonic()
        while timers and timers[0][0] <= now:
            if callback := heapq.heappop(timers)[2].callback:
                callback()
        self.run_soon_callbacks()

    def close(self) -> None:
        os.close(self._wake_ups)
        os.close(self._waker)

    def _current_timers(self) -> list[tuple[float, int, Timer]]:
        while self._new_timers:
            heapq.heappush(self._timers, self._new_timers.popleft())
        if len(self._timers) > self._sweep_at:  # Drop cancelled timers before they are due.
            self._timers = sorted(entry for entry in self._timers if entry[2].callback)
            self._sweep_at = 2 * len(self._timers) + 32
        return self._timers
