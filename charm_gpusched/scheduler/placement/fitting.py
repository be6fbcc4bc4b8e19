"""Finds hosts for a request, or says why there are none."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from ...base.model.cluster import Host, names_device, names_host
from ...base.text import counted, first_few, format_size
from ..resources import WHOLE, PlacementGroup, Request, Resources, units
from ..state.health import GpuHealth, HostHealth, Term
from ..state.ledger import NO_HINTS, Grant, Lack, Ledger, LiveLedger, RetryHints
from ..state.states import GpuState

_MOST_BACKTRACKS = 500
"""Packing is hard in general, so the search for a group gives up after backtracking this often."""
_MOST_GPUS_NAMED = 8


def place(
    ledger: Ledger, request: Request, hints: RetryHints = NO_HINTS, like: Ledger | None = None
) -> list[Grant] | None:
    """Return a grant for each bundle of the request, or None. Nothing is booked.

    With `like`, the hosts and cards that are freest in that other ledger are tried first.
    """
    if isinstance(request, Resources):
        freest = _freest_first(like, like.candidates(request)) if like else ()
        for host in chain(freest, ledger.candidates(request)):
            preferred = _preferred(ledger, like, host) if like else ()
            if isinstance(grant := ledger.fit(host, request, hints, preferred), Grant):
                return [grant]
        return None
    like = like or ledger
    hosts = _freest_first(like, ledger.health.hosts.values())
    choices = [[host] for host in hosts] if request.strategy.endswith("PACK") else []
    if request.strategy != "STRICT_PACK":
        by_allocation: dict[Term, list[HostHealth]] = {}  # A group stays within one.
        for host in hosts:
            by_allocation.setdefault(host.term, []).append(host)
        choices += by_allocation.values()
    for allowed in choices:
        if grants := _place_group(ledger, request, hints, like, allowed):
            return grants
    return None


def place_as_before(
    ledger: Ledger, request: Request, hints: RetryHints, earlier: Sequence[Grant]
) -> list[Grant] | None:
    """Place each bundle on the host and GPUs of an earlier grant, or return None."""
    grants: list[Grant] = []
    for bundle, old in zip(request.bundles, earlier, strict=True):
        elsewhere = hints.avoid_gpus.union(gpu for gpu in old.host.gpus if gpu not in old.gpus)
        grant = ledger.fit(old.host, bundle, hints._replace(avoid_gpus=elsewhere), old.gpus)
        if not isinstance(grant, Grant):
            break
        ledger.change([grant], 1)
        grants.append(grant)
    ledger.change(grants, -1)
    return grants if len(grants) == len(earlier) else None


def count_places(hosts: Iterable[Host], request: Request, most: int) -> int:
    """Return how many tasks with this request these hosts can run at once, up to `most`."""
    ledger, tasks = LiveLedger.of(hosts), 0
    while tasks < most and (grants := place(ledger, request)):
        for grant in grants:
            ledger.book(grant, 1)
        tasks += 1
    return tasks


def _place_group(
    ledger: Ledger, group: PlacementGroup, hints: RetryHints, like: Ledger, hosts: list[HostHealth]
) -> list[Grant] | None:
    """Search depth first, the hardest bundle first. What it takes from the ledger it gives back."""
    ranks = sorted(range(len(group.bundles)), key=lambda rank: _ease(group.bundles[rank]))
    taken: list[Grant] = []

    def places_for_next_bundle() -> Iterator[Grant]:
        bundle, used = group.bundles[ranks[len(taken)]], Counter(grant.host for grant in taken)
        direction = 1 if group.strategy.endswith("SPREAD") else -1
        for host in sorted(hosts, key=lambda host: direction * used[host]):
            if group.strategy == "STRICT_SPREAD" and used[host]:
                return
            grant = ledger.fit(host, bundle, hints, _preferred(ledger, like, host))
            if isinstance(grant, Grant):
                yield grant

    choices, backtracks = [places_for_next_bundle()], 0
    while choices and len(taken) < len(ranks) and backtracks < _MOST_BACKTRACKS:
        if grant := next(choices[-1], None):
            ledger.change([grant], 1)
            taken.append(grant)
            choices.append(places_for_next_bundle())
        else:
            choices.pop()
            backtracks += 1
            if taken:
                ledger.change([taken.pop()], -1)
    ledger.change(taken, -1)
    by_rank = dict(zip(ranks, taken, strict=False))
    return [by_rank[rank] for rank in sorted(ranks)] if len(taken) == len(ranks) else None


def _freest_first(ledger: Ledger, hosts: Iterable[HostHealth]) -> list[HostHealth]:
    def fullness(host: HostHealth) -> tuple[int, int]:
        booked = ledger.booked[host]
        shares = sum(booked.shares.values()) - WHOLE * len(host.gpus)
        return shares, booked.cpu_units - units(host.bound.cpus)

    return sorted(hosts, key=fullness)


def _preferred(ledger: Ledger, like: Ledger, host: HostHealth) -> list[GpuHealth]:
    """Return the host's GPUs that have room in `like`, those that are freest in `ledger` first."""
    free = [gpu for gpu in host.gpus if like.booked[host].shares[gpu] < WHOLE]
    return sorted(free, key=ledger.booked[host].shares.__getitem__)


def _ease(bundle: Resources) -> tuple[float, ...]:
    gpus = 1 if bundle.gpus is None else bundle.gpus
    return bundle.device is None, -gpus, -bundle.gpu_bytes, -bundle.cpu_units, -bundle.host_bytes


def why_never(at_best: Ledger, request: Request) -> str | None:
    """Explain why a request can never run, or return None if it can."""
    if place(at_best, request):
        return None
    health = at_best.health
    hosts, gpus = [host for host in health.hosts.values() if host.workers], health.gpus.values()
    for pin in (str(b.device) for b in request.bundles if b.device is not None):
        known = any(names_device(pin, gpu.device) for gpu in gpus)
        if not known and not any(names_host(pin, name) for name in health.hosts):
            listing = ", ".join(health.gpus)
            return f"{request!r} can never run: {pin!r} is none of this run's GPUs ({listing})."
    losses = "".join(dict.fromkeys(f" {gpu.fault}." for gpu in gpus if gpu.is_lost))
    if not hosts:
        return f"{request!r} can never run: no worker is left.{losses}"
    working = [[gpu for gpu in h.gpus if gpu.device.gpu and not gpu.is_broken] for h in hosts]
    largest = max((gpu.size for host in working for gpu in host), default=0)
    most = [
        counted(max(map(len, working)), "GPU") + (f" of {format_size(largest)}" if largest else ""),
        f"{max(host.bound.cpus for host in hosts):g} CPUs",
        f"{format_size(max(host.bound.memory for host in hosts))} of memory",
    ]
    reason = f"{request!r} can never run: the most that any host has is {', '.join(most)}"
    if isinstance(request, PlacementGroup):
        reason += f"; in all there are {counted(len(hosts), 'host')}"
        reason += f" and {counted(sum(not gpu.is_lost for gpu in gpus), 'worker')}"
    if not any(gpu.device.gpu for gpu in gpus) and any(b.needs_real_gpu for b in request.bundles):
        reason += ". Leave out gpus and gpu_memory to take a CPU worker where there is no GPU"
    bad = [f"{gpu.id} ({gpu.fault})" for gpu in gpus if gpu.is_quarantined]
    return reason + (f". Quarantined: {', '.join(bad)}." if bad else ".") + losses


def why_not_now(ledger: Ledger, request: Request, hints: RetryHints) -> str:
    """Explain what a request is waiting for."""
    hosts, gpus = ledger.health.hosts.values(), ledger.health.gpus.values()
    fits = [ledger.fit(host, bundle, hints) for bundle in set(request.bundles) for host in hosts]
    lacks = [lack.value for lack in Lack if lack in fits and lack is not Lack.WORKERS]
    if all(fit in (Lack.WORKERS, Lack.TIME) for fit in fits):
        reason = f"waits for {lacks[0] if lacks else 'a SLURM job'}"
    elif hints.free_bytes:
        reason = f"waits for a GPU with {format_size(hints.free_bytes)} free, after others took it"
    elif isinstance(request, PlacementGroup):
        reason = "waits for room for all of its bundles at once"
    elif any(isinstance(fit, Grant) for fit in fits):
        reason = "waits for an earlier, larger request to start"
    else:
        reason = f"waits for {' or '.join(lacks)}"
    bundles = [bundle for bundle in request.bundles if bundle.cards]
    held = [_why_unavailable(gpu, bundles) for gpu in gpus if bundles and not gpu.is_lost]
    details = first_few(filter(None, held), _MOST_GPUS_NAMED)
    return f"{request!r} {reason}" + (f": {'; '.join(details)}" if details else "")


def _why_unavailable(health: GpuHealth, bundles: list[Resources]) -> str | None:
    name = health.id
    if health.state is GpuState.DRAINED:
        return f"{name} is drained (undo with `charm-gpusched resume {name}`)"
    if health.state is not GpuState.USABLE:
        return f"{name} is {health.state.value} ({health.reason})"
    if any(health.room < bundle.gpu_bytes <= health.size for bundle in bundles):
        others = "others and the caller" if health.caller else "others"
        return f"{name} has only {format_size(health.room)} that {others} do not use"
    return None
