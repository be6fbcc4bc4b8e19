"""The scheduler's whole state, which the functions of `placement` and `policy` take as `state`.

`Jobs`, `Runners` and `Health` each own a part. States, queues and bookings change only through
their methods, which keep the indexes right and ask for a scheduling pass when one is needed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...base.model.cluster import Cluster
from ...base.settings.fields import Settings
from ..resources import Request
from .health import GpuHealth, Health
from .jobs import Jobs
from .ledger import Grant, Ledger
from .multimap import MultiMap
from .runner_records import Runner
from .runners import Runners
from .step import EngineStep
from .tasks import Job, TaskQueue


class Reservation(NamedTuple):
    """Resources that are kept free, as they come free, for the queue that has waited longest."""

    queue: TaskQueue
    grants: list[Grant]
    gpu_changes: int
    """`Health.gpu_changes` when it was made. It lapses when any GPU changes state."""


class PendingControl(NamedTuple):
    """A command that is answered once its runners have let go, or have told their stacks."""

    request: object
    is_done: Callable[[], bool]
    answer: str | Callable[[], str]
    """The message, or a function that makes it then."""
    drained: Sequence[GpuHealth] = ()


class SchedulerState:
    def __init__(self, cluster: Cluster, settings: Settings, now: float) -> None:
        self.cluster = cluster
        self.settings = settings
        self.started = now
        self.step = step = EngineStep(now)
        self.health = health = Health(cluster, settings.min_free_percent, step)
        self.ledger = Ledger(cluster, health.gpus, health.hosts)
        """The real bookings, which say whether a request fits now."""
        self.idle_ledger = Ledger(cluster, health.gpus)
        """An empty ledger, which says whether it will fit once the pool's tasks have ended."""
        self.best_ledger = Ledger(cluster, health.gpus, at_best=True)
        """An empty ledger that ignores drains and other users: can the request ever fit?"""
        self.jobs = Jobs(len(cluster.devices), step)
        self.runners = Runners(self.ledger, self.jobs, step)
        self.reservation: Reservation | None = None
        self.underfilled: MultiMap[TaskQueue, Runner] = MultiMap()
        """Runners with room for more tasks, which they get at the end of a pass."""
        self.held_stages: dict[Job, Request | None] = {}
        """The jobs that start no runner until `policy.stages` lets them."""
        self.next_full_pass = 0.0
        self.pending_controls: list[PendingControl] = []
        self.watches_for_untouched_gpus = True
        self.has_allocations = False
        """True if hosts come and go with SLURM jobs."""
        self.is_shut_down = False

    @property
    def ledgers(self) -> tuple[Ledger, ...]:
        return self.ledger, self.idle_ledger, self.best_ledger

    @property
    def now(self) -> float:
        return self.step.now
