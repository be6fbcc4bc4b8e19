"""Where an attempt runs, what it reports, and why it fails.

A runner needs no more of the core's vocabulary than this, and starts sooner without the rest.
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

    @property
    def spoils_runner(self) -> bool:
        return self in (Cause.SETUP, Cause.OUT_OF_MEMORY, Cause.BROKEN_CONTEXT)


class Place(NamedTuple):
    """Where an attempt ran."""

    host: str
    devices: tuple[str, ...] = ()
    gpu_ids: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{'GPU ' if self.gpu_ids else ''}{', '.join(self.devices) or self.host}"


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
    traceback: str = ""
    error: bytes | None = None
    """The task's own exception, serialised."""
    place: Place | None = None
    trial: str = ""
    """The task's label, with its latest step and metrics."""


class Point(NamedTuple):
    """One report of a task, or several merged."""

    time: float
    step: float | None
    metrics: Mapping[str, Any]


class Rank(NamedTuple):
    rank: int
    world_size: int
    mpi: bool
    spans_hosts: bool


class RunnerSpec(NamedTuple):
    place: Place
    gpu_uuids: tuple[str, ...]
    cuda_names: tuple[str, ...]
    gpu_fraction: float
    cores: tuple[int, ...]
    threads: int
    isolate: bool = True
    lock_alone: bool = False
    rank: Rank | None = None
    delay: float = 0
    """Seconds to wait before its setup, which has just failed on this host."""
