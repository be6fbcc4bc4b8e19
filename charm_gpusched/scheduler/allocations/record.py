"""One allocation: its record, and how its hosts enter and leave the scheduler's books."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from math import inf
from typing import Any

from ...base.model.cluster import Host
from ...base.model.slurm_jobs import SlurmEnd
from ..messages import PesGone, ReleaseAllocation
from ..state.health import HostHealth, Term
from ..state.runner_records import LostAttempt, Runner
from ..state.scheduler_state import SchedulerState


class Phase(Enum):
    ASKED = "asked"
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    ENDING = "ending"
    ENDED = "ended"


@dataclass(eq=False)
class AllocationRecord(Term):
    number: int
    state: SchedulerState = field(repr=False)
    phase: Phase = Phase.ASKED
    slurm_job: str | None = None
    reason: str | None = None
    """The reason why it waits in the queue, is given back, or has ended."""
    hosts: Sequence[HostHealth] = ()
    needed_at: float = 0
    """The last time at which it had a task, or while it is queued, at which tasks waited for it."""
    idle_at: float = inf
    """The last time at which it ran and had no task."""
    has_worked: bool = False
    """True once it has finished a task, or has been busy for a minute."""
    is_useless: bool = False
    """True if it has not worked, and takes none of the tasks that wait."""
    was_broken: bool = False
    """True if it is given back because it has lost all its workers."""
    release_at: float = inf
    """The time at which an ending job is released, even if its runners have not exited."""
    how: SlurmEnd | None = None
    lost_pes: list[tuple[HostHealth, PesGone]] = field(default_factory=list)
    lost_attempts: list[LostAttempt] = field(default_factory=list)
    """These two hold the losses that are not yet known to count."""
    last_loss: float = inf

    @property
    def name(self) -> str:
        return f"SLURM job {self.slurm_job}" if self.slurm_job else "A SLURM job"

    @property
    def runners(self) -> list[Runner]:
        return [runner for host in self.hosts for runner in self.state.runners.on_host(host)]

    @property
    def is_in_queue(self) -> bool:
        return self.phase in (Phase.ASKED, Phase.QUEUED)

    @property
    def keeps_results(self) -> bool:
        """True if a caller has yet to fetch a large result from it."""
        return any(t.keeper is self for job in self.state.jobs for t in job.delivering.values())

    @property
    def has_lost_workers(self) -> bool:
        """True if it has joined, and none of its workers is left."""
        return bool(self.hosts) and not any(host.workers for host in self.hosts)

    @property
    def is_in_doubt(self) -> bool:
        """True if it no longer answers, and SLURM has yet to say why."""
        if self.phase is not Phase.RUNNING:
            return self.was_broken
        return self.has_lost_workers or all(host.is_silent for host in self.hosts)

    def move(self, phase: Phase, reason: str | None = None, **details: object) -> None:
        """Enter a phase, and record that. Its hosts take tasks only while it is running."""
        self.phase, self.reason, self.is_open = phase, reason, phase is Phase.RUNNING
        self.state.step.log("allocation", **self.describe(), **details)
        self.state.step.needs_pass = True

    def give_back(self, reason: str) -> None:
        """Stop its runners gently. It is released once they have exited."""
        self.move(Phase.ENDING, reason)
        self.release_at = self.state.now + self.state.settings.host_timeout
        for runner in self.runners:
            self.state.runners.stop(runner, kill=False)
        self.release_if_ready()

    def release_if_ready(self) -> None:
        if self.release_at < inf and (not self.runners or self.state.now >= self.release_at):
            self.release_at = inf
            self.state.step.out.for_slurm.append(ReleaseAllocation(self.number))

    def add_hosts(self, hosts: Sequence[Host]) -> None:
        self.hosts = [self.state.health.add(host, self) for host in hosts]
        for host in self.hosts:
            self.state.ledger.add(host)

    def forget_hosts(self) -> None:
        """Remove its hosts from the books, once their runners have been removed."""
        state, out = self.state, self.state.step.out
        for host in self.hosts:
            state.health.forget(host)
            state.ledger.forget(host)
            for job in state.jobs:
                if job.setups.failed_tries.pop(host.name, 0):
                    state.jobs.mark_changed(job)
        pes = {pe for host in self.hosts for pe in host.bound.pes}
        out.for_workers = [(pe, command) for pe, command in out.for_workers if pe not in pes]

    def describe(self) -> dict[str, Any]:
        left = None if self.ends_at == inf else max(0, self.ends_at - self.state.now)
        return {
            "allocation": self.number,
            "job": self.slurm_job,
            "state": self.phase.value,
            "reason": self.reason,
            "seconds_left": left,
        }
