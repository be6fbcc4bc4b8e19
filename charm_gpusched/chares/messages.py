"""Messages between PEs, other than the core's events and commands and those about blobs."""

from typing import Any, NamedTuple

from ..core.cluster import Cluster, Host, Survey
from ..core.errors import GpuSchedError
from ..core.settings import Settings

Endpoint = tuple[str, int] | None


class Hello(NamedTuple):
    """A PE wants to use the pool. The first one starts it."""


class Introduce(NamedTuple):
    """The scheduler asks a PE what it sees."""


class Introduction(NamedTuple):
    survey: Survey
    pid: int
    endpoint: Endpoint


class Bind(NamedTuple):
    host: Host
    settings: Settings
    pids: frozenset[int]
    """Of the host's PEs."""
    peers: dict[str, Endpoint]
    """The hosts that it depends on: the scheduler's, or for that one all the others."""


class Bound(NamedTuple):
    pass


class Welcome(NamedTuple):
    cluster: Cluster
    settings: Settings
    run_id: str


class Refusal(NamedTuple):
    """The pool could not start."""

    error: GpuSchedError


class Heartbeat(NamedTuple):
    """From the scheduler to an agent, whose memory readings are its own heartbeat."""


class Discard(NamedTuple):
    """Results that nobody will get."""

    values: list[object]


class AskStatus(NamedTuple):
    ticket: object


class Status(NamedTuple):
    ticket: object
    status: dict[str, Any]


class Exit(NamedTuple):
    code: int


class Quit(NamedTuple):
    """From an agent to its host's PEs, when the scheduler cannot be reached."""
