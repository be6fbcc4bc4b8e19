"""The owner of what keeps work off a GPU or a host, apart from the pool's own bookings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ...base.model.cluster import Cluster, Device, Host
from ...base.model.readings import ForeignProcess, GpuReading, MemoryReading
from ...base.text import format_size, printable
from ..messages import Commands
from .states import GpuState, transition

LOCKING_POLICIES = ("no_own_process", "exclusive")
FAULTS_TO_ACT_ON = 3
"""Failures in a row, of tasks that then succeed elsewhere, that put a GPU on probation."""

TaskId = tuple[int, int]


@dataclass(eq=False, slots=True)
class GpuHealth:
    device: Device
    state: GpuState = GpuState.USABLE
    fault: str | None = None
    """Why it is quarantined or lost."""
    latest: GpuReading = field(default_factory=GpuReading)
    room: int = 0
    """Bytes that the pool can have: those that are free, and those it holds already."""
    taken: str | None = None
    """Why other processes keep every task off the card."""
    too_full: str | None = None
    """Why the card is too full for a task that does not say how much memory it needs."""
    errors_in_a_row: int = 0
    suspects: set[TaskId] = field(default_factory=set)
    """Tasks that have failed here, and are being tried again, since the last success here."""
    confirmed_faults: int = 0
    """How many of those went on to succeed on another GPU."""
    blames_cuda: bool = False
    """Whether the last of them failed with an error that only a GPU gives."""
    on_probation_since: float | None = None
    """When that became enough. An outage of storage, say, looks the same, but is over by then."""
    last_exit: float = float("-inf")
    """When a runner last left it."""
    busy_seconds: float = 0

    def __post_init__(self) -> None:
        self.room = self.size

    @property
    def size(self) -> int:
        return self.device.gpu.memory if self.device.gpu else 0

    @property
    def is_quarantined(self) -> bool:
        return self.state is GpuState.QUARANTINED

    @property
    def is_lost(self) -> bool:
        return self.state is GpuState.LOST

    @property
    def is_broken(self) -> bool:
        """No request should wait for it."""
        return self.state is GpuState.QUARANTINED or self.state is GpuState.LOST

    @property
    def is_out_of_service(self) -> bool:
        """It takes no task, whatever its readings say."""
        return self.is_broken or self.state is GpuState.DRAINED

    @property
    def reason(self) -> str | None:
        return self.fault if self.is_out_of_service else self.taken or self.too_full

    def was_on_probation_at(self, time: float) -> bool:
        return self.on_probation_since is not None and self.on_probation_since <= time

    def admits(self, declares_memory: bool) -> bool:
        return self.state is GpuState.USABLE or (
            self.state is GpuState.OCCUPIED and declares_memory and not self.taken
        )


@dataclass(eq=False)
class HostHealth:
    memory: MemoryReading | None = None
    is_short: bool = False
    """Whether its real memory is nearly used up."""
    runner_limit: int | None = None
    """After it ran out of memory or descriptors: how many runners may work here at once."""
    last_eviction: float = float("-inf")
    is_silent: bool = False

    def has_room_for(self, runners: int) -> bool:
        """One runner is always allowed, or a shortage that is not ours would stop the run."""
        return runners <= 1 or (not self.is_short and runners <= (self.runner_limit or runners))


class Health:
    def __init__(self, cluster: Cluster, min_free_percent: float, out: Commands) -> None:
        self.gpus = {device.id: GpuHealth(device) for device in cluster.devices}
        self.hosts = {host.name: HostHealth() for host in cluster.hosts}
        self.revision = 0
        """Goes up with each change that may let a task start."""
        self.gpu_transitions = 0
        self.losses: list[dict[str, object]] = []
        self._min_free_percent = min_free_percent
        self._out = out
        self._limited_hosts: set[str] = set()

    def admits(self, devices: Iterable[str], declares_memory: bool) -> bool:
        for name in devices:  # noqa: SIM110  A generator would triple the cost, for every task.
            if not self.gpus[name].admits(declares_memory):
                return False
        return True

    def observe_gpu(self, gpu: GpuHealth, reading: GpuReading, pool_is_on_it: bool) -> None:
        gpu.latest = reading
        if reading.fault or (pool_is_on_it and not reading.attributed):
            return  # The other processes may be our own runners: the last verdict stands.
        room = gpu.size if reading.free is None else min(gpu.size, reading.free + reading.own)
        taken = _why_taken(gpu.device.policy, reading, pool_is_on_it)
        self.revision += room > gpu.room or bool(gpu.taken and not taken)
        gpu.room, gpu.taken = room, taken
        gpu.too_full = _why_too_full(gpu, self._min_free_percent)
        if not gpu.is_out_of_service:
            self._move(gpu, _state_by_policy(gpu))

    def drain(self, gpu: GpuHealth) -> None:
        if not gpu.is_broken:
            self._move(gpu, GpuState.DRAINED)

    def quarantine(self, gpu: GpuHealth, fault: str) -> None:
        gpu.fault, name = fault, gpu.device.id
        self._out.notices.append(
            f"GPU {name} is quarantined: {fault}. `charm-gpusched resume {name}` tries it again."
        )
        self._move(gpu, GpuState.QUARANTINED)

    def resume(self, gpu: GpuHealth) -> None:
        gpu.fault = None
        _clear_faults(gpu)
        self._move(gpu, _state_by_policy(gpu))

    def lose(self, host: Host, pes: Sequence[int], what: str) -> list[GpuHealth]:
        """Gives the GPUs of these PEs."""
        gpus = [self.gpus[device.id] for device in host.devices if device.pe in pes]
        self.losses.append({"host": host.name, "pes": list(pes), "message": what})
        self._out.log.append({"event": "lost", **self.losses[-1]})
        for gpu in gpus:
            gpu.fault = what
            self._move(gpu, GpuState.LOST)
        self.revision += 1
        self.gpu_transitions += 1  # A reservation may also rest on a worker that has no GPU.
        return gpus

    def note_silence(self, host: str, is_silent: bool) -> None:
        self.hosts[host].is_silent = is_silent
        self.revision += 1

    def note_work(self, devices: Iterable[str], seconds: float, succeeded: bool) -> None:
        for name in devices:
            gpu = self.gpus[name]
            gpu.busy_seconds += seconds
            if succeeded and (gpu.errors_in_a_row or gpu.suspects or gpu.confirmed_faults):
                _clear_faults(gpu)

    def note_error(self, gpu: GpuHealth) -> None:
        gpu.errors_in_a_row += 1

    def note_failure_elsewhere(self, gpu: GpuHealth) -> None:
        """A task that raised here has raised on another GPU too, so the items are at fault."""
        gpu.errors_in_a_row = 0

    def suspect(self, gpu: GpuHealth, task: TaskId, blames_cuda: bool) -> None:
        gpu.suspects.add(task)
        gpu.blames_cuda = blames_cuda

    def note_success_elsewhere(self, gpu: GpuHealth, task: TaskId, now: float) -> bool:
        """Count it against this GPU if the task failed here. True if that leaves no doubt."""
        gpu.confirmed_faults += task in gpu.suspects
        gpu.suspects.discard(task)
        if gpu.confirmed_faults >= FAULTS_TO_ACT_ON and gpu.on_probation_since is None:
            gpu.on_probation_since = now
        return gpu.on_probation_since is not None and gpu.blames_cuda

    def note_exit(self, devices: Iterable[str], now: float) -> None:
        for name in devices:
            self.gpus[name].last_exit = now

    def observe_memory(self, host: str, reading: MemoryReading) -> None:
        self.revision += self.hosts[host].is_short and not reading.short
        self.hosts[host].memory, self.hosts[host].is_short = reading, reading.short

    def limit_runners(self, host: str, limit: int, now: float) -> None:
        self.hosts[host].runner_limit, self.hosts[host].last_eviction = limit, now
        self._limited_hosts.add(host)

    def lift_runner_limits(self) -> None:
        while self._limited_hosts:
            self.hosts[self._limited_hosts.pop()].runner_limit = None
            self.revision += 1

    def _move(self, gpu: GpuHealth, state: GpuState) -> None:
        if state is not gpu.state:
            transition(gpu, state)
            self.revision += 1
            self.gpu_transitions += 1
            entry = {"event": "gpu", "gpu": gpu.device.id, "state": state.value}
            self._out.log.append({**entry, "reason": gpu.reason})


def _clear_faults(gpu: GpuHealth) -> None:
    gpu.suspects.clear()
    gpu.confirmed_faults = gpu.errors_in_a_row = 0
    gpu.on_probation_since = None


def _state_by_policy(gpu: GpuHealth) -> GpuState:
    return GpuState.OCCUPIED if gpu.taken or gpu.too_full else GpuState.USABLE


def _why_taken(policy: str, reading: GpuReading, pool_is_on_it: bool) -> str | None:
    in_the_way = [
        process
        for process in reading.foreign
        if policy == "exclusive" or (policy == "no_own_process" and process.same_user)
    ]
    if in_the_way:
        return f"used by {_holders(in_the_way)}; gpu_policy is {policy}"
    if reading.other_run and not pool_is_on_it and policy in LOCKING_POLICIES:
        return f"used by another run of yours; gpu_policy is {policy}"
    return None


def _why_too_full(gpu: GpuHealth, min_free_percent: float) -> str | None:
    policy, reading = gpu.device.policy, gpu.latest
    # Where NVML cannot name processes, memory in use is the only sign of them.
    goes_by_memory = policy == "free_memory" or (policy == "exclusive" and not reading.attributed)
    # A desktop never leaves. More than a quarter of the card is somebody's rendering job.
    attainable = gpu.size - min(reading.graphics, gpu.size // 4)
    if not goes_by_memory or gpu.room >= attainable * min_free_percent / 100:
        return None
    return (
        f"only {gpu.room / gpu.size:.0%} free, used by {_holders(reading.foreign)}; "
        f"gpu_policy is {policy}, min_free_percent is {min_free_percent:g}"
    )


def _holders(foreign: Sequence[ForeignProcess]) -> str:
    def describe(process: ForeignProcess) -> str:
        owner = f" of {printable(process.user)}" if process.user else ""
        size = f" ({format_size(process.memory)})" if process.memory else ""
        return f"process {process.pid}{owner}{size}"

    return ", ".join(map(describe, foreign)) or "processes that NVML does not name"
