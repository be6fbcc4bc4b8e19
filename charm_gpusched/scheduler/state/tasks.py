"""The records of tasks, of the queues in which they wait, and of the jobs they belong to."""

from __future__ import annotations

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import Any, NamedTuple

from ...base.model.attempts import Failure
from ..messages import JobSpec
from ..resources import Request
from .health import GpuHealth, Term
from .ledger import NO_HINTS, RetryHints
from .pace import Pace
from .states import TaskState

MAX_WAITING_QUEUES = 32
"""How far the scheduler looks past a job's first waiting task, for one with other needs."""
MAX_CROSS_CHECKS = 16
"""A job stops feeding a GPU when this many tasks that failed there wait to be tried elsewhere."""
SETUP_DELAYS = (0, 1, 3, 9)
"""Seconds before each try at a job's setup on a host, to outlast a short outage of storage."""


class Demand(NamedTuple):
    """What decides when a task starts: its request, what a retry adds, and its priority."""

    request: Request
    hints: RetryHints = NO_HINTS
    priority: int = 0


@dataclass(eq=False, slots=True)
class Task:
    index: int
    payload: object = field(repr=False)
    size: int
    demand: Demand
    label: str
    state: TaskState = TaskState.QUEUED
    attempt: int = 0
    failed_on: tuple[tuple[GpuHealth, ...], ...] = ()
    """The GPUs of each failure that cost a retry."""
    suspect_gpu: GpuHealth | None = None
    """The GPU on which it raised, if it now runs elsewhere to show whose fault that was."""
    losses: int = 0
    """The number of lost workers that it has been on."""
    wasted_jobs: int = 0
    """The number of whole SLURM jobs that it has had since the `digest` of its saves changed."""
    digest: str = ""
    keeper: Term | None = None
    """The hosts that keep its result while it is delivering."""
    step: float | None = None
    metrics: dict[str, Any] | None = None
    """The last value of each metric in this attempt, or None if the attempt has not reported."""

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
    """The waiting tasks by index, in input order."""
    runners: int = 0
    position: tuple[int, int] | None = None
    """The key by which it stands in `Job.waiting`, or None if it has no tasks."""

    @property
    def precedence(self) -> tuple[int, int]:
        """The lowest goes first. Nested calls lead, so that recursion stays depth first."""
        return -self.job.spec.nesting, -self.demand.priority

    @property
    def level(self) -> tuple[int, ...]:
        """Its precedence, and among equals the job with the fewest runners goes first."""
        return *self.precedence, self.job.active

    @property
    def first_index(self) -> int:
        return next(iter(self.tasks))

    @property
    def startable(self) -> int:
        """The number of its tasks that the caller's throttle lets start."""
        if self.job.starts_below is None or not self.tasks:
            return len(self.tasks)
        return max(0, min(len(self.tasks), self.job.starts_below - self.first_index))


class TaskCounts(dict[str, int]):
    """The counts of a job or of the whole run. "done" leaves out the "restored" tasks."""

    def __init__(self) -> None:
        super().__init__(expected=0, done=0, restored=0, failed=0, cancelled=0, retries=0)

    @property
    def succeeded(self) -> int:
        return self["done"] + self["restored"]

    @property
    def run(self) -> int:
        return self["done"] + self["failed"]

    @property
    def left(self) -> int:
        return self["expected"] - self.succeeded - self["failed"] - self["cancelled"]


@dataclass(eq=False, slots=True)
class SetupRecord:
    """How a job's setup has fared: loading the script, the function and the initializer."""

    has_worked: bool = False
    failed_tries: dict[str, int] = field(default_factory=dict)
    """Tries by host, since it last worked there. Runners that start side by side are one try."""
    last_failure: Failure | None = None
    has_failed_in_spare: bool = False

    @property
    def left_out(self) -> frozenset[str]:
        """The hosts on which the job starts no more runners."""
        return frozenset(host for host, n in self.failed_tries.items() if n >= len(SETUP_DELAYS))

    def delay_on(self, host: str) -> float:
        return SETUP_DELAYS[min(self.failed_tries.get(host, 0), len(SETUP_DELAYS) - 1)]


@dataclass(eq=False, slots=True)
class Model:
    """What one initializer loads. Jobs with the same `JobSpec.setup_key` share it, and runners."""

    jobs: OrderedDict[Job, None] = field(default_factory=OrderedDict, repr=False)
    load_seconds: float | None = None
    """What the imports and the initializer took in its latest runner."""
    task_seconds: float | None = None
    """The mean duration of a task, in the job that had the latest success."""
    has_worked: bool = False
    """True once an initializer has worked, in any job."""
    displaced_at: float = -inf
    """The time at which another model last replaced its only runner."""


@dataclass(eq=False, slots=True)
class Job:
    """One call to the pool."""

    id: int
    spec: JobSpec
    model: Model
    opened: float
    unsubmitted: int
    """The number of tasks that `spec.total` has announced and the caller has yet to submit."""
    closed: bool = False
    guessed_total: int = 0
    """The latest `TasksExpected.tasks`."""
    tasks: dict[int, Task] = field(default_factory=dict)
    """The tasks that have not ended, by index."""
    delivering: dict[int, Task] = field(default_factory=dict)
    """The tasks that count as done, but run again if their results do not reach the caller."""
    queues: dict[Demand, TaskQueue] = field(default_factory=dict)
    """The queues that have tasks or runners."""
    waiting: list[TaskQueue] = field(default_factory=list)
    """The queues that have tasks, by priority and then by their first task's index."""
    active: int = 0
    """The number of runners at work for the job. A group counts as one."""
    pace: Pace = field(default_factory=Pace)
    read_ahead: int = 0
    """The `DeliverResults.read_ahead` that the caller was last sent."""
    starts_below: int | None = None
    """The index from which tasks wait, while the caller has no room for more results."""
    setups: SetupRecord = field(default_factory=SetupRecord)
    counts: TaskCounts = field(default_factory=TaskCounts)
    early_failures: int = 0
    cross_checks: Counter[GpuHealth] = field(default_factory=Counter)
    """For each GPU, the number of tasks that raised there and are being tried on another."""
    said: set[str] = field(default_factory=set)
    """The topics of the notices that were printed about the job."""

    @property
    def is_below_ncores(self) -> bool:
        return self.spec.ncores is None or self.active < self.spec.ncores

    @property
    def tasks_to_come(self) -> int:
        """The number of its unfinished tasks, with those that its caller expects to add."""
        unannounced = 0 if self.closed else self.guessed_total - self.counts["expected"]
        return self.counts.left + max(0, unannounced)

    @property
    def avoided_gpus(self) -> frozenset[GpuHealth]:
        return frozenset(gpu for gpu, n in self.cross_checks.items() if n >= MAX_CROSS_CHECKS)

    def next_queues(self) -> list[TaskQueue]:
        """Return the first few queues whose tasks may start, in order."""
        if self.starts_below is None:
            return self.waiting[:MAX_WAITING_QUEUES]
        return list(islice((q for q in self.waiting if q.startable), MAX_WAITING_QUEUES))
