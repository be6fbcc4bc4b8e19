"""Whether a failed attempt is tried again, and what should be different then."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from .health import GpuHealth
from .jobs import Task
from .ledger import Wishes
from .messages import Cause, Failure, JobSpec
from .resources import WHOLE
from .runners import Runner

_RETRIED = (Cause.CRASH, Cause.OUT_OF_MEMORY, Cause.BROKEN_CONTEXT, Cause.RETRY_ON)
_NOTICEABLE = 0.05
"""The part of a card that others must hold to be blamed for a lack of memory."""


class Retry(NamedTuple):
    wishes: Wishes
    costs: bool
    """Whether it counts against `retries`."""


def plan_retry(
    spec: JobSpec, task: Task, failure: Failure, runner: Runner, gpus: Mapping[str, GpuHealth]
) -> Retry | None:
    """How to go on after this failure, or None if it is the task's last."""
    wishes = task.demand.wishes
    cards = [gpus[device.id] for device in runner.grant.devices if device.gpu]
    if any(card.quarantined for card in cards):
        return Retry(wishes, costs=False)
    if failure.cause not in _RETRIED and not (
        failure.cause is Cause.TIMEOUT and spec.retry_timeouts
    ):
        return None
    spent = sum(not any(gpus[name].quarantined for name in names) for names in task.failed_on)
    left = spec.retries - spent
    if failure.cause is not Cause.OUT_OF_MEMORY or not cards:
        avoid = wishes.avoid | {card.device.id for card in cards}
        return Retry(replace(wishes, avoid=avoid, free_bytes=0), costs=True) if left > 0 else None
    if left <= 0:
        return None

    card = min(cards, key=lambda card: card.room)
    roomier = replace(wishes, fresh_runner=True, whole_card=True)
    if card.room < card.size * (1 - _NOTICEABLE):
        # Free of charge as long as each wait gained something, which can happen only so often.
        more = min(card.room + card.size * _NOTICEABLE, card.size * (1 - _NOTICEABLE))
        waiting = replace(roomier, free_bytes=max(int(more), wishes.free_bytes))
        return Retry(waiting, costs=int(more) <= wishes.free_bytes)
    had_all_of_it = runner.grant.share == WHOLE and runner.tasks_run <= 1
    larger = [other.size for other in gpus.values() if other.size > card.size * (1 + _NOTICEABLE)]
    if larger and (had_all_of_it or left == 1):
        roomier = replace(roomier, card_size=max(larger) if left == 1 else min(larger))
    return Retry(roomier, costs=True)
