"""Keeps tasks from taking the blame for the end of their SLURM job.

When SLURM ends a job, its processes die in any order, and the cause is known last. So tasks restart
at once, but a loss counts only when the job has failed, or has proved to go on.
"""

from ...base.model.slurm_jobs import SlurmEnd
from ..messages import PesGone, ResultsLost
from ..policy import losses
from ..state.health import HostHealth
from ..state.runner_records import LostAttempt
from ..state.scheduler_state import SchedulerState
from . import time_limits
from .record import AllocationRecord

_PROOF_SECONDS = 10
"""A job that still answers so long after a loss is not being ended."""


def on_pes_gone(allocation: AllocationRecord, host: HostHealth, event: PesGone) -> None:
    allocation.last_loss = allocation.state.now
    allocation.lost_pes.append((host, event))
    event = event._replace(reason=f"its worker on {host.name} has gone")
    _note(allocation, losses.remove_pes(allocation.state, host, event, "interrupted"))


def on_results_lost(state: SchedulerState, event: ResultsLost) -> None:
    if job := state.jobs.get(event.job):
        keeper = job.delivering[event.indices[0]].keeper
        assert isinstance(keeper, AllocationRecord)
        keeper.last_loss = state.now
        _note(keeper, losses.restart_undelivered(state, job, event))
        settle_if_known(keeper)


def on_end(allocation: AllocationRecord, message: str, time: float) -> int:
    """Restart what a job was still running, and return how many tasks its end interrupted."""
    for host in allocation.hosts:
        event = PesGone(host.workers, message.rstrip("."), time=time)
        _note(allocation, losses.remove_pes(allocation.state, host, event, "interrupted"))
    tasks = {lost.task for lost in allocation.lost_attempts if not lost.task.has_ended}
    settle_if_known(allocation)
    return len(tasks)


def settle_if_known(allocation: AllocationRecord) -> None:
    """Count a job's losses once it is clear that neither SLURM nor the pool has ended it."""
    state, how = allocation.state, allocation.how
    if not how and (state.now - allocation.last_loss < _PROOF_SECONDS or allocation.is_in_doubt):
        return
    is_real = how in (None, SlurmEnd.FAILED)
    for host, event in allocation.lost_pes if is_real else ():
        message = losses.describe_loss(host.bound, event)
        state.health.record_loss(host, event.pes, message)
        state.step.say(f"{message}.")
    for lost in allocation.lost_attempts:
        if lost.time >= allocation.ends_at:
            continue  # It was known at once to be cut off.
        if is_real:
            losses.count_loss(state, lost)
        elif how is SlurmEnd.TIME_LIMIT:
            time_limits.on_cut_off(allocation, lost)
    allocation.lost_pes, allocation.lost_attempts = [], []


def _note(allocation: AllocationRecord, attempts: list[LostAttempt]) -> None:
    allocation.lost_attempts += attempts
    for lost in attempts:
        if lost.time >= allocation.ends_at:
            time_limits.on_cut_off(allocation, lost)  # Before it starts in another old job.
