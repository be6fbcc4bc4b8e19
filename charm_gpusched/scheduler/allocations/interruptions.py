"""Keeps tasks from taking the blame for the end of their SLURM job.

When SLURM ends a job, its processes die in any order, and the cause is known last. So tasks restart
at once, but a loss counts only when the job has failed, or has proved to go on.
"""

from collections import defaultdict
from functools import partial

from ...base.model.cluster import Host
from ...base.model.slurm_jobs import SlurmEnd
from .. import messages as m
from ..policy import losses, outcomes
from ..policy.losses import LostAttempt
from ..state.scheduler_state import SchedulerState
from ..state.tasks import Task
from .record import AllocationRecord
from .time_limits import TimeLimits

GRACE_SECONDS = 3
"""The time within which all processes of a job that SLURM ends are seen to have died."""
_PROOF_SECONDS = 10
"""A job that still answers so long after a loss has not been ended."""


class Interruptions:
    def __init__(self, state: SchedulerState) -> None:
        self.time_limits = TimeLimits()
        self.last_loss: dict[AllocationRecord, float] = {}
        """The allocations with losses that have not been counted, and when they had the latest."""
        self._state = state
        self._pes: defaultdict[AllocationRecord, list[tuple[Host, m.PesGone]]] = defaultdict(list)
        self._attempts: defaultdict[AllocationRecord, list[LostAttempt]] = defaultdict(list)
        self._interrupted: defaultdict[AllocationRecord, set[Task]] = defaultdict(set)
        self._crashes: dict[m.RunnerExited, float] = {}

    def on_crash(self, event: m.RunnerExited) -> None:
        """Hold a crash back for a moment: the runner may only be the first that SLURM kills."""
        self._crashes[event] = self._state.now + GRACE_SECONDS

    def on_pes_gone(self, allocation: AllocationRecord, host: Host, event: m.PesGone) -> None:
        self._pes[allocation].append((host, event))
        self.last_loss[allocation] = self._state.now
        self._remove(allocation, host, event._replace(reason=f"its worker on {host.name} has gone"))

    def on_results_lost(self, keeper: AllocationRecord, event: m.ResultsLost) -> None:
        if job := self._state.jobs.get(event.job):
            self.last_loss.setdefault(keeper, self._state.now)
            losses.restart_undelivered(self._state, job, event, partial(self._note, keeper))

    def on_end(self, allocation: AllocationRecord, message: str, time: float) -> int:
        """Restart what a job was still running, and return how many tasks its end interrupted."""
        self.last_loss[allocation] = self._state.now
        for host in allocation.hosts:
            pes = self._state.best_ledger.hosts[host.name].workers
            self._remove(allocation, host, m.PesGone(pes, message.rstrip("."), time=time))
        self.time_limits.forget_ended()
        return self._settle(allocation)

    def on_tick(self) -> None:
        state = self._state
        for event, due in list(self._crashes.items()):
            runner = state.runners.get(event.runner)
            is_due = state.now >= due or state.is_shut_down
            if not runner or (is_due and not state.health.hosts[runner.grant.host].is_silent):
                del self._crashes[event]
                if runner:
                    outcomes.on_exited(state, event)
        for allocation, time in list(self.last_loss.items()):
            if allocation.how or (state.now - time > _PROOF_SECONDS and not allocation.is_in_doubt):
                self._settle(allocation)

    def _remove(self, allocation: AllocationRecord, host: Host, event: m.PesGone) -> None:
        losses.remove_pes(self._state, host, event, "interrupted", partial(self._note, allocation))

    def _note(self, allocation: AllocationRecord, state: SchedulerState, lost: LostAttempt) -> None:
        if not lost.task.has_ended:
            self._interrupted[allocation].add(lost.task)
        if state.now >= allocation.ends_at:
            self.time_limits.on_cut_off(allocation, lost)  # Before it starts in another old job.
        else:
            self._attempts[allocation].append(lost)

    def _settle(self, allocation: AllocationRecord) -> int:
        """Count a job's losses, unless SLURM or the pool has ended it."""
        state, is_real = self._state, allocation.how in (None, SlurmEnd.FAILED)
        del self.last_loss[allocation]
        for host, event in self._pes.pop(allocation, ()):
            if is_real:
                message = losses.describe_loss(host, event)
                state.health.record_loss(host, event.pes, message)
                state.step.out.notices.append(f"{message}.")
        for lost in self._attempts.pop(allocation, ()):
            if is_real:
                losses.count_loss(state, lost)
            elif allocation.how is SlurmEnd.TIME_LIMIT:
                self.time_limits.on_cut_off(allocation, lost)
        return len(self._interrupted.pop(allocation, ()))
