"""Finds hosts for a request, or says why there are none."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ...base.model.cluster import names_device, names_host
from ...base.text import counted, first_few, format_size
from ..resources import PlacementGroup, Request, Resources
from ..state.health import GpuHealth
from ..state.ledger import NO_HINTS, Grant, HostAccount, Lack, Ledger, RetryHints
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
        for other in sorted(like.candidates(request), key=_fullness) if like else ():
            account = ledger.hosts[other.host.name]
            if isinstance(grant := ledger.fit(account, request, hints, _free_cards(other)), Grant):
                return [grant]
        for account in ledger.candidates(request):
            if isinstance(grant := ledger.fit(account, request, hints), Grant):
                return [grant]
        return None
    like = like or ledger
    hosts = sorted(like.hosts.values(), key=_fullness)
    choices = [[each.host.name] for each in hosts] if request.strategy.endswith("PACK") else []
    if request.strategy != "STRICT_PACK":
        by_allocation: dict[int, list[str]] = {}  # A group stays within one.
        for account in hosts:
            by_allocation.setdefault(account.allocation, []).append(account.host.name)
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
        grant = ledger.fit(ledger.hosts[old.host], bundle, hints, old.device_ids)
        if not isinstance(grant, Grant) or grant.device_ids != old.device_ids:
            break
        ledger.take(grant)
        grants.append(grant)
    for grant in grants:
        ledger.release(grant)
    return grants if len(grants) == len(earlier) else None


def _place_group(
    ledger: Ledger, group: PlacementGroup, hints: RetryHints, like: Ledger, hosts: list[str]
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
            grant = ledger.fit(ledger.hosts[host], bundle, hints, _free_cards(like.hosts[host]))
            if isinstance(grant, Grant):
                yield grant

    choices, backtracks = [places_for_next_bundle()], 0
    while choices and len(taken) < len(ranks) and backtracks < _MOST_BACKTRACKS:
        if grant := next(choices[-1], None):
            ledger.take(grant)
            taken.append(grant)
            choices.append(places_for_next_bundle())
        else:
            choices.pop()
            backtracks += 1
            if taken:
                ledger.release(taken.pop())
    for grant in reversed(taken):
        ledger.release(grant)
    by_rank = dict(zip(ranks, taken, strict=False))
    return [by_rank[rank] for rank in sorted(ranks)] if len(taken) == len(ranks) else None


def _fullness(account: HostAccount) -> tuple[int, int]:
    return -account.free_share, -account.free_cpu_units


def _free_cards(account: HostAccount) -> list[str]:
    return [card.device.id for card in account.cards if card.free_share > 0]


def _ease(bundle: Resources) -> tuple[float, ...]:
    gpus = 1 if bundle.gpus is None else bundle.gpus
    return bundle.device is None, -gpus, -bundle.gpu_bytes, -bundle.cpu_units, -bundle.host_bytes


def why_never(at_best: Ledger, request: Request) -> str | None:
    """Explain why a request can never run, or return None if it can."""
    if place(at_best, request):
        return None
    hosts = [account for account in at_best.hosts.values() if account.workers]
    cards = list(at_best.cards.values())
    for pin in (str(b.device) for b in request.bundles if b.device is not None):
        known = any(names_device(pin, card.device) for card in cards)
        if not known and not any(names_host(pin, name) for name in at_best.hosts):
            listing = ", ".join(at_best.cards)
            return f"{request!r} can never run: {pin!r} is none of this run's GPUs ({listing})."
    losses = "".join(dict.fromkeys(f" {c.health.fault}." for c in cards if c.health.is_lost))
    if not hosts:
        return f"{request!r} can never run: no worker is left.{losses}"
    working = [[c for c in h.cards if c.device.gpu and not c.health.is_broken] for h in hosts]
    largest = max((card.health.size for host in working for card in host), default=0)
    most = [
        counted(max(map(len, working)), "GPU") + (f" of {format_size(largest)}" if largest else ""),
        f"{max(account.host.cpus for account in hosts):g} CPUs",
        f"{format_size(max(account.host.memory for account in hosts))} of memory",
    ]
    reason = f"{request!r} can never run: the most that any host has is {', '.join(most)}"
    if isinstance(request, PlacementGroup):
        reason += f"; in all there are {counted(len(hosts), 'host')}"
        reason += f" and {counted(sum(not card.health.is_lost for card in cards), 'worker')}"
    if not any(card.device.gpu for card in cards) and any(
        b.needs_real_gpu for b in request.bundles
    ):
        reason += ". Leave out gpus and gpu_memory to take a CPU worker where there is no GPU"
    bad = [f"{c.device.id} ({c.health.fault})" for c in cards if c.health.is_quarantined]
    return reason + (f". Quarantined: {', '.join(bad)}." if bad else ".") + losses


def why_not_now(ledger: Ledger, request: Request, hints: RetryHints) -> str:
    """Explain what a request is waiting for."""
    fits = [ledger.fit(h, b, hints) for b in set(request.bundles) for h in ledger.hosts.values()]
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
    held = (
        [_why_unavailable(card.health, bundles) for card in ledger.cards.values()]
        if bundles
        else []
    )
    details = first_few(filter(None, held), _MOST_GPUS_NAMED)
    return f"{request!r} {reason}" + (f": {'; '.join(details)}" if details else "")


def _why_unavailable(health: GpuHealth, bundles: list[Resources]) -> str | None:
    name = health.device.id
    if health.is_lost:
        return None
    if health.state is GpuState.DRAINED:
        return f"{name} is drained (undo with `charm-gpusched resume {name}`)"
    if health.state is not GpuState.USABLE:
        return f"{name} is {health.state.value} ({health.reason})"
    if any(health.room < bundle.gpu_bytes <= health.size for bundle in bundles):
        others = "others and the caller" if health.caller else "others"
        return f"{name} has only {format_size(health.room)} that {others} do not use"
    return None
