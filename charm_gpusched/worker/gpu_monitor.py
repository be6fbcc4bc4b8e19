"""Reads a worker's GPU on a thread of its own, as NVML can be slow or never return."""

import contextlib
import functools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ..base.loop import Callback, Loop
from ..base.model.readings import GpuReading
from ..scheduler.messages import GpuObserved

PERIOD = 0.4
"""Seconds between readings."""


class _ReadingWait(NamedTuple):
    """A callback that waits for a reading which began at or after `since`."""

    since: float
    deadline: float
    callback: Callback


class GpuMonitor:
    """Sends the scheduler a reading of the GPU at regular times, and on request.

    Its methods and callbacks run in the loop. Only `read` runs on the thread.
    """

    def __init__(
        self,
        loop: Loop,
        device: str,
        read: Callable[[], GpuReading],
        send: Callable[[GpuObserved], None],
        stuck_after: float,
        on_stuck: Callback,
    ) -> None:
        self._loop, self._device, self._send, self._on_stuck = loop, device, send, on_stuck
        self._requests: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiting: deque[_ReadingWait] = deque()
        self._reading_since: float | None = None
        self._last_began, self._last_took = -math.inf, 0.0
        # A reading's age is counted in ticks, which stop with the PE and while a task has the GIL.
        self._ticks, self._most_ticks = 0, math.ceil(stuck_after / PERIOD) + 1
        threading.Thread(
            target=self._read_on_request, args=[read], name="gpusched-nvml", daemon=True
        ).start()
        loop.every(PERIOD, self._on_tick)

    def after_reading(self, callback: Callback, patience: float) -> None:
        """Call `callback` once a new reading has been sent, or else after `patience` seconds.

        Callbacks run in the order in which they were given.
        """
        if not patience and not self._waiting:
            callback()
            return
        now = time.monotonic()
        is_too_slow = max(self._last_took, now - (self._reading_since or now)) >= patience
        self._waiting.append(_ReadingWait(now, now if is_too_slow else now + patience, callback))
        if not is_too_slow and patience < math.inf:
            self._loop.call_later(patience, self._run_due_callbacks)
        self._run_due_callbacks()

    def _run_due_callbacks(self) -> None:
        waiting, now = self._waiting, time.monotonic()
        while waiting and (waiting[0].since <= self._last_began or waiting[0].deadline <= now):
            waiting.popleft().callback()
        if waiting:
            self._start_reading()

    def _on_tick(self) -> None:
        self._ticks += 1
        self._start_reading()
        if self._ticks == self._most_ticks:
            while self._waiting:
                self._waiting.popleft().callback()
            self._on_stuck()

    def _start_reading(self) -> None:
        if self._reading_since is None:
            self._reading_since, self._ticks = time.monotonic(), 0
            self._requests.put(None)

    def _read_on_request(self, read: Callable[[], GpuReading]) -> None:
        while True:
            self._requests.get()
            reading = None
            with contextlib.suppress(OSError):  # Out of descriptors, say: the last reading stands.
                reading = read()
            self._loop.call_soon(functools.partial(self._on_reading, reading))

    def _on_reading(self, reading: GpuReading | None) -> None:
        assert self._reading_since is not None
        self._last_began, self._reading_since = self._reading_since, None
        self._last_took = time.monotonic() - self._last_began
        if reading:
            self._send(GpuObserved(self._device, reading, self._last_took))
        self._run_due_callbacks()
