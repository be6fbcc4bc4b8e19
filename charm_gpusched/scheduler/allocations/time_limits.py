"""Decides what becomes of a task that a job's time limit has cut off."""

from math import inf

from ...base.model.attempts import Cause, Failure
from ...base.text import format_duration
from ..messages import DirectoryRead, ReadDirectory
from ..policy import giving_up
from ..state.health import FRESH_PART
from ..state.runner_records import LostAttempt
from ..state.scheduler_state import SchedulerState
from .record import AllocationRecord

MOST_WASTED_JOBS = 2


def on_cut_off(allocation: AllocationRecord, lost: LostAttempt) -> None:
    """Have the task wait for a fresh job, unless its directory shows that it has saved."""
    state, job, task = allocation.state, lost.job, lost.task
    seconds = lost.time - lost.began
    had_whole_job = seconds >= (1 - FRESH_PART) * (lost.time - allocation.started)
    is_like_the_others = seconds <= 2 * (job.pace.mean_seconds or 0)
    if task.has_ended or (is_like_the_others and not had_whole_job):
        return
    task.wasted_jobs += had_whole_job
    _ask_for_time(state, lost, until=inf)
    state.directories_being_read[job.id, task.index] = lost
    state.step.out.for_storage.append(ReadDirectory(job.id, task.index, task.payload))


def on_directory_read(state: SchedulerState, event: DirectoryRead) -> None:
    lost = state.directories_being_read.pop((event.job, event.task), None)
    if lost is None or lost.task.has_ended:
        return
    job, task, _, place, began, time = lost
    if event.digest != task.digest:
        task.digest, task.wasted_jobs = event.digest, 0
        _ask_for_time(state, lost, until=0)
    elif task.wasted_jobs >= MOST_WASTED_JOBS:
        checkpoint = "" if job.spec.checkpoint else "give the call checkpoint= and "
        why = (
            f"it has outlasted {MOST_WASTED_JOBS} whole SLURM jobs, the last after "
            f"{format_duration(time - began)}, and saved nothing. Ask for a longer --time, "
            f"or {checkpoint}have the task save its progress in context().directory"
        )
        giving_up.evict_task(state, job, task)
        giving_up.fail_task(state, job, task, Failure(Cause.TIMEOUT, why, place=place))


def _ask_for_time(state: SchedulerState, lost: LostAttempt, until: float) -> None:
    demand = lost.task.demand
    hints = demand.hints._replace(until=until)
    state.jobs.set_demand(lost.job, lost.task, demand._replace(hints=hints))
