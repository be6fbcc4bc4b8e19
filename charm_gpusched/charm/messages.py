"""Messages between PEs, other than the core's, the callers' and those about blobs."""

from typing import NamedTuple

from ..base.model.cluster import Host, Survey
from ..base.settings.fields import Settings
from .liveness.watchdog import Plan

JOBS_PER_PE = 10**9
"""A job's id tells the PE that called it: PE 0 counts from 1, the next from this, and so on."""


class Connect(NamedTuple):
    """A PE wants to use the pool. The first one starts it."""


class AskSurvey(NamedTuple):
    """The scheduler asks a PE what it sees."""

    with_links: bool


class Surveyed(NamedTuple):
    survey: Survey
    pid: int
    start_time: int
    address: str | None


class Bind(NamedTuple):
    host: Host
    settings: Settings
    pids: frozenset[int]
    """Of the host's PEs."""
    watchdog: Plan | None
    """For the agent. A build without charmrun has no watchdogs."""


class Bound(NamedTuple):
    pass


class PesLost(NamedTuple):
    """From the scheduler to the PEs that are left."""

    pes: tuple[int, ...]
    what: str
    seconds: float
    """For how long they may already have been out of action."""


class GiveUp(NamedTuple):
    """To the scheduler: the program cannot do without a lost PE."""

    why: str


class Exit(NamedTuple):
    code: int


class Exiting(NamedTuple):
    """From the scheduler to every PE: the program is about to end."""

    code: int
