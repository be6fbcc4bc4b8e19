"""Books what is free on each host, and checks whether a bundle (one process's needs) fits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import combinations, islice
from math import ceil, inf
from typing import NamedTuple

from ...base.model.cluster import Cluster, Device, Host, names_device, names_host
from ..resources import WHOLE, Resources, units
from .health import GpuHealth, HostHealth


class RetryHints(NamedTuple):
    """What a retry wants on top of the task's request."""

    avoid_gpus: frozenset[str] = frozenset()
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

    host: str
    devices: tuple[Device, ...]
    share: int
    """Its part of each of the devices, out of `WHOLE`."""
    gpu_bytes: int
    cpu_units: int
    host_bytes: int
    cores: tuple[int, ...]
    threads: int

    @property
    def device_ids(self) -> tuple[str, ...]:
        return tuple([device.id for device in self.devices])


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


@dataclass(eq=False)
class DeviceAccount:
    """What is booked of one device: a whole card, a MIG slice or a CPU worker."""

    device: Device
    health: GpuHealth
    free_share: int = WHOLE
    booked_bytes: int = 0


@dataclass(eq=False)
class HostAccount:
    host: Host
    health: HostHealth
    cards: list[DeviceAccount]
    workers: list[int]
    """The worker PEs that are not lost."""
    free_cpu_units: int
    free_bytes: int
    core_load: dict[int, int]
    """The number of runners on each core."""
    allocation: int
    """The number of the allocation that brought it, or 0."""
    runners: int = 0
    """The number of runners that hold resources here."""
    ends_at: float = inf
    """The time at which its SLURM job reaches its limit."""
    is_fresh: bool = True
    """True while it takes tasks of any length, as no other job would give them much longer."""

    @property
    def free_share(self) -> int:
        return sum(card.free_share for card in self.cards)

    def has_time_until(self, time: float) -> bool:
        return self.is_fresh or time <= self.ends_at


class Ledger:
    """The accounts of all hosts and cards.

    Without `gpus` and `hosts`, all count as healthy. `at_best` ignores drains and other users.
    """

    def __init__(
        self,
        cluster: Cluster,
        gpus: dict[str, GpuHealth] | None = None,
        hosts: dict[str, HostHealth] | None = None,
        at_best: bool = False,
    ) -> None:
        self._at_best = at_best
        self._gpu_health, self._host_health = gpus, hosts
        self.cards: dict[str, DeviceAccount] = {}
        self.hosts: dict[str, HostAccount] = {}
        # Both are in turn order, the host that was used longest ago first.
        self._all_hosts: dict[str, HostAccount] = {}
        self._hosts_with_free_cards: dict[str, HostAccount] = {}
        for host in cluster.hosts:
            self.add(host)

    def add(self, host: Host, allocation: int = 0) -> None:
        gpus, hosts = self._gpu_health, self._host_health
        cards = [DeviceAccount(d, gpus[d.id] if gpus else GpuHealth(d)) for d in host.devices]
        self.cards |= {card.device.id: card for card in cards}
        self.hosts[host.name] = self._all_hosts[host.name] = account = HostAccount(
            host,
            hosts[host.name] if hosts else HostHealth(),
            cards,
            list(host.worker_pes),
            units(host.cpus),
            host.memory,
            dict.fromkeys(host.cores, 0),
            allocation,
        )
        if cards:
            self._hosts_with_free_cards[host.name] = account

    def forget(self, host: Host) -> None:
        del self.hosts[host.name], self._all_hosts[host.name]
        self._hosts_with_free_cards.pop(host.name, None)
        for device in host.devices:
            del self.cards[device.id]

    def candidates(self, bundle: Resources) -> Iterable[HostAccount]:
        """Return the hosts worth asking. Leaving out full ones keeps a large cluster cheap."""
        return (self._hosts_with_free_cards if bundle.cards else self._all_hosts).values()

    def fit(
        self,
        account: HostAccount,
        bundle: Resources,
        hints: RetryHints = NO_HINTS,
        preferred: Sequence[str] = (),
    ) -> Grant | Lack:
        """Return the grant that this host could give now, or what it lacks. Nothing is booked."""
        host = account.host
        if not account.workers:
            return Lack.WORKERS
        if hints.until and not account.has_time_until(hints.until):
            return Lack.TIME
        if account.health.is_silent:
            return Lack.ANSWER
        if host.name in hints.hosts_failing_setup:
            return Lack.SETUP
        cards = self._choose_cards(account, bundle, hints, preferred)
        if cards is None:
            return Lack.GPUS
        if bundle.cpu_units > max(0, account.free_cpu_units):
            return Lack.CPUS
        if bundle.host_bytes > max(0, account.free_bytes):
            return Lack.MEMORY
        if not account.health.has_room_for(account.runners + 1):
            return Lack.REAL_MEMORY if account.health.is_short else Lack.ROOM
        share = _share(cards[0], bundle, hints) if cards else 0
        devices = tuple([card.device for card in cards])
        return Grant(
            host.name,
            devices,
            share,
            bundle.gpu_bytes,
            bundle.cpu_units,
            bundle.host_bytes,
            *_choose_cores(account, bundle, devices, share),
        )

    def has_free(self, grant: Grant) -> bool:
        """Return True if these very amounts are unbooked."""
        account = self.hosts[grant.host]
        return (
            grant.cpu_units <= account.free_cpu_units
            and grant.host_bytes <= account.free_bytes
            and all(self.cards[d.id].free_share >= grant.share for d in grant.devices)
        )

    def take(self, grant: Grant) -> None:
        self.change(grant, 1)

    def release(self, grant: Grant) -> None:
        self.change(grant, -1)

    def change(self, grant: Grant, sign: int) -> None:
        account = self.hosts[grant.host]
        account.free_cpu_units -= sign * grant.cpu_units
        account.free_bytes -= sign * grant.host_bytes
        for core in grant.cores:
            account.core_load[core] += sign
        for device in grant.devices:
            card = self.cards[device.id]
            card.free_share -= sign * grant.share
            card.booked_bytes += sign * grant.gpu_bytes
        if sign > 0:
            self._all_hosts[grant.host] = self._all_hosts.pop(grant.host)
            self._hosts_with_free_cards.pop(grant.host, None)
        if any(card.free_share > 0 for card in account.cards):
            self._hosts_with_free_cards[grant.host] = account

    def _choose_cards(
        self, account: HostAccount, bundle: Resources, hints: RetryHints, preferred: Sequence[str]
    ) -> list[DeviceAccount] | None:
        pin = None if bundle.device is None else str(bundle.device)
        pinned = [c for c in account.cards if pin is None or names_device(pin, c.device)]
        if not bundle.cards:
            return [] if pin is None or pinned or names_host(pin, account.host.name) else None
        pool = pinned if bundle.cards == 1 else account.cards
        best = sorted(pool, key=lambda card: (card.device.id not in preferred, -card.free_share))
        fitting = (card for card in best if self._card_takes(card, bundle, hints))
        if bundle.cards == 1:
            return list(islice(fitting, 1)) or None
        free = list(fitting)
        sets = [_best_connected(lead, free, bundle.cards) for lead in free if lead in pinned]
        return max((s for s in sets if len(s) == bundle.cards), key=_connectedness, default=None)

    def _card_takes(self, card: DeviceAccount, bundle: Resources, hints: RetryHints) -> bool:
        health = card.health
        if card.free_share <= 0 or health.is_broken or card.device.id in hints.avoid_gpus:
            return False
        if card.device.gpu is None and bundle.needs_real_gpu:
            return False
        if not self._at_best and not health.admits(bool(bundle.gpu_bytes)):
            return False
        room = health.size if self._at_best else health.room
        if hints.beside_caller and health.caller and (room := room - health.caller) <= 0:
            return False
        return (
            _share(card, bundle, hints) <= card.free_share
            and (not bundle.gpu_bytes or bundle.gpu_bytes + card.booked_bytes <= room)
            and hints.card_size <= health.size
            and hints.free_bytes <= room
        )


def _share(card: DeviceAccount, bundle: Resources, hints: RetryHints) -> int:
    gpu = card.device.gpu
    if gpu is None or gpu.exclusive_process or hints.whole_card:
        return WHOLE
    return bundle.share_of(gpu.memory)


def _link_quality(one: DeviceAccount, other: DeviceAccount) -> int:
    assert one.device.gpu and other.device.gpu
    return one.device.gpu.links.get(other.device.gpu.uuid, 0)


def _best_connected(
    lead: DeviceAccount, free: list[DeviceAccount], count: int
) -> list[DeviceAccount]:
    """Grow a set from one card, always by the best-connected one that the lead's PE can see."""
    # CUDA gives a process a single MIG slice, so slices cannot be combined.
    others = [
        card
        for card in free
        if card.device.gpu
        and card.device.gpu.slice is None
        and card.device.gpu.uuid in lead.device.cuda_names
    ]
    if lead not in others:
        return []
    chosen = [others.pop(others.index(lead))]
    while others and len(chosen) < count:
        chosen.append(
            max(others, key=lambda card: sum(_link_quality(card, have) for have in chosen))
        )
        others.remove(chosen[-1])
    return chosen


def _connectedness(cards: list[DeviceAccount]) -> tuple[int, int]:
    links = [_link_quality(one, other) for one, other in combinations(cards, 2)]
    return min(links), sum(links)


def _choose_cores(
    account: HostAccount, bundle: Resources, devices: tuple[Device, ...], share: int
) -> tuple[tuple[int, ...], int]:
    """Return the cores that a runner may use, and how many threads it should start."""
    own = {core for device in devices for core in device.cores}
    if not bundle.cpu_units:
        fair = account.host.cpus * len(devices) / len(account.cards)
        return tuple(sorted(own)), max(1, int(min(len(own), fair) * share / WHOLE))
    near = {core for device in devices if device.gpu for core in device.gpu.near_cores}
    load = account.core_load
    best = sorted(load, key=lambda core: (load[core], core not in own, core not in near))
    wanted = bundle.cpu_units / WHOLE
    return tuple(sorted(best[: ceil(wanted)])), max(1, int(wanted))
