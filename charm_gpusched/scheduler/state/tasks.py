"""Tasks, the queues in which they wait, and the job that they belong to. `Jobs` changes them."""

from __future__ import annotations

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..messages import JobSpec, Label
from ..resources import Request
from .ledger import NO_HINTS, RetryHints
from .pace import Pace
from .setups import SetupRecord
from .states import TaskState

MAX_CROSS_CHECKS = 16
"""A job stops feeding a GPU when this many tasks that failed there wait to be tried elsewhere."""


class Demand(NamedTuple):
    request: Request
    hints: RetryHints = NO_HINTS


@dataclass(slots=True)
class Latest:
    """What an attempt has reported: its last step, and the last value of each metric."""

    attempt: int
    step: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Task:
    index: int
    payload: object = field(repr=False)
    size: int
    demand: Demand
    label: Label
    state: TaskState = TaskState.QUEUED
    attempt: int = 0
    failed_on: tuple[tuple[str, ...], ...] = ()
    """The devices of each failure that cost a retry."""
    suspect_gpu: str | None = None
    """The GPU on which it raised, if it now runs elsewhere to show whose fault that was."""
    losses: int = 0
    """How many lost workers it has been on."""
    latest: Latest | None = None

    @property
    def has_ended(self) -> bool:
        return self.state is not TaskState.ASSIGNED and self.state is not TaskState.QUEUED


@dataclass(eq=False, slots=True)
class TaskQueue:
    """The tasks of one job that have the same demand. A runner serves one queue at a time."""

    job: Job = field(repr=False)
    demand: Demand
    opened: float
    unserved_since: float
    tasks: OrderedDict[int, Task] = field(default_factory=OrderedDict, repr=False)
    """By index, in input order. Any of them can be taken out at once, for cancelling."""
    runners: int = 0

    @property
    def first_index(self) -> int:
        return next(iter(self.tasks))

    @property
    def startable(self) -> int:
        """How many of its tasks may start, at most."""
        if self.job.starts_below is None or not self.tasks:
            return len(self.tasks)
        return max(0, min(len(self.tasks), self.job.starts_below - self.first_index))


@dataclass(eq=False, slots=True)
class Job:
    id: int
    spec: JobSpec
    opened: float
    closed: bool = False
    """Whether all its tasks have been submitted."""
    tasks: dict[int, Task] = field(default_factory=dict)
    """Those that have not ended."""
    delivering: dict[int, Task] = field(default_factory=dict)
    """Those that count as done, but run again if their results do not reach the caller."""
    queues: dict[Demand, TaskQueue] = field(default_factory=dict)
    """Those with tasks or runners."""
    waiting: dict[Demand, TaskQueue] = field(default_factory=dict)
    """Those with tasks."""
    overflow: OrderedDict[int, Task] = field(default_factory=OrderedDict)
    """Queued tasks for which there is no queue yet, as too many are waiting."""
    active: int = 0
    """Tasks that run at once: runners at work for it, a group counting as one."""
    task_seconds: float | None = None
    pace: Pace = field(default_factory=Pace)
    read_ahead: int = 0
    """What its caller was last told."""
    starts_below: int | None = None
    """While its caller has no room for more results: the index from which tasks wait."""
    setups: SetupRecord = field(default_factory=SetupRecord)
    submitted: int = 0
    done: int = 0
    restored: int = 0
    failed: int = 0
    cancelled: int = 0
    early_failures: int = 0
    cross_checks: Counter[str] = field(default_factory=Counter)
    """For each GPU, how many tasks that raised there are being tried on another."""
    said: set[str] = field(default_factory=set)
    """The topics of the notices that were printed about it."""

    @property
    def is_below_ncores(self) -> bool:
        return self.spec.ncores is None or self.active < self.spec.ncores

    @property
    def wants_runners(self) -> bool:
        if self.starts_below is not None and not any(q.startable for q in self.waiting.values()):
            return False
        return bool(self.waiting) and self.is_below_ncores

    @property
    def left(self) -> int:
        """Tasks that have not ended, with those that its caller has yet to submit."""
        return max(self.spec.total or 0, self.submitted) - self.done - self.failed - self.cancelled

    @property
    def tasks_run(self) -> int:
        """Those that have ended by running."""
        return self.done + self.failed - self.restored

    @property
    def avoided_gpus(self) -> frozenset[str]:
        return frozenset(gpu for gpu, n in self.cross_checks.items() if n >= MAX_CROSS_CHECKS)

    def waiting_in_order(self) -> list[TaskQueue]:
        return sorted(self.waiting.values(), key=lambda queue: queue.first_index)
