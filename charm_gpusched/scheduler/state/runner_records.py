"""The records of a runner, of a group's attempt, and of runners that were started ahead."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...base.model.attempts import Failure, Place, RunnerSpec
from ..messages import RunnerCommand, RunnerReady
from ..resources import Request
from .ledger import Grant
from .states import RunnerState
from .tasks import Job, Model, Task, TaskQueue


@dataclass(eq=False, repr=False, slots=True)
class Runner:
    """A process that runs tasks. With `isolate=False` it stands for the worker PE itself."""

    id: int
    worker: int
    """The PE of the worker that supervises it."""
    grant: Grant
    spec: RunnerSpec
    model: Model
    started: float
    state: RunnerState = RunnerState.PENDING
    queue: TaskQueue | None = None
    """The queue that it serves. Its grant is booked only while it has one."""
    loaded_job: int | None = None
    tasks: dict[int, Task] = field(default_factory=dict)
    """Its tasks by index, in the order in which they run."""
    group: GroupAttempt | None = None
    since: float = 0
    """The time at which its running task began, or it fell idle."""
    turn_began: float = 0
    """The time at which it took on its queue."""
    tasks_run: int = 0
    tasks_run_before_job: int = 0
    is_loading: bool = True
    """True until its initializer has returned."""
    precedence: tuple[int, int] = (0, 0)
    """That of the queue that it serves, or served last."""
    setup_try: int = 1
    """The number of the try at its job's setup on this host that it belongs to."""
    may_prefetch: bool = False
    """False from its start, and after it has returned tasks, until it next ends one."""
    stop_reason: str = ""
    blockers: set[Runner] = field(default_factory=set)
    """The runners that must exit before this pending one may go ahead."""
    held_commands: list[RunnerCommand] = field(default_factory=list)
    """The commands that are kept back while it is pending."""
    has_process: bool = False
    """True once its worker has been sent `StartRunner`."""
    start_up: RunnerReady | None = None
    """What its imports cost. A spare borrows the figures of the runner that it follows."""
    reaper: int = 0
    """The pid under which a `GpuReading` lists its memory."""
    gpu_peak: int = 0
    """The most bytes that it has been seen to hold on one GPU during its running task."""
    stack: str | None = None
    """Its answer to the latest `DumpStack`, once that has come."""
    spare: Spare | None = None
    """The spare that it is part of, until it is activated."""
    started_ahead_for: Job | None = None
    has_successor: bool = False

    def __repr__(self) -> str:
        return f"runner {self.id} on {self.place}"

    @property
    def place(self) -> Place:
        return self.spec.place

    @property
    def job(self) -> Job:
        assert self.queue is not None
        return self.queue.job

    @property
    def ranks(self) -> list[Runner]:
        """The runners of its group, or itself alone."""
        return self.group.runners if self.group else [self]

    @property
    def first_task(self) -> Task | None:
        return next(iter(self.tasks.values()), None)

    @property
    def has_begun(self) -> bool:
        """True once its worker has been sent a task for it."""
        return not self.held_commands and (self.group is None or self.group.has_begun)

    @property
    def is_only_booked_rank(self) -> bool:
        """True if no other rank of its group holds resources."""
        return not self.group or not any(r.queue for r in self.group.runners if r is not self)


@dataclass(eq=False)
class GroupAttempt:
    """One attempt at the task of a placement group, with a runner for each rank."""

    job: Job
    runners: list[Runner]
    task: Task = field(init=False)
    """Its task, which is set when the group gets its resources."""
    offers: dict[Runner, object] = field(default_factory=dict)
    has_met: bool = False
    has_begun: bool = False
    results: dict[Runner, object] = field(default_factory=dict)
    failures: dict[Runner, Failure] = field(default_factory=dict)
    was_interrupted: bool = False
    """True if it was stopped through no fault of its task, which then spends no retry."""
    has_lost_rank: bool = False
    keeps_values: bool = False
    is_complete: bool = False
    """True once every rank has given its result."""


@dataclass(eq=False)
class Spare:
    """A runner, or all ranks of a group, started ahead to take over from the runner `follows`."""

    job: Job
    request: Request
    follows: Runner
    runners: list[Runner]
