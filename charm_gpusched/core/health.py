"""Whether a GPU or a host may take work, apart from the pool's own bookings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .cluster import Device
from .readings import GpuReading, MemoryReading, Stranger
from .text import format_size, printable

STRIKES = 3
"""Failures in a row, of tasks that then succeed elsewhere, that quarantine a GPU."""

TaskId = tuple[int, int]


@dataclass(eq=False)
class GpuHealth:
    device: Device
    min_free_percent: float
    drained: bool = False
    quarantined: str | None = None
    latest: GpuReading = field(default_factory=GpuReading)
    room: int = 0
    """Bytes that the pool can have: those that are free, and those it holds already."""
    taken: str | None = None
    """Why other processes keep every task off the card."""
    too_full: str | None = None
    """Why the card is too full for a task that does not say how much memory it needs."""
    suspects: set[TaskId] = field(default_factory=set)
    """Tasks that have failed here since the last success here."""
    strikes: int = 0
    busy_seconds: float = 0

    def __post_init__(self) -> None:
        self.room = self.size

    @property
    def size(self) -> int:
        return self.device.gpu.memory if self.device.gpu else 0

    @property
    def state(self) -> str:
        if self.quarantined:
            return "quarantined"
        if self.drained:
            return "drained"
        return "occupied" if self.taken or self.too_full else "usable"

    @property
    def reason(self) -> str | None:
        return self.quarantined or (None if self.drained else self.taken or self.too_full)

    def admits(self, declares_memory: bool) -> bool:
        if self.quarantined or self.drained or self.taken:
            return False
        return declares_memory or not self.too_full

    def observe(self, reading: GpuReading, pool_is_on_it: bool) -> None:
        """Apply the policy to a new reading."""
        self.latest = reading
        if reading.fault or (pool_is_on_it and not reading.attributed):
            return  # The strangers may be our own runners: the last verdict stands.
        self.room = (
            self.size if reading.free is None else min(self.size, reading.free + reading.own)
        )
        policy = self.device.policy
        in_the_way = [
            stranger
            for stranger in reading.strangers
            if policy == "exclusive" or (policy == "no_own_process" and stranger.same_user)
        ]
        self.taken = self.too_full = None
        if in_the_way:
            self.taken = f"used by {_holders(in_the_way)}; gpu_policy is {policy}"
        elif reading.other_run and not pool_is_on_it and policy in LOCKING_POLICIES:
            self.taken = f"used by another run of yours; gpu_policy is {policy}"
        blind = policy == "exclusive" and not reading.attributed
        if (
            policy == "free_memory" or blind
        ) and self.room < self.size * self.min_free_percent / 100:
            self.too_full = (
                f"only {self.room / self.size:.0%} free, used by {_holders(reading.strangers)}; "
                f"gpu_policy is {policy}, min_free_percent is {self.min_free_percent:g}"
            )

    def note_success(self) -> None:
        self.suspects.clear()
        self.strikes = 0

    def note_success_elsewhere(self, task: TaskId) -> bool:
        """Count it against this GPU if the task failed here. True once that has been enough."""
        self.strikes += task in self.suspects
        self.suspects.discard(task)
        return self.strikes >= STRIKES


LOCKING_POLICIES = ("no_own_process", "exclusive")


@dataclass(eq=False)
class HostHealth:
    memory: MemoryReading | None = None
    working: int = 0
    """Runners that hold resources here."""
    crowd_limit: int | None = None
    """How many runners were found to fit into the real memory."""
    last_eviction: float = float("-inf")

    @property
    def short(self) -> bool:
        return self.memory is not None and self.memory.short

    def has_room_for(self, runners: int) -> bool:
        """One runner is always allowed, or a shortage that is not ours would stop the run."""
        return runners <= 1 or (not self.short and runners <= (self.crowd_limit or runners))


def _holders(strangers: Sequence[Stranger]) -> str:
    def describe(stranger: Stranger) -> str:
        owner = f" of {printable(stranger.user)}" if stranger.user else ""
        size = f" ({format_size(stranger.memory)})" if stranger.memory else ""
        return f"process {stranger.pid}{owner}{size}"

    return ", ".join(map(describe, strangers)) or "processes that NVML does not name"
