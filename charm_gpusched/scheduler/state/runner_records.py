"""The records of a runner, of a group's attempt, and of an attempt that was lost."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ...base.model.attempts import Failure, Place, RunnerSpec
from ..messages import RunnerCommand, RunnerReady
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
    last_queue: TaskQueue
    """The queue that it serves, or served last, or was started for."""
    model: Model
    started: float
    state: RunnerState = RunnerState.PENDING
    queue: TaskQueue | None = None
    """The queue that it serves. Its grant is booked only while it has one."""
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
    follows: Runner | None = None
    """While it is a spare, the runner from which it is to take over."""
    was_spare: bool = False
    has_successor: bool = False

    def __repr__(self) -> str:
        return f"runner {self.id} on {self.place}"

    @property
    def place(self) -> Place:
        return self.spec.place

    @property
    def job(self) -> Job:
        """The job that it has loaded."""
        return self.last_queue.job

    @property
    def ranks(self) -> list[Runner]:
        """The runners of its group, or itself alone."""
        return self.group.runners if self.group else [self]

    @property
    def first_task(self) -> Task | None:
        return next(iter(self.tasks.values()), None)

    @property
    def tasks_allowed(self) -> int:
        """The number of further tasks that `maxtasksperchild` lets it take."""
        return (self.job.spec.maxtasksperchild or 1 << 62) - self.tasks_run - len(self.tasks)

    @property
    def gpus_admit(self) -> bool:
        """True if all of its GPUs still take tasks like its own."""
        return all(gpu.admits(self.grant.gpu_bytes > 0) for gpu in self.grant.gpus)

    @property
    def has_begun(self) -> bool:
        """True once its worker has been sent a task for it."""
        return not self.held_commands and (self.group is None or self.group.has_begun)


@dataclass(eq=False)
class GroupAttempt:
    """One attempt at the task of a placement group, with a runner for each rank."""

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


class LostAttempt(NamedTuple):
    """A task that has gone with a worker."""

    job: Job
    task: Task
    message: str
    place: Place | None
    began: float
    """The time at which it began, or that of the loss if it was not running."""
    time: float
