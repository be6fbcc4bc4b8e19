"""Watches and ends the PEs of this host, and signals no process that it has not identified."""

import contextlib
import os
import signal
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import psutil

from ...base.processes import reaper
from .verdicts import FENCE_SECONDS

_DEAD = psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD
_STOPPED = psutil.STATUS_STOPPED


class ProcessId(NamedTuple):
    """Identifies a process to other processes of its host, even if its pid is used again."""

    pid: int
    started: float
    """Seconds from the host's boot to the process's start."""

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        booted = psutil.boot_time()  # Both times move when the host's clock is set.
        return cls(pid, round(psutil.Process(pid).create_time() - booted, 2))

    def find(self) -> psutil.Process | None:
        """Return the process, or None if it has gone or a container hides it."""
        with contextlib.suppress(psutil.Error):
            if self.of(self.pid) == self:
                return psutil.Process(self.pid)
        return None


class LocalPes:
    def __init__(self, ids: Mapping[int, ProcessId]) -> None:
        self._ids = ids
        self._processes = {pe: process_id.find() for pe, process_id in ids.items()}
        self._adopters = _ancestors()
        self._ending_since: dict[int, float] = {}
        self.ended: set[int] = set()
        """The PEs that will never run a task again, and whose runners have gone."""

    def dead(self) -> set[int]:
        return {pe for pe, each in self._processes.items() if _status(each) in _DEAD}

    def stopped(self) -> set[int]:
        return {pe for pe, each in self._processes.items() if _status(each) == _STOPPED}

    def end(self, pes: Iterable[int], number: int, now: float) -> None:
        """Signal these PEs and end their runners. Call this again until they are in `ended`."""
        own = self._processes.keys() & pes
        for pe in own:
            send_signal(self._processes[pe], number)
        if not (ending := own - self.ended):
            return
        halted = self.stopped() | self.dead()  # First: until then they may start more reapers.
        reapers = self._reapers_of([self._ids[pe].pid for pe in ending])
        for pe in ending:
            own_reapers = reapers[self._ids[pe].pid]
            for each in own_reapers:
                send_signal(each, reaper.KILL)
                send_signal(each, signal.SIGCONT)
            # What outlasts SIGKILL is stuck in a driver, and runs none of a task's code again.
            is_overdue = now - self._ending_since.setdefault(pe, now) > FENCE_SECONDS
            if is_overdue or (pe in halted and not own_reapers):
                self.ended.add(pe)

    def _reapers_of(self, workers: list[int]) -> dict[int, list[psutil.Process]]:
        """Find the processes that run our reaper for each of these workers, which may have died."""
        found: dict[int, list[psutil.Process]] = {worker: [] for worker in workers}
        names = {reaper.name_for(worker): worker for worker in workers}
        for pid in psutil.pids():
            # In this order, as reading the command of a process that is stuck in a driver hangs.
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if (
                    (parent := process.ppid()) in (*workers, *self._adopters)
                    and process.uids().real == os.getuid()
                    and (worker := names.get(process.name()))
                    and parent in (worker, *self._adopters)
                    and {reaper.__file__, str(worker)} <= set(process.cmdline())
                ):
                    found[worker].append(process)
        return found


def send_signal(process: psutil.Process | None, number: int) -> None:
    if process:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)  # It checks that the pid has not been used again.


def _status(process: psutil.Process | None) -> str:
    with contextlib.suppress(psutil.Error):
        if process and process.is_running():
            return process.status()
    return psutil.STATUS_DEAD


def _ancestors() -> list[int]:
    """Return the pids of init and of our ancestors, one of which adopts a dead PE's children."""
    pids = [os.getppid()]
    with contextlib.suppress(psutil.Error):  # With hidepid, other users' processes are hidden.
        while pids[-1] > 1:
            pids.append(psutil.Process(pids[-1]).ppid())
    return [1, *pids]
