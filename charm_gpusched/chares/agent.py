"""A host's reserved PE: reports the host's memory, which is also its heartbeat."""

import os
import time
from dataclasses import replace

from ..core.messages import MemoryObserved
from ..hardware import limits, usage
from .liveness import Liveness
from .messages import Bind, Heartbeat, Quit
from .node import SCHEDULER_PE, Node, say

_READING_SECONDS = 0.1
_HEARTBEAT_SECONDS = 0.5


class Agent:
    def __init__(self, node: Node, bind: Bind) -> None:
        self._node = node
        self._bind = bind
        self._cgroups = limits.Cgroups()
        self._next_report = 0.0
        node.loop.every(_READING_SECONDS, self._observe_memory)
        if node.pe != SCHEDULER_PE:
            ((scheduler_host, endpoint),) = bind.peers.items()
            vigil = Liveness(scheduler_host, endpoint, bind.settings.host_timeout)
            node.on({Heartbeat: lambda _: vigil.heard()})
            node.loop.every(_HEARTBEAT_SECONDS, lambda: self._watch_scheduler(vigil))

    def _observe_memory(self) -> None:
        readings = self._cgroups.memory()
        reading = min(readings, key=lambda r: (not r.critical, not r.short, r.available))
        if reading.short:
            workers = self._bind.pids - {os.getpid()}
            reading = replace(reading, largest_runner=usage.largest_child(workers))
        if reading.short or time.monotonic() >= self._next_report:
            self._next_report = 0 if reading.short else time.monotonic() + _HEARTBEAT_SECONDS
            self._node.send(SCHEDULER_PE, MemoryObserved(self._bind.host.name, reading))

    def _watch_scheduler(self, vigil: Liveness) -> None:
        if vigil.is_lost(must_answer=False):
            # If charmrun can still be reached it ends the job. If not, this host frees its GPUs.
            say(f"{vigil.host} cannot be reached from {self._bind.host.name}. Ending the run.")
            for pe in (*self._bind.host.worker_pes, self._node.pe):
                self._node.send(pe, Quit())
            self._node.flush()
