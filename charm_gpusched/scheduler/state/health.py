"""Owns the hosts and GPUs, and what keeps work off them: other users, drains, faults and time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from ...base.model.cluster import Device, Host
from ...base.model.readings import ForeignProcess, GpuReading, MemoryReading
from ...base.text import format_size, printable
from .states import GpuState, transition
from .step import EngineStep

LOCKING_POLICIES = ("no_own_process", "exclusive")
NOTICEABLE = 0.05
"""The part of a card that somebody must hold to be blamed for a lack of memory."""
FRESH_PART = 0.1
"""The first part of a SLURM job's usable time, in which a task gets as good as the whole job."""


@dataclass(slots=True)
class FaultEvidence:
    """What speaks against a GPU since the last success on it. `policy.bad_gpus` weighs it."""

    errors_in_a_row: int = 0
    suspects: set[tuple[int, int]] = field(default_factory=set)
    """The job and index of each task that has failed here, and is being tried again."""
    confirmed: int = 0
    """The number of those tasks that went on to succeed on another GPU."""
    blames_cuda: bool = False
    """True if the last of them failed with an error that only a GPU gives."""
    on_probation_since: float = inf


@dataclass(eq=False, slots=True)
class GpuHealth:
    device: Device
    state: GpuState = GpuState.USABLE
    fault: str | None = None
    """The reason why it is quarantined or lost."""
    latest: GpuReading = field(default_factory=GpuReading)
    room: int = 0
    """Bytes that the pool can have: those that are free, and those it holds already."""
    caller: int = 0
    """Bytes that the caller keeps from tasks."""
    desktop: int = 0
    has_callers_context: bool = False
    """True if the caller has said that it uses this GPU. It is asked only if NVML cannot tell."""
    taken: str | None = None
    """The reason why other processes keep every task off the card."""
    too_full: str | None = None
    """The reason why the card takes only tasks that say how much memory they need."""
    evidence: FaultEvidence = field(default_factory=FaultEvidence)
    last_exit: float = -inf
    """The time at which a runner last left it."""
    joined: float = 0
    """The time at which it became the pool's."""
    busy_seconds: float = 0
    untouched_seconds: float = 0
    """Seconds for which it has had tasks that held no memory on it."""
    seen_untouched_at: float | None = None

    def __post_init__(self) -> None:
        self.room = self.size

    @property
    def id(self) -> str:
        return self.device.id

    @property
    def size(self) -> int:
        return self.device.gpu.memory if self.device.gpu else 0

    @property
    def attainable(self) -> int:
        """The `room` once other users have left. No task waits for a desktop or its caller."""
        return self.size - self.desktop - self.caller

    @property
    def is_quarantined(self) -> bool:
        return self.state is GpuState.QUARANTINED

    @property
    def is_lost(self) -> bool:
        return self.state is GpuState.LOST

    @property
    def is_broken(self) -> bool:
        """True if no request should wait for it."""
        return self.is_quarantined or self.is_lost

    @property
    def is_out_of_service(self) -> bool:
        """True if it takes no task, whatever its readings say."""
        return self.is_broken or self.state is GpuState.DRAINED

    @property
    def reason(self) -> str | None:
        return self.fault if self.is_out_of_service else self.taken or self.too_full

    def admits(self, declares_memory: bool) -> bool:
        return self.state is GpuState.USABLE or (
            self.state is GpuState.OCCUPIED and declares_memory and not self.taken
        )


@dataclass(eq=False, kw_only=True)
class Term:
    """The time for which hosts are the pool's. That is for ever, unless they are an allocation."""

    started: float = inf
    ends_at: float = inf
    is_open: bool = True
    """True while its hosts take tasks."""

    def is_fresh(self, now: float) -> bool:
        """Return True while it takes tasks of any length, as no other would give much longer."""
        return now <= self.started + max(1, FRESH_PART * (self.ends_at - self.started))


@dataclass(eq=False)
class HostHealth:
    name: str
    bound: Host
    """Its PEs and budgets, as they were bound at the start."""
    gpus: list[GpuHealth]
    workers: list[int]
    """The worker PEs that are not lost."""
    term: Term
    memory: MemoryReading | None = None
    runner_limit: int | None = None
    """The most runners that may work here, after the host ran out of memory or descriptors."""
    last_eviction: float = -inf
    is_silent: bool = False

    @property
    def is_short(self) -> bool:
        """True if its real memory is nearly used up."""
        return self.memory is not None and self.memory.short

    def has_room_for(self, runners: int) -> bool:
        # One runner is always allowed, or a shortage that is not ours would stop the run.
        return runners <= 1 or (not self.is_short and runners <= (self.runner_limit or runners))


class Health:
    def __init__(self, hosts: Iterable[Host], min_free_percent: float, step: EngineStep) -> None:
        self.gpus: dict[str, GpuHealth] = {}
        self.hosts: dict[str, HostHealth] = {}
        self.used_by_other_runs: frozenset[GpuHealth] = frozenset()
        """The GPUs on which the same user has another run, as far as the pool can tell."""
        self.losses: list[dict[str, object]] = []
        self.past_seconds = self.past_busy_seconds = 0.0
        """The time for which the GPUs that have left were the pool's, and its part in tasks."""
        self.step = step
        self._min_free_percent = min_free_percent
        self._limited_hosts: list[HostHealth] = []
        for_ever = Term()
        for host in hosts:
            self.add(host, for_ever)

    def host_of(self, pe: int) -> HostHealth:
        return next(host for host in self.hosts.values() if pe in host.bound.pes)

    def add(self, host: Host, term: Term) -> HostHealth:
        gpus = [GpuHealth(device, joined=self.step.now) for device in host.devices]
        self.gpus |= {gpu.id: gpu for gpu in gpus}
        self.hosts[host.name] = HostHealth(host.name, host, gpus, list(host.worker_pes), term)
        return self.hosts[host.name]

    def forget(self, host: HostHealth) -> None:
        del self.hosts[host.name]
        self.used_by_other_runs -= set(host.gpus)
        for gpu in host.gpus:
            del self.gpus[gpu.id]
            self.past_seconds += self.step.now - gpu.joined
            self.past_busy_seconds += min(gpu.busy_seconds, self.step.now - gpu.joined)

    def observe_gpu(self, gpu: GpuHealth, reading: GpuReading, pool_is_on_it: bool) -> None:
        """Decide by `gpu_policy` whether other processes now keep tasks off this GPU."""
        gpu.latest = reading
        if not pool_is_on_it and reading.other_run != (gpu in self.used_by_other_runs):
            self.used_by_other_runs ^= {gpu}  # Our own runners hold the lock too.
        if reading.fault or (pool_is_on_it and not reading.attributed):
            return  # The other processes may be our own runners, so the last verdict stands.
        room = gpu.size if reading.free is None else min(gpu.size, reading.free + reading.own)
        if gpu.has_callers_context and not reading.attributed and len(reading.foreign) <= 1:
            # The one process that NVML lists under a pid of the host's must be the caller.
            gpu.latest = reading = replace(reading, foreign=(), caller=gpu.size - room, graphics=0)
        taken = _why_taken(gpu.device.policy, reading, pool_is_on_it)
        gpu.caller = reading.caller
        if reading.caller and gpu.device.gpu and gpu.device.gpu.exclusive_process:
            gpu.caller, taken = gpu.size, "used by the caller, in exclusive-process mode"
        # More than a quarter of the card is somebody's rendering job.
        gpu.desktop = min(reading.graphics, gpu.size // 4, gpu.size - gpu.caller)
        self.step.needs_pass |= room > gpu.room or bool(gpu.taken and not taken)
        gpu.room, gpu.taken = room, taken
        gpu.too_full = _why_too_full(gpu, self._min_free_percent)
        if not gpu.is_out_of_service:
            self.move(gpu, _state_by_policy(gpu))

    def resume(self, gpu: GpuHealth) -> None:
        gpu.evidence = FaultEvidence()
        self.move(gpu, _state_by_policy(gpu))

    def lose(self, host: HostHealth, pes: Sequence[int], message: str) -> list[GpuHealth]:
        """Take these PEs out of service for good, and return their GPUs."""
        host.workers = [pe for pe in host.workers if pe not in pes]
        gpus = [gpu for gpu in host.gpus if gpu.device.pe in pes]
        transition(gpus, GpuState.LOST)
        for gpu in gpus:
            gpu.fault = message
        self.step.needs_pass = True
        return gpus

    def record_loss(self, host: HostHealth, pes: Sequence[int], message: str) -> None:
        """Put lost PEs and their GPUs into the status and the run's record."""
        self.losses.append({"host": host.name, "pes": list(pes), "message": message})
        self.step.log("lost", **self.losses[-1])
        for gpu in host.gpus:
            if gpu.device.pe in pes:
                self.step.log("gpu", gpu=gpu.id, state=GpuState.LOST.value, reason=message)

    def move(self, gpu: GpuHealth, state: GpuState, fault: str | None = None) -> None:
        if state is not gpu.state:
            transition([gpu], state)
            gpu.fault = fault
            self.step.needs_pass = True
            self.step.log("gpu", gpu=gpu.id, state=state.value, reason=gpu.reason)

    def set_silent(self, host: str, is_silent: bool) -> None:
        self.hosts[host].is_silent = is_silent
        self.step.needs_pass = True

    def observe_memory(self, host: HostHealth, reading: MemoryReading) -> None:
        self.step.needs_pass |= host.is_short and not reading.short
        host.memory = reading

    def limit_runners(self, host: HostHealth, limit: int) -> None:
        host.runner_limit, host.last_eviction = limit, self.step.now
        self._limited_hosts.append(host)

    def lift_runner_limits(self) -> None:
        while self._limited_hosts:
            self._limited_hosts.pop().runner_limit = None


def _state_by_policy(gpu: GpuHealth) -> GpuState:
    return GpuState.OCCUPIED if gpu.taken or gpu.too_full else GpuState.USABLE


def _why_taken(policy: str, reading: GpuReading, pool_is_on_it: bool) -> str | None:
    in_the_way = [
        process
        for process in reading.foreign
        if policy == "exclusive" or (policy == "no_own_process" and process.same_user)
    ]
    if in_the_way:
        return f"used by {_describe_holders(in_the_way)}; gpu_policy is {policy}"
    if reading.other_run and not pool_is_on_it and policy in LOCKING_POLICIES:
        return f"used by another run of yours; gpu_policy is {policy}"
    return None


def _why_too_full(gpu: GpuHealth, min_free_percent: float) -> str | None:
    policy, reading = gpu.device.policy, gpu.latest
    # Where NVML cannot name processes, memory in use is the only sign of them.
    goes_by_memory = policy == "free_memory" or (policy == "exclusive" and not reading.attributed)
    wanted = (gpu.size - gpu.desktop) * min_free_percent / 100
    if not goes_by_memory or gpu.room + gpu.caller >= wanted:
        return None
    return (
        f"only {gpu.room / gpu.size:.0%} free, used by {_describe_holders(reading.foreign)}; "
        f"gpu_policy is {policy}, min_free_percent is {min_free_percent:g}"
    )


def _describe_holders(foreign: Sequence[ForeignProcess]) -> str:
    def describe(process: ForeignProcess) -> str:
        owner = f" of {printable(process.user)}" if process.user else ""
        size = f" ({format_size(process.memory)})" if process.memory else ""
        return f"process {process.pid}{owner}{size}"

    return ", ".join(map(describe, foreign)) or "processes that NVML does not name"
