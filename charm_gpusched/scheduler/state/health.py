"""Owns what keeps work off a GPU or a host: other users, drains, faults and lack of memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...base.model.cluster import Cluster, Device, Host
from ...base.model.readings import ForeignProcess, GpuReading, MemoryReading
from ...base.text import format_size, printable
from .states import GpuState, transition
from .step import EngineStep

LOCKING_POLICIES = ("no_own_process", "exclusive")
NOTICEABLE = 0.05
"""The part of a card that somebody must hold to be blamed for a lack of memory."""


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
    on_probation_since: float = float("inf")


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
    last_exit: float = float("-inf")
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


@dataclass(eq=False)
class HostHealth:
    memory: MemoryReading | None = None
    runner_limit: int | None = None
    """The most runners that may work here, after the host ran out of memory or descriptors."""
    last_eviction: float = float("-inf")
    is_silent: bool = False

    @property
    def is_short(self) -> bool:
        """True if its real memory is nearly used up."""
        return self.memory is not None and self.memory.short

    def has_room_for(self, runners: int) -> bool:
        # One runner is always allowed, or a shortage that is not ours would stop the run.
        return runners <= 1 or (not self.is_short and runners <= (self.runner_limit or runners))


class Health:
    def __init__(self, cluster: Cluster, min_free_percent: float, step: EngineStep) -> None:
        self.gpus: dict[str, GpuHealth] = {}
        self.hosts: dict[str, HostHealth] = {}
        self.gpu_changes = 0
        self.used_by_other_runs: frozenset[str] = frozenset()
        """The GPUs on which the same user has another run, as far as the pool can tell."""
        self.losses: list[dict[str, object]] = []
        self.past_seconds = self.past_busy_seconds = 0.0
        """The time for which the GPUs that have left were the pool's, and its part in tasks."""
        self._min_free_percent = min_free_percent
        self._step = step
        self._limited_hosts: set[str] = set()
        for host in cluster.hosts:
            self.add(host)

    def add(self, host: Host) -> None:
        self.hosts[host.name] = HostHealth()
        self.gpus |= {each.id: GpuHealth(each, joined=self._step.now) for each in host.devices}

    def forget(self, host: Host) -> None:
        del self.hosts[host.name]
        self._limited_hosts.discard(host.name)
        for device in host.devices:
            gpu = self.gpus.pop(device.id)
            self.past_seconds += self._step.now - gpu.joined
            self.past_busy_seconds += min(gpu.busy_seconds, self._step.now - gpu.joined)
            self.used_by_other_runs -= {device.id}

    def observe_gpu(self, gpu: GpuHealth, reading: GpuReading, pool_is_on_it: bool) -> None:
        """Decide by `gpu_policy` whether other processes now keep tasks off this GPU."""
        gpu.latest = reading
        if not pool_is_on_it and reading.other_run != (gpu.device.id in self.used_by_other_runs):
            self.used_by_other_runs ^= {gpu.device.id}  # Our own runners hold the lock too.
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
        self._step.needs_pass |= room > gpu.room or bool(gpu.taken and not taken)
        gpu.room, gpu.taken = room, taken
        gpu.too_full = _why_too_full(gpu, self._min_free_percent)
        if not gpu.is_out_of_service:
            self.move(gpu, _state_by_policy(gpu))

    def resume(self, gpu: GpuHealth) -> None:
        gpu.evidence = FaultEvidence()
        self.move(gpu, _state_by_policy(gpu))

    def lose(self, host: Host, pes: Sequence[int], message: str) -> list[GpuHealth]:
        """Take the GPUs of these PEs out of service for good, and return them."""
        gpus = [self.gpus[device.id] for device in host.devices if device.pe in pes]
        transition(gpus, GpuState.LOST)
        for gpu in gpus:
            gpu.fault = message
        self._step.needs_pass = True
        self.gpu_changes += 1  # A reservation may also rest on a worker that has no GPU.
        return gpus

    def record_loss(self, host: Host, pes: Sequence[int], message: str) -> None:
        """Put lost PEs and their GPUs into the status and the run's record."""
        self.losses.append({"host": host.name, "pes": list(pes), "message": message})
        self._step.out.log.append({"event": "lost", **self.losses[-1]})
        self._step.out.log += (
            {"event": "gpu", "gpu": device.id, "state": GpuState.LOST.value, "reason": message}
            for device in host.devices
            if device.pe in pes
        )

    def move(self, gpu: GpuHealth, state: GpuState, fault: str | None = None) -> None:
        if state is not gpu.state:
            transition([gpu], state)
            gpu.fault = fault
            self._step.needs_pass = True
            self.gpu_changes += 1
            entry = {"event": "gpu", "gpu": gpu.device.id, "state": state.value}
            self._step.out.log.append({**entry, "reason": gpu.reason})

    def set_silent(self, host: str, is_silent: bool) -> None:
        self.hosts[host].is_silent = is_silent
        self._step.needs_pass = True

    def observe_memory(self, host: str, reading: MemoryReading) -> None:
        self._step.needs_pass |= self.hosts[host].is_short and not reading.short
        self.hosts[host].memory = reading

    def limit_runners(self, host: str, limit: int) -> None:
        self.hosts[host].runner_limit, self.hosts[host].last_eviction = limit, self._step.now
        self._limited_hosts.add(host)

    def lift_runner_limits(self) -> None:
        while self._limited_hosts:
            self.hosts[self._limited_hosts.pop()].runner_limit = None
            self._step.needs_pass = True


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
