"""The measurements of GPUs and memory that the hosts report while a run lasts."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ForeignProcess:
    """A process on a GPU that is not part of this run."""

    pid: int
    user: str | None = None
    memory: int | None = None
    same_user: bool = False


@dataclass(frozen=True)
class GpuReading:
    """The state of one GPU at one moment."""

    free: int | None = None
    """Free bytes, or None where NVML cannot tell."""
    own: int = 0
    """Bytes that this run's workers and runners hold."""
    foreign: tuple[ForeignProcess, ...] = ()
    attributed: bool = True
    """False if the foreign processes, or the memory in use, might really be this run's."""
    other_run: bool = False
    """True if another run of this user has locked the GPU, even without touching it yet."""
    utilization: int | None = None
    fault: str | None = None
    graphics: int = 0
    """Bytes that a desktop and its windows hold, as opposed to programs that compute."""
    by_runner: Mapping[int, int] = field(default_factory=dict)
    """The bytes of `own`, by the pid of each runner's reaper. The PEs' own are under 0."""
    caller: int = 0
    """Bytes that the caller and its own children hold."""


@dataclass(frozen=True)
class MemoryReading:
    """A host's real memory, within the cgroup limit that is nearest to being reached."""

    available: int
    limit: int
    largest_runner: int = 0
    """Bytes that the largest runner holds with its children. Measured only in a shortage."""

    @property
    def short(self) -> bool:
        """True if so little is left that nothing new should start."""
        return self.available < min(self.limit // 7, 8 << 30)

    @property
    def critical(self) -> bool:
        """True if so little is left that a task should be stopped."""
        return self.available < min(self.limit // 10, 4 << 30)
