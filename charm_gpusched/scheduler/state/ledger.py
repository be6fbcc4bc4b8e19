"""Books what is free on each host, and checks whether a bundle (one process's needs) fits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import combinations
from math import ceil
from typing import NamedTuple

from ...base.model.cluster import Host, names_device, names_host
from ..resources import WHOLE, Resources, units
from .health import GpuHealth, Health, HostHealth
from .step import EngineStep


class RetryHints(NamedTuple):
    """What a retry wants on top of the task's request."""

    avoid_gpus: frozenset[GpuHealth] = frozenset()
    """The GPUs on which the task has failed."""
    whole_card: bool = False
    card_size: int = 0
    free_bytes: int = 0
    """Bytes of the card that other users must have left free."""
    fresh_runner: bool = False
    unbatched: bool = False
    hosts_failing_setup: frozenset[str] = frozenset()
    """Hosts on which the job's setup keeps failing. Dispatch sets this, and a retry must not."""
    beside_caller: bool = False
    """True to count the caller's GPU memory in a ledger that is `at_best`."""
    until: float = 0
    """The time until which its host must stay. Infinity asks for a SLURM job that is fresh."""


NO_HINTS = RetryHints()


class Grant(NamedTuple):
    """The resources that one runner holds."""

    host: HostHealth
    gpus: tuple[GpuHealth, ...]
    share: int
    """Its part of each of the GPUs, out of `WHOLE`."""
    gpu_bytes: int
    cpu_units: int
    host_bytes: int
    cores: tuple[int, ...]
    threads: int


class Lack(Enum):
    """The reason why a bundle does not fit on a host. Each value completes "waits for"."""

    GPUS = "a free GPU"
    CPUS = "free CPUs"
    MEMORY = "free memory in the host's budget"
    REAL_MEMORY = "the host's real memory, which is short"
    ROOM = "room for another runner on the host"
    SETUP = "a host that is not left out"
    WORKERS = "a worker PE"
    TIME = "a SLURM job with enough time left"
    ANSWER = "an answer from a host that has fallen silent"


@dataclass(slots=True)
class Booked:
    """The sum of the grants on one host."""

    runners: int = 0
    cpu_units: int = 0
    host_bytes: int = 0
    shares: defaultdict[GpuHealth, int] = field(default_factory=lambda: defaultdict(int))
    gpu_bytes: defaultdict[GpuHealth, int] = field(default_factory=lambda: defaultdict(int))
    core_load: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    """The number of runners on each core."""


class Ledger:
    """A new ledger is empty, so it says what will fit once the pool's tasks have ended.

    `at_best`, it ignores drains and other users too, and says what can ever fit.
    """

    is_live = False

    def __init__(self, health: Health, at_best: bool = False) -> None:
        self.health = health
        self.booked: defaultdict[HostHealth, Booked] = defaultdict(Booked)
        self._at_best = at_best

    def candidates(self, bundle: Resources) -> Iterable[HostHealth]:
        """Return the hosts that are worth asking, in order."""
        return self.health.hosts.values()

    def fit(
        self,
        host: HostHealth,
        bundle: Resources,
        hints: RetryHints = NO_HINTS,
        preferred: Sequence[GpuHealth] = (),
    ) -> Grant | Lack:
        """Return the grant that this host could give now, or what it lacks. Nothing is booked."""
        booked, cpu_units, host_bytes = self.booked[host], bundle.cpu_units, bundle.host_bytes
        if not host.workers or not (host.term.is_open or self._at_best):
            return Lack.WORKERS
        if hints.until > host.term.ends_at and not host.term.is_fresh(self.health.step.now):
            return Lack.TIME
        if self.is_live and host.is_silent:
            return Lack.ANSWER
        if host.name in hints.hosts_failing_setup:
            return Lack.SETUP
        gpus = self._choose_gpus(host, bundle, hints, preferred)
        if gpus is None:
            return Lack.GPUS
        if cpu_units and cpu_units + booked.cpu_units > units(host.bound.cpus):
            return Lack.CPUS
        if host_bytes and host_bytes + booked.host_bytes > host.bound.memory:
            return Lack.MEMORY
        if self.is_live and not host.has_room_for(booked.runners + 1):
            return Lack.REAL_MEMORY if host.is_short else Lack.ROOM
        share = _share(gpus[0], bundle, hints) if gpus else 0
        cores, threads = _choose_cores(host, booked, cpu_units, gpus, share)
        return Grant(host, gpus, share, bundle.gpu_bytes, cpu_units, host_bytes, cores, threads)

    def change(self, grants: Iterable[Grant], sign: int) -> None:
        """Take (1) or release (-1) these grants' amounts."""
        for grant in grants:
            booked = self.booked[grant.host]
            booked.cpu_units += sign * grant.cpu_units
            booked.host_bytes += sign * grant.host_bytes
            for core in grant.cores:
                booked.core_load[core] += sign
            for gpu in grant.gpus:
                booked.shares[gpu] += sign * grant.share
                booked.gpu_bytes[gpu] += sign * grant.gpu_bytes

    def _choose_gpus(
        self, host: HostHealth, bundle: Resources, hints: RetryHints, preferred: Sequence[GpuHealth]
    ) -> tuple[GpuHealth, ...] | None:
        booked, count, pinned = self.booked[host], bundle.cards, host.gpus
        if bundle.device is not None:
            pinned = [gpu for gpu in host.gpus if names_device(str(bundle.device), gpu.device)]
            if not pinned and not names_host(str(bundle.device), host.name):
                return None
        if not count:
            return ()
        best = [*preferred, *sorted(host.gpus, key=booked.shares.__getitem__)]
        fitting = (gpu for gpu in best if self._takes(gpu, booked, bundle, hints))
        if count == 1:
            return next(((gpu,) for gpu in fitting if gpu in pinned), None)
        free = list(dict.fromkeys(fitting))
        sets = [_best_connected(lead, free, count) for lead in free if lead in pinned]
        return max((s for s in sets if len(s) == count), key=_connectedness, default=None)

    def _takes(self, gpu: GpuHealth, booked: Booked, bundle: Resources, hints: RetryHints) -> bool:
        if booked.shares[gpu] + _share(gpu, bundle, hints) > WHOLE or gpu in hints.avoid_gpus:
            return False
        if gpu.device.gpu is None and bundle.needs_real_gpu:
            return False
        if gpu.is_broken if self._at_best else not gpu.admits(bool(bundle.gpu_memory)):
            return False
        room = gpu.size if self._at_best else gpu.room
        if hints.beside_caller and gpu.caller and (room := room - gpu.caller) <= 0:
            return False
        return (
            (not bundle.gpu_memory or bundle.gpu_bytes + booked.gpu_bytes[gpu] <= room)
            and hints.card_size <= gpu.size
            and hints.free_bytes <= room
        )


class LiveLedger(Ledger):
    """The real bookings, which say whether a request fits now."""

    is_live = True

    def __init__(self, health: Health) -> None:
        super().__init__(health)
        # Both are in turn order, the host that was used longest ago first.
        self._all_hosts: dict[HostHealth, None] = {}
        self._hosts_with_free_gpus: dict[HostHealth, None] = {}
        for host in health.hosts.values():
            self.add(host)

    @classmethod
    def of(cls, hosts: Iterable[Host]) -> "LiveLedger":
        """Return the ledger of a pool that has only these hosts, all of them idle and healthy."""
        return cls(Health(hosts, 0, EngineStep(0)))

    def add(self, host: HostHealth) -> None:
        self._all_hosts[host] = None
        if sum(self.booked[host].shares.values()) < WHOLE * len(host.gpus):
            self._hosts_with_free_gpus[host] = None

    def forget(self, host: HostHealth) -> None:
        del self.booked[host], self._all_hosts[host]
        self._hosts_with_free_gpus.pop(host, None)

    def candidates(self, bundle: Resources) -> Iterable[HostHealth]:
        # Leaving out full hosts keeps a large cluster cheap.
        return self._hosts_with_free_gpus if bundle.cards else self._all_hosts

    def has_free(self, grant: Grant) -> bool:
        """Return True if these very amounts are unbooked."""
        booked, budget = self.booked[grant.host], grant.host.bound
        return (
            grant.cpu_units + booked.cpu_units <= units(budget.cpus)
            and grant.host_bytes + booked.host_bytes <= budget.memory
            and all(grant.share + booked.shares[gpu] <= WHOLE for gpu in grant.gpus)
        )

    def book(self, grant: Grant, sign: int) -> None:
        """Take (1) or free (-1) the resources of a runner."""
        self.change([grant], sign)
        self.booked[grant.host].runners += sign
        if sign > 0:
            del self._all_hosts[grant.host]
            self._hosts_with_free_gpus.pop(grant.host, None)
        self.add(grant.host)


def _share(gpu: GpuHealth, bundle: Resources, hints: RetryHints) -> int:
    card = gpu.device.gpu
    if card is None or card.exclusive_process or hints.whole_card:
        return WHOLE
    return bundle.share_of(card.memory)


def _link_quality(one: GpuHealth, other: GpuHealth) -> int:
    assert one.device.gpu and other.device.gpu
    return one.device.gpu.links.get(other.device.gpu.uuid, 0)


def _best_connected(lead: GpuHealth, free: list[GpuHealth], count: int) -> tuple[GpuHealth, ...]:
    """Grow a set from one card, always by the best-connected one that the lead's PE can see."""
    # CUDA gives a process a single MIG slice, so slices cannot be combined.
    others = [
        gpu
        for gpu in free
        if (card := gpu.device.gpu) and card.slice is None and card.uuid in lead.device.cuda_names
    ]
    if lead not in others:
        return ()
    chosen = [others.pop(others.index(lead))]
    while others and len(chosen) < count:
        chosen.append(max(others, key=lambda gpu: sum(_link_quality(gpu, had) for had in chosen)))
        others.remove(chosen[-1])
    return tuple(chosen)


def _connectedness(gpus: tuple[GpuHealth, ...]) -> tuple[int, int]:
    links = [_link_quality(one, other) for one, other in combinations(gpus, 2)]
    return min(links), sum(links)


def _choose_cores(
    host: HostHealth, booked: Booked, cpu_units: int, gpus: tuple[GpuHealth, ...], share: int
) -> tuple[tuple[int, ...], int]:
    """Return the cores that a runner may use, and how many threads it should start."""
    own = {core for gpu in gpus for core in gpu.device.cores}
    if not cpu_units:
        fair = host.bound.cpus * len(gpus) / len(host.gpus)
        return tuple(sorted(own)), max(1, int(min(len(own), fair) * share / WHOLE))
    near = {core for gpu in gpus if gpu.device.gpu for core in gpu.device.gpu.near_cores}
    load, wanted = booked.core_load, cpu_units / WHOLE
    best = sorted(host.bound.cores, key=lambda c: (load[c], c not in own, c not in near))
    return tuple(sorted(best[: ceil(wanted)])), max(1, int(wanted))
