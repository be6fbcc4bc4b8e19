"""Decides whether a failed attempt is tried again, and what is different the next time.

To add a retry rule:

1. For a new kind of failure, add a `Cause`, and recognise it in `worker/failures.py`.
2. List the cause in `_RETRIED`, and choose the retry's `RetryHints` in `plan`.
3. For a new kind of place, add a field to `RetryHints` and check it in `Ledger.fit`. Relax it in
   `dispatch.attainable_hints`, or a task waits for ever where no such place exists.
4. If the GPU is not to blame, keep the cause from `bad_gpus.suspect` in `retry_or_fail`.
"""

from dataclasses import replace
from typing import NamedTuple

from ...base.model.attempts import Cause, Failure
from ...base.text import counted, printable
from ..placement.fitting import place
from ..resources import WHOLE
from ..state.health import NOTICEABLE, GpuHealth
from ..state.ledger import RetryHints
from ..state.runner_records import Runner
from ..state.scheduler_state import SchedulerState
from ..state.tasks import Task
from . import bad_gpus, callers_gpus, giving_up, setups

_RETRIED = (Cause.CRASH, Cause.OUT_OF_MEMORY, Cause.BROKEN_CONTEXT, Cause.RETRY_ON)


class Retry(NamedTuple):
    hints: RetryHints
    costs: bool
    """True if it counts against the option `retries`."""
    suspect_gpu: GpuHealth | None = None
    """The GPU that the attempt is to clear or convict, if it is a cross-check."""


def plan(state: SchedulerState, task: Task, runner: Runner, failure: Failure) -> Retry | None:
    """Return how to try the task again, or None if this failure is its last."""
    spec, hints, cause = runner.job.spec, task.demand.hints, failure.cause
    cards = _cards_of(runner)
    if cause is Cause.STALE or any(card.is_quarantined for card in cards):
        return Retry(hints, costs=False)
    if cause is Cause.OUT_OF_MEMORY and (crowded := callers_gpus.crowded(cards)):
        # A move away from the caller is free. Each gains memory, so there are only so many.
        more = int(min(card.room + card.size * NOTICEABLE for card in crowded))
        away = hints._replace(free_bytes=more)
        if more > hints.free_bytes and place(state.idle_ledger, task.demand.request, away):
            return Retry(away, costs=False)
    spent = sum(not any(gpu.is_quarantined for gpu in gpus) for gpus in task.failed_on)
    left = spec.retries - spent
    if left <= 0 or not (cause in _RETRIED or (cause is Cause.TIMEOUT and spec.retry_timeouts)):
        return None
    if cause is Cause.OUT_OF_MEMORY and cards:
        return _plan_more_memory(state, runner, min(cards, key=lambda c: c.room), hints, left)
    return Retry(hints._replace(avoid_gpus=hints.avoid_gpus.union(cards), free_bytes=0), costs=True)


def _cards_of(runner: Runner) -> list[GpuHealth]:
    return [gpu for gpu in runner.grant.gpus if gpu.device.gpu]


def _plan_more_memory(
    state: SchedulerState, runner: Runner, card: GpuHealth, hints: RetryHints, retries_left: int
) -> Retry:
    """Give the task a fresh runner and a whole card, and then an emptier or a larger one."""
    roomier = hints._replace(fresh_runner=True, whole_card=True)
    margin = card.size * NOTICEABLE
    if card.room < card.attainable - margin:
        # The retry is free as long as each wait gains memory, which can happen only so often.
        more = int(min(card.room + margin, card.attainable - margin))
        waiting = roomier._replace(free_bytes=max(more, hints.free_bytes))
        return Retry(waiting, costs=more <= hints.free_bytes)
    had_all_of_it = runner.grant.share == WHOLE and runner.tasks_run <= 1
    sizes = [gpu.size for gpu in state.health.gpus.values()]
    larger = [size for size in sizes if size > card.size + margin]
    if larger and (had_all_of_it or retries_left == 1):
        roomier = roomier._replace(card_size=max(larger) if retries_left == 1 else min(larger))
    return Retry(roomier, costs=True)


def plan_cross_check(
    state: SchedulerState, task: Task, runner: Runner, failure: Failure
) -> Retry | None:
    """Give one free attempt on another GPU to a task that raised where several in a row have.

    A broken GPU and a stretch of bad items look alike: whichever GPU is free fails one task after
    another while the rest work. Only the same item on another GPU tells them apart.
    """
    may_be_the_gpu = failure.cause in bad_gpus.MAY_BE_THE_GPUS_FAULT
    if task.suspect_gpu or runner.job.active < 2 or not may_be_the_gpu:
        return None
    (gpu,), (request, hints, _) = runner.grant.gpus, task.demand
    elsewhere = hints._replace(avoid_gpus=hints.avoid_gpus | {gpu})
    return Retry(elsewhere, False, gpu) if place(state.idle_ledger, request, elsewhere) else None


def retry_or_fail(
    state: SchedulerState, task: Task, runner: Runner, failure: Failure, retry: Retry | None
) -> None:
    """Carry out a plan: queue the task again, or end it with its failure."""
    job = runner.job
    if task.has_ended:
        return
    if retry is None and failure.cause is Cause.SETUP:
        setups.on_failure(state, task, runner, failure)
        return
    if retry is None:
        tries = f" ({counted(task.attempt + 1, 'attempt')})" if task.attempt else ""
        message, crowded = failure.message + tries, callers_gpus.crowded(_cards_of(runner))
        if crowded and failure.cause is Cause.OUT_OF_MEMORY:
            message += f". {callers_gpus.describe(crowded)}"
        giving_up.fail_task(state, job, task, replace(failure, message=message))
        return
    if retry.suspect_gpu or (retry.costs and failure.cause is not Cause.OUT_OF_MEMORY):
        bad_gpus.suspect(task, runner, failure)
    if retry.costs:
        task.failed_on += (runner.grant.gpus,)
    if retry.suspect_gpu:
        task.suspect_gpu = retry.suspect_gpu
        job.cross_checks[retry.suspect_gpu] += 1
    task.demand = task.demand._replace(hints=retry.hints)
    state.jobs.count(job, "retries", 1)
    state.jobs.restart(job, task)
    if retry.suspect_gpu and retry.suspect_gpu in job.avoided_gpus:
        notice = (
            f"task after task fails at once on GPU {retry.suspect_gpu.id}, which gets no more "
            f"until another GPU has tried them: {printable(failure.message)}"
        )
        state.jobs.say_once(job, "suspect", notice)
