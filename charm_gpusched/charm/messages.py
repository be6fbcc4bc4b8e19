"""The messages by which PEs start the pool, learn of losses and end the program."""

from typing import NamedTuple

from ..base.model.cluster import Host, Survey
from ..base.settings.fields import Settings
from ..runs.records.endings import Ending
from .liveness.local_pes import ProcessId
from .liveness.watchdog import WatchdogPlan

JOBS_PER_PE = 10**9
"""A job's id tells the PE that called it: PE 0 counts from 1, the next from this, and so on."""


def caller_pe(job: int) -> int:
    """Return the PE that has opened a job. A caller numbers its requests in the same way."""
    return job // JOBS_PER_PE


class Connect(NamedTuple):
    """A PE wants to use the pool. The first such message starts it."""


class AskSurvey(NamedTuple):
    """The scheduler asks a PE for its GPUs, cores and memory."""

    with_links: bool
    """True for the one PE of each host that also reports the NVLinks between its GPUs."""


class Surveyed(NamedTuple):
    survey: Survey
    process: ProcessId
    address: str | None
    """The address at which other PEs reach this one. None in a build that does not use IP."""


class Bind(NamedTuple):
    """The scheduler gives a PE its role: `host` names the agent, and each GPU's worker."""

    host: Host
    settings: Settings
    pids: frozenset[int]
    """The process ids of the host's PEs."""
    caller_pid: int | None
    """The process that runs the plain program or `main()`, if that is on this host."""
    watchdog: WatchdogPlan | None
    """The watchdog to start. Only agents get one, and none in a build without charmrun."""


class Bound(NamedTuple):
    """A PE has taken up its role."""


class PesLost(NamedTuple):
    """The scheduler tells the remaining PEs of a loss."""

    pes: tuple[int, ...]
    description: str
    seconds: float
    """How long the lost PEs may already have been out of action."""


class CannotGoOn(NamedTuple):
    """A PE tells the scheduler that the program cannot do without a lost PE."""

    why: str


class ExitRequest(NamedTuple):
    """A PE asks the scheduler to end the program."""

    code: int
    ending: Ending


class Exiting(NamedTuple):
    """The scheduler tells every PE that the program is about to end."""

    code: int
