"""Keeps tasks from taking the blame for the end of their SLURM job.

When SLURM ends a job, its processes die in any order, and the cause is known last. So tasks restart
at once, but a loss counts only when the job has failed, or has proved to go on.
"""

from functools import partial

from ...base.model.cluster import Host
from ...base.model.slurm_jobs import SlurmEnd
from ..messages import PesGone, ResultsLost
from ..policy import losses
from ..policy.losses import LostAttempt
from ..state.scheduler_state import SchedulerState
from .record import AllocationRecord
from .time_limits import TimeLimits

_PROOF_SECONDS = 10
"""A job that still answers so long after a loss is not being ended."""


class Interruptions:
    def __init__(self, state: SchedulerState) -> None:
        self.time_limits = TimeLimits()
        self._state = state

    def on_pes_gone(self, allocation: AllocationRecord, host: Host, event: PesGone) -> None:
        allocation.last_loss = self._state.now
        allocation.lost_pes.append((host, event))
        self._remove(allocation, host, event._replace(reason=f"its worker on {host.name} has gone"))

    def on_results_lost(self, keeper: AllocationRecord, event: ResultsLost) -> None:
        if job := self._state.jobs.get(event.job):
            keeper.last_loss = self._state.now
            losses.restart_undelivered(self._state, job, event, partial(self._note, keeper))
            self.settle_if_known(keeper)

    def on_end(self, allocation: AllocationRecord, message: str, time: float) -> int:
        """Restart what a job was still running, and return how many tasks its end interrupted."""
        for host in allocation.hosts:
            pes = self._state.best_ledger.hosts[host.name].workers
            self._remove(allocation, host, PesGone(pes, message.rstrip("."), time=time))
        tasks = {lost.task for lost in allocation.lost_attempts if not lost.task.has_ended}
        self.settle_if_known(allocation)
        self.time_limits.forget_ended()
        return len(tasks)

    def settle_if_known(self, allocation: AllocationRecord) -> None:
        """Count a job's losses once it is clear that neither SLURM nor the pool has ended it."""
        state, how = self._state, allocation.how
        if not how and (
            state.now - allocation.last_loss < _PROOF_SECONDS or allocation.is_in_doubt
        ):
            return
        is_real = how in (None, SlurmEnd.FAILED)
        for host, event in allocation.lost_pes if is_real else ():
            message = losses.describe_loss(host, event)
            state.health.record_loss(host, event.pes, message)
            state.step.out.notices.append(f"{message}.")
        for lost in allocation.lost_attempts:
            if lost.time >= allocation.ends_at:
                continue  # It was known at once to be cut off.
            if is_real:
                losses.count_loss(state, lost)
            elif how is SlurmEnd.TIME_LIMIT:
                self.time_limits.on_cut_off(allocation, lost)
        allocation.lost_pes, allocation.lost_attempts = [], []

    def _remove(self, allocation: AllocationRecord, host: Host, event: PesGone) -> None:
        losses.remove_pes(self._state, host, event, "interrupted", partial(self._note, allocation))

    def _note(self, allocation: AllocationRecord, _: SchedulerState, lost: LostAttempt) -> None:
        allocation.lost_attempts.append(lost)
        if lost.time >= allocation.ends_at:
            self.time_limits.on_cut_off(allocation, lost)  # Before it starts in another old job.
