"""Reports a host's free memory to the scheduler. This runs on the host's *agent*, its first PE."""

import os
import time
from dataclasses import replace

from ..base.loop import Loop
from ..hosts import limits, usage
from ..scheduler.messages import MemoryObserved
from .messages import Bind
from .router import SCHEDULER_PE, Router

_READING_SECONDS = 0.1
_REPORT_SECONDS = 0.5


class MemoryReporter:
    """Reports twice a second, and at every reading while memory is short."""

    def __init__(self, loop: Loop, router: Router, bind: Bind) -> None:
        self._router = router
        self._bind = bind
        self._cgroups = limits.Cgroups()
        self._next_report = 0.0
        loop.every(_READING_SECONDS, self._observe_memory)

    def _observe_memory(self) -> None:
        is_due = time.monotonic() >= self._next_report
        try:
            readings = self._cgroups.memory(seek_new_limits=is_due)  # Seeking is most of the cost.
            reading = min(readings, key=lambda r: (not r.critical, not r.short, r.available))
            if reading.short:
                workers = self._bind.pids - {os.getpid()}
                reading = replace(reading, largest_runner=usage.largest_child(workers))
        except OSError:
            return  # This PE has no descriptor to spare just now.
        if reading.short or is_due:
            self._next_report = 0 if reading.short else time.monotonic() + _REPORT_SECONDS
            self._router.send(SCHEDULER_PE, MemoryObserved(self._bind.host.name, reading))
