"""What `run`, `plan`, `doctor` or a plain `Pool` asks the launcher to do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base.program.launch_info import Caller
from ..base.settings.fields import Settings
from ..runs.records.record import new_run_id
from .nodelist import Node


class HostChoice(NamedTuple):
    """Where the workers are. By default that is this host, or the nodes of its SLURM job."""

    nodes: Sequence[Node] = ()
    """Hosts to reach over ssh."""
    salloc_options: Sequence[str] | None = None
    """Options with which to ask SLURM for a new allocation."""
    cpu_workers: int | None = None
    """The number of workers on each host, if there is no GPU and no `most_workers`."""
    allocations: int | None = None
    """The most such allocations to keep, if they come and go."""


@dataclass(frozen=True)
class LaunchRequest:
    """One Charm++ job to start."""

    settings: Settings
    hosts: HostChoice
    argv: Sequence[str] = ()
    """The PEs' program: what would follow `python` on its command line."""
    most_workers: int | None = None
    caller: Caller | None = None
    """Set in the plain form. PE 0 is then on the caller's host."""
    shows_progress: bool = False
    """True if whoever asks draws progress bars, so that PE 0 need print none."""
    cores: frozenset[int] = frozenset()
    """The cores that the caller may use. Its children inherit fewer, once it has loaded OpenMP."""
    time_limit: float = math.inf
    run_id: str = field(default_factory=new_run_id)
    allocation: int = 0
    """The number of this job among `hosts.allocations`. The scheduler's own job is number 0."""

    @property
    def is_scheduler_only(self) -> bool:
        return bool(self.hosts.allocations and not self.allocation)
