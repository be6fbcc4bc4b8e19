"""A runner, a group of them, those started ahead, and which fits where.

`Runners` changes them.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ...base.model.attempts import Failure, Place, Rank, RunnerSpec
from ..messages import RunnerCommand, RunnerReady
from ..resources import WHOLE, Request
from .health import LOCKING_POLICIES
from .ledger import Grant
from .states import RunnerState
from .tasks import Job, Task, TaskQueue


@dataclass(eq=False, repr=False, slots=True)
class Runner:
    id: int
    worker: int
    """The address of the worker that supervises it, which means nothing to the core."""
    grant: Grant
    spec: RunnerSpec
    setup: str
    started: float
    place: Place = field(init=False)
    state: RunnerState = RunnerState.PENDING
    queue: TaskQueue | None = None
    """The one that it serves, for as long as it has resources."""
    loaded_job: int | None = None
    tasks: dict[int, Task] = field(default_factory=dict)
    """By index, in the order in which they run."""
    gang: Gang | None = None
    since: float = 0
    """When its first task began, or it fell idle."""
    turn_began: float = 0
    tasks_run: int = 0
    tasks_run_before_job: int = 0
    warm_up_seconds: float = 0
    setup_try: int = 1
    """Which try at its job's setup on this host it belongs to."""
    may_prefetch: bool = False
    """False from its start, or from returning tasks, until it next ends one."""
    stop_reason: str = ""
    blockers: set[Runner] = field(default_factory=set)
    """While it is pending: the runners that must exit first."""
    held_commands: list[RunnerCommand] = field(default_factory=list)
    """What its worker will be sent then."""
    has_process: bool = False
    """Whether its worker has been told to start it."""
    ready: RunnerReady | None = None
    """What it has reported of its start. A spare is expected to be like the one that it follows."""
    spare: Spare | None = None
    """While it is one."""
    started_ahead_for: Job | None = None
    has_successor: bool = False

    def __post_init__(self) -> None:
        self.place = self.spec.place

    def __repr__(self) -> str:
        return f"runner {self.id} on {self.place}"

    @property
    def isolated(self) -> bool:
        return self.spec.isolate

    @property
    def group(self) -> list[Runner]:
        return self.gang.runners if self.gang else [self]

    @property
    def first_task(self) -> Task | None:
        return next(iter(self.tasks.values()), None)

    @property
    def has_begun(self) -> bool:
        """Whether its worker has been sent a task for it."""
        return not self.held_commands and (self.gang is None or self.gang.has_begun)

    @property
    def is_alone(self) -> bool:
        """Whether no other rank of its group holds resources. A group counts as one task."""
        return self.gang is None or not any(r.queue for r in self.gang.runners if r is not self)


@dataclass(eq=False)
class Gang:
    """One attempt of a placement group."""

    job: Job
    task: Task = field(init=False)
    """Set when it gets its resources."""
    runners: list[Runner] = field(default_factory=list)
    offers: dict[Runner, object] = field(default_factory=dict)
    has_met: bool = False
    has_begun: bool = False
    results: dict[Runner, object] = field(default_factory=dict)
    failures: dict[Runner, Failure] = field(default_factory=dict)
    interrupted: bool = False
    has_lost_rank: bool = False
    keeps_values: bool = False
    is_complete: bool = False
    """Whether every rank has given its result. The task's fate no longer depends on them."""


@dataclass(eq=False)
class Spare:
    """What is started ahead to follow a runner: one runner, or all ranks of a group."""

    job: Job
    request: Request
    follows: Runner
    runners: list[Runner] = field(default_factory=list)


def spec_for(
    grant: Grant, isolate: bool = True, rank: Rank | None = None, delay: float = 0
) -> RunnerSpec:
    gpus = [device.gpu for device in grant.devices if device.gpu]
    return RunnerSpec(
        Place(grant.host, grant.device_ids, tuple(gpu.index for gpu in gpus)),
        tuple(gpu.uuid for gpu in gpus),
        tuple(grant.devices[0].cuda_names[gpu.uuid] for gpu in gpus),
        grant.share / WHOLE,
        grant.cores,
        grant.threads,
        isolate,
        any(device.policy in LOCKING_POLICIES for device in grant.devices),
        rank,
        delay,
    )


def suits(runner: Runner, queue: TaskQueue, grant: Grant) -> bool:
    """Whether a warm runner can serve this queue, with these resources."""
    spec = queue.job.spec
    return (
        runner.state is RunnerState.IDLE
        and not queue.demand.hints.fresh_runner
        and (runner.setup, runner.isolated) == (spec.setup, spec.isolate)
        and is_same_place(runner.grant, grant)
        and runner.tasks_run < (spec.maxtasksperchild or runner.tasks_run + 1)
    )


def is_same_place(old: Grant, new: Grant) -> bool:
    """In all that is fixed when a process starts."""
    return (
        (old.host, old.share, old.threads) == (new.host, new.share, new.threads)
    ) and old.device_ids == new.device_ids


def is_in_the_way(idle: Grant, new: Grant, host_lacks_memory: bool) -> bool:
    if host_lacks_memory and idle.host_bytes:
        return True
    if not idle.devices and not new.devices:
        return True  # Or runners without a GPU would pile up, one for each shape ever asked for.
    return not set(idle.device_ids).isdisjoint(new.device_ids)
