"""A host's reserved PE: reports the host's memory, which is also its heartbeat."""

import os
import time
from dataclasses import replace

from ..core.messages import MemoryObserved
from ..hardware import limits, usage
from ..notices import say
from ..runner.loop import Loop
from .liveness import watch_hosts
from .messages import Bind, Heartbeat, Quit
from .router import SCHEDULER_PE, Router

_READING_SECONDS = 0.1
_HEARTBEAT_SECONDS = 0.5


class Agent:
    def __init__(self, loop: Loop, router: Router, bind: Bind) -> None:
        self._router = router
        self._bind = bind
        self._cgroups = limits.Cgroups()
        self._next_report = 0.0
        loop.every(_READING_SECONDS, self._observe_memory)
        if router.pe != SCHEDULER_PE:
            router.on({Heartbeat: lambda _: None})
            watch_hosts(loop, router, bind.peers, bind.settings.host_timeout, self._on_cut_off)

    def _observe_memory(self) -> None:
        readings = self._cgroups.memory()
        reading = min(readings, key=lambda r: (not r.critical, not r.short, r.available))
        if reading.short:
            workers = self._bind.pids - {os.getpid()}
            reading = replace(reading, largest_runner=usage.largest_child(workers))
        if reading.short or time.monotonic() >= self._next_report:
            self._next_report = 0 if reading.short else time.monotonic() + _HEARTBEAT_SECONDS
            self._router.send(SCHEDULER_PE, MemoryObserved(self._bind.host.name, reading))

    def _on_cut_off(self, scheduler_host: str) -> None:
        """If charmrun can still be reached it ends the job. If not, this host frees its GPUs."""
        host = self._bind.host
        say(f"{scheduler_host} cannot be reached from {host.name}. Ending the run.")
        for pe in (*host.worker_pes, host.agent_pe):
            self._router.send(pe, Quit())
