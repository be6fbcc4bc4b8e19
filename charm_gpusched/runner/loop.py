"""A small event loop that something else turns: in a PE, Charm++'s scheduler does."""

import heapq
import math
import select
import time
from collections import deque
from collections.abc import Callable
from itertools import count

Callback = Callable[[], object]


class Loop:
    def __init__(self) -> None:
        self.last_turn = time.monotonic()
        self._poll = select.poll()
        self._callbacks: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._serial = count()
        self._soon: deque[Callback] = deque()

    def watch(self, descriptor: int, callback: Callback, events: int = select.POLLIN) -> None:
        self._callbacks[descriptor] = callback
        self._poll.register(descriptor, events)

    def unwatch(self, descriptor: int) -> None:
        if self._callbacks.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def call_soon(self, callback: Callback) -> None:
        """Safe from any thread, and from finalizers."""
        self._soon.append(callback)

    def call_later(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._serial), callback))

    def every(self, seconds: float, callback: Callback) -> None:
        def repeat() -> None:
            self.call_later(seconds, repeat)
            callback()

        self.call_later(seconds, repeat)

    def run_soon_callbacks(self) -> bool:
        due = len(self._soon)
        for _ in range(due):
            if self._soon:
                self._soon.popleft()()
        return due > 0

    def turn(self, longest_wait: float) -> None:
        """Wait until something is due, and run that."""
        wait = 0 if self._soon else longest_wait
        if self._timers:
            wait = max(0, min(wait, self._timers[0][0] - time.monotonic()))
        for descriptor, _ in self._poll.poll(math.ceil(wait * 1000)):
            # An earlier callback may have closed it, so callbacks must bear having nothing to do.
            if callback := self._callbacks.get(descriptor):
                callback()
        self.last_turn = now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            heapq.heappop(self._timers)[2]()
        self.run_soon_callbacks()
