"""Decides what becomes of a task that a job's time limit has cut off."""

from dataclasses import dataclass
from math import inf

from ...base.model.attempts import Cause, Failure
from ...base.text import format_duration
from ..messages import DirectoryRead, ReadDirectory
from ..policy import giving_up
from ..policy.losses import LostAttempt
from ..state.scheduler_state import SchedulerState
from .record import FRESH_PART, AllocationRecord

MOST_WASTED_JOBS = 2


@dataclass
class _CutOff:
    lost: LostAttempt
    wasted_jobs: int = 0
    """The number of whole jobs that the task has had since it was last seen to save."""
    digest: str = ""


class TimeLimits:
    def __init__(self) -> None:
        self._unanswered = 0
        self._cut_off: dict[tuple[int, int], _CutOff] = {}

    @property
    def is_reading(self) -> bool:
        """True if the driver has yet to tell what a task has saved."""
        return self._unanswered > 0

    def on_cut_off(self, allocation: AllocationRecord, lost: LostAttempt) -> None:
        """Have the task wait for a fresh job, unless its directory shows that it has saved."""
        state, job, task = allocation.state, lost.job, lost.task
        seconds = lost.time - lost.began
        had_whole_job = seconds >= (1 - FRESH_PART) * (lost.time - allocation.started)
        is_like_the_others = seconds <= 2 * (job.pace.mean_seconds or 0)
        if task.has_ended or (is_like_the_others and not had_whole_job):
            return
        record = self._cut_off.setdefault((job.id, task.index), _CutOff(lost))
        record.lost = lost
        record.wasted_jobs += had_whole_job
        _ask_for_time(state, lost, until=inf)
        self._unanswered += 1
        state.step.out.for_storage.append(ReadDirectory(job.id, task.index, task.payload))

    def on_directory_read(self, state: SchedulerState, event: DirectoryRead) -> None:
        self._unanswered -= 1
        record = self._cut_off.get((event.job, event.task))
        if record is None or record.lost.task.has_ended:
            return
        job, task, _, place, began, time = record.lost
        if event.digest != record.digest:
            record.digest, record.wasted_jobs = event.digest, 0
            _ask_for_time(state, record.lost, until=0)
        elif record.wasted_jobs >= MOST_WASTED_JOBS:
            checkpoint = "" if job.spec.checkpoint else "give the call checkpoint= and "
            why = (
                f"it has outlasted {MOST_WASTED_JOBS} whole SLURM jobs, the last after "
                f"{format_duration(time - began)}, and saved nothing. Ask for a longer --time, "
                f"or {checkpoint}have the task save its progress in context().directory"
            )
            giving_up.evict_task(state, job, task)
            giving_up.fail_task(state, job, task, Failure(Cause.TIMEOUT, why, place=place))

    def forget_ended(self) -> None:
        records = self._cut_off.items()
        self._cut_off = {key: each for key, each in records if not each.lost.task.has_ended}


def _ask_for_time(state: SchedulerState, lost: LostAttempt, until: float) -> None:
    demand = lost.task.demand
    hints = demand.hints._replace(until=until)
    state.jobs.set_demand(lost.job, lost.task, demand._replace(hints=hints))
