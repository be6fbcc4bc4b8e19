"""Describes the hosts: first as each PE reports them, then as the pool will use them."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Gpu:
    """A whole card or a MIG slice, as NVML describes it."""

    index: int
    uuid: str
    name: str = ""
    memory: int = 0
    """Bytes that programs can have: the total less the driver's reserve."""
    bus_id: str = ""
    exclusive_process: bool = False
    near_cores: frozenset[int] = frozenset()
    """The CPUs of the card's NUMA node."""
    links: Mapping[str, int] = field(default_factory=dict)
    """A score for the link to each other card, by UUID. Higher is better."""
    slice: int | None = None
    """A MIG slice's number on its card."""
    aliases: tuple[str, ...] = ()
    """Other names of a slice in CUDA_VISIBLE_DEVICES: its card's UUID, and the pre-R470 form."""
    fault: str | None = None
    """The reason why it cannot be used, or None if it works."""

    @property
    def label(self) -> str:
        return str(self.index) if self.slice is None else f"{self.index}/{self.slice}"


@dataclass(frozen=True)
class CpuPlace:
    """The socket and the core to which a CPU belongs."""

    socket: int
    core: int
    """The lowest number among the CPUs that are hyperthreads of the same core."""


@dataclass(frozen=True)
class Survey:
    """A host, as one of its processes sees it."""

    pe: int
    host: str
    gpus: tuple[Gpu, ...] = ()
    """Every GPU that NVML lists, visible or not."""
    driver_fault: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    """The CUDA_* and SLURM* variables."""
    cores: frozenset[int] = frozenset()
    cpus: float = 1
    """The number of CPUs that the cgroup and SLURM allow, which may be fewer than `cores`."""
    memory: int = 0
    cuda_initialised: bool = False
    slurm_job_left_behind: str | None = None
    """The SLURM job that charmrun runs in, where ssh has dropped that job's variables."""
    cpu_places: Mapping[int, CpuPlace] = field(default_factory=dict)
    """The place of each of `cores`, as far as that is known."""
    granted_gpus: int | None = None
    """The number of GPUs that SLURM granted the job on all its nodes, if the launcher has asked."""


@dataclass(frozen=True)
class Device:
    """A worker PE with its GPU. Where there is no GPU at all, `gpu` is None: a CPU worker."""

    id: str
    host: str
    pe: int
    gpu: Gpu | None
    cores: tuple[int, ...] = ()
    """Its share of the host's cores."""
    cuda_names: Mapping[str, str] = field(default_factory=dict)
    """The name in CUDA_VISIBLE_DEVICES of each GPU that this PE may use, by UUID."""
    policy: str = "any"
    cuda_initialised: bool = False


@dataclass(frozen=True)
class Host:
    """A machine's PEs, and what the pool may use there."""

    name: str
    agent_pe: int
    worker_pes: tuple[int, ...]
    """Every PE but the agent. Surplus ones, which have no GPU, supervise tasks that need none."""
    devices: tuple[Device, ...]
    cores: tuple[int, ...]
    cpus: float
    memory: int

    @property
    def pes(self) -> tuple[int, ...]:
        return self.agent_pe, *self.worker_pes


@dataclass(frozen=True)
class Cluster:
    hosts: tuple[Host, ...]

    @property
    def devices(self) -> list[Device]:
        return [device for host in self.hosts for device in host.devices]

    def host_of(self, pe: int) -> Host:
        return next(host for host in self.hosts if pe in host.pes)


def host_in_job(node: str, slurm_job: str) -> str:
    """Name one job's share of a node. To the pool, each such share is a host of its own."""
    return f"{node}@{slurm_job}"


def node_of(host: str) -> str:
    """Return the name of the machine that a host is, or is a share of."""
    return host.partition("@")[0]


def names_gpu(name: str, host: str, gpu: Gpu) -> bool:
    """Return True if a user's word means this GPU: `host:index`, an index, a UUID, or the host."""
    name = name.strip().lower()
    if name.startswith(("gpu-", "mig-")) and any(
        uuid.lower().startswith(name) for uuid in (gpu.uuid, *gpu.aliases)
    ):
        return True
    where, colon, label = name.rpartition(":")
    if label in (gpu.label, str(gpu.index)):
        return not colon or names_host(where, host)
    return names_host(name, host)


def names_host(name: str, host: str) -> bool:
    """Return True if a user's word is this host's name, with or without the domain.

    In a pool with allocations a host is `node@job`, and the user may leave out the job too.
    """
    name, _, named_job = name.lower().partition("@")
    host, _, job = host.lower().partition("@")
    is_node = name == host or name == host.partition(".")[0] or name.partition(".")[0] == host
    return is_node and named_job in ("", job)


def names_device(name: str, device: Device) -> bool:
    if device.gpu is not None:
        return names_gpu(name, device.host, device.gpu)
    return name.lower() == device.id.lower() or names_host(name, device.host)
