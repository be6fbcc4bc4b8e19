"""Whether a failed attempt is tried again, and what should be different then."""

from collections.abc import Mapping
from typing import NamedTuple

from ...base.model.attempts import Cause, Failure
from ..messages import JobSpec
from ..placement.fitting import place
from ..resources import WHOLE
from ..state.health import FAULTS_TO_ACT_ON, GpuHealth
from ..state.ledger import Ledger, RetryHints
from ..state.runner_records import Runner
from ..state.tasks import Job, Task

_RETRIED = (Cause.CRASH, Cause.OUT_OF_MEMORY, Cause.BROKEN_CONTEXT, Cause.RETRY_ON)
_NOTICEABLE = 0.05
"""The part of a card that others must hold to be blamed for a lack of memory."""
_AT_ONCE_SECONDS = 10


class Retry(NamedTuple):
    hints: RetryHints
    costs: bool
    """Whether it counts against `retries`."""
    suspect_gpu: str | None = None
    """Set if the attempt is to show whether this GPU or the item is at fault."""


def plan_retry(
    spec: JobSpec, task: Task, failure: Failure, runner: Runner, gpus: Mapping[str, GpuHealth]
) -> Retry | None:
    """How to go on after this failure, or None if it is the task's last."""
    hints = task.demand.hints
    cards = [gpus[device.id] for device in runner.grant.devices if device.gpu]
    if any(card.is_quarantined for card in cards):
        return Retry(hints, costs=False)
    if failure.cause not in _RETRIED and not (
        failure.cause is Cause.TIMEOUT and spec.retry_timeouts
    ):
        return None
    spent = sum(not any(gpus[name].is_quarantined for name in names) for names in task.failed_on)
    left = spec.retries - spent
    if left <= 0:
        return None
    if failure.cause is not Cause.OUT_OF_MEMORY or not cards:
        avoid = hints.avoid | {card.device.id for card in cards}
        return Retry(hints._replace(avoid=avoid, free_bytes=0), costs=True)

    card = min(cards, key=lambda card: card.room)
    roomier = hints._replace(fresh_runner=True, whole_card=True)
    if card.room < card.size * (1 - _NOTICEABLE):
        # Free of charge as long as each wait gained something, which can happen only so often.
        more = min(card.room + card.size * _NOTICEABLE, card.size * (1 - _NOTICEABLE))
        waiting = roomier._replace(free_bytes=max(int(more), hints.free_bytes))
        return Retry(waiting, costs=int(more) <= hints.free_bytes)
    had_all_of_it = runner.grant.share == WHOLE and runner.tasks_run <= 1
    larger = [other.size for other in gpus.values() if other.size > card.size * (1 + _NOTICEABLE)]
    if larger and (had_all_of_it or left == 1):
        roomier = roomier._replace(card_size=max(larger) if left == 1 else min(larger))
    return Retry(roomier, costs=True)


def failed_at_once(job: Job, seconds: float) -> bool:
    return seconds < max(_AT_ONCE_SECONDS, (job.task_seconds or 0) / 10)


def plan_cross_check(job: Job, task: Task, gpu: GpuHealth, when_idle: Ledger) -> Retry | None:
    """One more attempt, on another GPU, for a task that raised where several in a row have.

    A broken GPU and a stretch of bad items look alike: whichever GPU is free fails one task after
    another while the rest work. Only the same item on another GPU tells them apart.
    """
    if task.suspect_gpu or gpu.errors_in_a_row < FAULTS_TO_ACT_ON or job.active < 2:
        return None
    request, hints = task.demand
    elsewhere = hints._replace(avoid=hints.avoid | {gpu.device.id})
    return Retry(elsewhere, False, gpu.device.id) if place(when_idle, request, elsewhere) else None
