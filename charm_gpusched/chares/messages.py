"""Messages between PEs, other than the core's, the callers' and those about blobs."""

from typing import NamedTuple

from ..core.cluster import Host, Survey
from ..core.settings import Settings

JOBS_PER_PE = 10**9
"""A job's id tells the PE that called it: PE 0 counts from 1, the next from this, and so on."""

Endpoint = tuple[str, int] | None


class Connect(NamedTuple):
    """A PE wants to use the pool. The first one starts it."""


class AskSurvey(NamedTuple):
    """The scheduler asks a PE what it sees."""


class Surveyed(NamedTuple):
    survey: Survey
    pid: int
    endpoint: Endpoint


class Peer(NamedTuple):
    """Another host, on which this one depends."""

    name: str
    endpoint: Endpoint
    pes: tuple[int, ...]
    """Its reserved PE first."""


class Bind(NamedTuple):
    host: Host
    settings: Settings
    pids: frozenset[int]
    """Of the host's PEs."""
    peers: tuple[Peer, ...]
    """The scheduler's host, or for that one all the others."""


class Bound(NamedTuple):
    pass


class Heartbeat(NamedTuple):
    """From the scheduler to an agent, whose memory readings are its own heartbeat."""


class Exit(NamedTuple):
    code: int


class Exiting(NamedTuple):
    """From the scheduler to every PE: the program is about to end."""

    code: int


class Quit(NamedTuple):
    """From an agent to its host's PEs, when the scheduler cannot be reached."""
