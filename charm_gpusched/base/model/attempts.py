"""Where an attempt runs, what it reports, and why it fails.

These are apart from `scheduler.messages` so that a runner starts without importing the scheduler.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple


class Cause(IntEnum):
    """Why an attempt failed. When ranks of a group disagree, the lowest is the root cause."""

    SETUP = 0
    """The script, the function or the initializer cannot be loaded, so no task can run."""
    CRASH = 1
    OUT_OF_MEMORY = 2
    BROKEN_CONTEXT = 3
    TIMEOUT = 4
    ON_REPORT = 5
    """The caller's callback has raised."""
    RETRY_ON = 6
    ERROR = 7
    UNSCHEDULABLE = 8
    CANCELLED = 9
    STALE = 10
    """The task has not started, as earlier ones have changed what only a new runner can renew."""

    @property
    def spoils_runner(self) -> bool:
        """True if the runner must be replaced, although it is still alive."""
        return self in (Cause.SETUP, Cause.OUT_OF_MEMORY, Cause.BROKEN_CONTEXT, Cause.STALE)


class Place(NamedTuple):
    """Where an attempt ran."""

    host: str
    devices: tuple[str, ...] = ()
    gpu_ids: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{'GPU ' if self.gpu_ids else ''}{', '.join(self.devices) or self.host}"


@dataclass(frozen=True)
class Failure:
    """The description of a failed attempt, from which the caller builds the exception."""

    cause: Cause
    message: str
    traceback: str = ""
    error: bytes | None = None
    """The task's own exception, serialised."""
    place: Place | None = None
    trial: str = ""
    """The task's label, with its latest step and metrics."""
    exit_status: int = 1
    """What `charm-gpusched wait` exits with."""


TIMEOUT_STATUS = 124
"""The exit status of a task that has timed out, as the program `timeout` gives it."""


def shell_status(code: int) -> int:
    """Return the status that a shell gives a failed process. A negative code is a signal."""
    return 128 - code if code < 0 else code % 256 or 1


class Point(NamedTuple):
    """One report of a task, or several merged."""

    time: float
    step: float | None
    metrics: Mapping[str, Any]


class Rank(NamedTuple):
    """A runner's position in a placement group."""

    rank: int
    world_size: int
    mpi: bool
    spans_hosts: bool


class RunnerSpec(NamedTuple):
    """Everything about a runner that is fixed when its process starts."""

    place: Place
    gpu_uuids: tuple[str, ...]
    cuda_names: tuple[str, ...]
    """The entries of its CUDA_VISIBLE_DEVICES."""
    gpu_fraction: float
    cores: tuple[int, ...]
    threads: int
    isolate: bool = True
    lock_alone: bool = False
    """True if `gpu_policy` forbids sharing its GPUs with another run of this user."""
    rank: Rank | None = None
    delay: float = 0
    """Seconds to wait before its setup, which has just failed on this host."""
