"""The scheduler's whole state, which the functions of `placement` and `policy` take as `state`.

`Jobs`, `Runners` and `Health` each own a part. States, queues and bookings change only through
their methods, which keep the indexes right and ask for a scheduling pass when one is needed.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...base.model.cluster import Cluster
from ...base.settings.fields import Settings
from ..resources import Request
from .health import Health
from .jobs import Jobs
from .ledger import Grant, Ledger, LiveLedger
from .multimap import MultiMap
from .runner_records import LostAttempt, Runner
from .runners import Runners
from .step import EngineStep
from .tasks import Job, TaskQueue


class Reservation(NamedTuple):
    """Resources that are kept free, as they come free, for the queue that has waited longest."""

    queue: TaskQueue
    grants: list[Grant]


class SchedulerState:
    def __init__(self, cluster: Cluster, settings: Settings, now: float) -> None:
        self.settings = settings
        self.started = now
        self.step = step = EngineStep(now)
        self.health = Health(cluster.hosts, settings.min_free_percent, step)
        self.ledger = LiveLedger(self.health)
        self.jobs = Jobs(self.health, step)
        self.runners = Runners(self.ledger, self.jobs, step)
        self.reservation: Reservation | None = None
        self.underfilled: MultiMap[TaskQueue, Runner] = MultiMap()
        """Runners with room for more tasks, which they get at the end of a pass."""
        self.held_stages: dict[Job, Request | None] = {}
        """The jobs that start no runner until `policy.stages` lets them."""
        self.next_full_pass = 0.0
        self.pending_controls: list[Iterator[bool]] = []
        """The commands of users that have not finished. `policy.controls` takes them further."""
        self.watches_for_untouched_gpus = True
        self.has_allocations = False
        """True if hosts come and go with SLURM jobs."""
        self.directories_being_read: dict[tuple[int, int], LostAttempt] = {}
        """By job and index, the tasks for which a `ReadDirectory` has yet to be answered."""
        self.is_shut_down = False

    @property
    def idle_ledger(self) -> Ledger:
        return Ledger(self.health)

    @property
    def best_ledger(self) -> Ledger:
        return Ledger(self.health, at_best=True)

    @property
    def now(self) -> float:
        return self.step.now
