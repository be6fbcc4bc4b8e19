"""Finds hosts for a request, or says why there are none."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ...base.model.cluster import names_device, names_host
from ...base.text import counted, format_size
from ..resources import PlacementGroup, Request, Resources
from ..state.health import GpuHealth
from ..state.ledger import NO_HINTS, Grant, HostAccount, Lack, Ledger, RetryHints
from ..state.states import GpuState

_BACKTRACKS = 500
"""Packing is hard in general, so the search gives up after backtracking this often."""


def place(
    ledger: Ledger, request: Request, hints: RetryHints = NO_HINTS, like: Ledger | None = None
) -> list[Grant] | None:
    """One grant for each bundle, all or none. Nothing is booked.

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
    search = _Search(ledger, request, hints, like or ledger)
    if request.strategy.endswith("PACK"):
        for account in search.hosts:
            if grants := search.run([account]):
                return grants
    return None if request.strategy == "STRICT_PACK" else search.run(search.hosts)


def place_as_before(
    ledger: Ledger, request: Request, hints: RetryHints, earlier: Sequence[Grant]
) -> list[Grant] | None:
    """As `place`, but with each bundle on the host and GPUs of an earlier grant."""
    grants: list[Grant] = []
    for bundle, old in zip(request.bundles, earlier, strict=True):
        devices = old.device_ids
        grant = ledger.fit(ledger.hosts[old.host], bundle, hints, devices)
        if not isinstance(grant, Grant) or grant.device_ids != devices:
            break
        if len(earlier) == 1:
            return [grant]
        ledger.take(grant)
        grants.append(grant)
    for grant in grants:
        ledger.release(grant)
    return grants if len(grants) == len(earlier) else None


class _Search:
    """Depth first, the hardest bundle first, booking as it goes and unbooking at the end."""

    def __init__(
        self, ledger: Ledger, group: PlacementGroup, hints: RetryHints, like: Ledger
    ) -> None:
        self._ledger = ledger
        self._group = group
        self._hints = hints
        self._like = like
        self._ranks = sorted(range(len(group.bundles)), key=lambda r: _ease(group.bundles[r]))
        self._booked: list[Grant] = []
        by_room = sorted(like.hosts.values(), key=_fullness)
        self.hosts = [ledger.hosts[account.host.name] for account in by_room]

    def run(self, hosts: Sequence[HostAccount]) -> list[Grant] | None:
        choices = [self._choices(hosts)]
        backtracks = 0
        while choices and len(self._booked) < len(self._ranks) and backtracks < _BACKTRACKS:
            if grant := next(choices[-1], None):
                self._ledger.take(grant)
                self._booked.append(grant)
                choices.append(self._choices(hosts))
            else:
                choices.pop()
                backtracks += 1
                if self._booked:
                    self._ledger.release(self._booked.pop())
        by_rank = dict(zip(self._ranks, self._booked, strict=False))
        while self._booked:
            self._ledger.release(self._booked.pop())
        complete = len(by_rank) == len(self._ranks)
        return [by_rank[rank] for rank in range(len(by_rank))] if complete else None

    def _choices(self, hosts: Sequence[HostAccount]) -> Iterator[Grant]:
        """The places for the next bundle, in the strategy's order."""
        bundle = self._group.bundles[self._ranks[len(self._booked)]]
        used = Counter(grant.host for grant in self._booked)
        direction = 1 if self._group.strategy.endswith("SPREAD") else -1
        for account in sorted(hosts, key=lambda account: direction * used[account.host.name]):
            name = account.host.name
            if self._group.strategy == "STRICT_SPREAD" and used[name]:
                return
            free = _free_cards(self._like.hosts[name])
            if isinstance(grant := self._ledger.fit(account, bundle, self._hints, free), Grant):
                yield grant


def _fullness(account: HostAccount) -> tuple[int, int]:
    return -account.free_share, -account.free_cpu_units


def _free_cards(account: HostAccount) -> list[str]:
    return [card.device.id for card in account.cards if card.free_share > 0]


def _ease(bundle: Resources) -> tuple[float, ...]:
    gpus = 1 if bundle.gpus is None else bundle.gpus
    return bundle.device is None, -gpus, -bundle.gpu_bytes, -bundle.cpu_units, -bundle.host_bytes


def why_never(at_best: Ledger, request: Request) -> str | None:
    """Why a request can never run, with the most that any host has; None if it can."""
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
    """What a request is waiting for."""
    fits = [ledger.fit(h, b, hints) for b in set(request.bundles) for h in ledger.hosts.values()]
    lacks = [lack.value for lack in Lack if lack in fits and lack is not Lack.WORKERS]
    if hints.free_bytes:
        reason = f"waits for a GPU with {format_size(hints.free_bytes)} free, after others took it"
    elif isinstance(request, PlacementGroup):
        reason = "waits for room for all of its bundles at once"
    elif any(isinstance(fit, Grant) for fit in fits):
        reason = "waits for an earlier, larger request to start"
    else:
        reason = f"waits for {' or '.join(lacks)}"
    bundles = [bundle for bundle in request.bundles if bundle.cards]
    held = [_held_by(card.health, bundles) for card in ledger.cards.values()] if bundles else []
    details = [detail for detail in held if detail]
    more = f"; and {len(details) - 8} more" if len(details) > 8 else ""
    return f"{request!r} {reason}" + (f": {'; '.join(details[:8])}{more}" if details else "")


def _held_by(health: GpuHealth, bundles: list[Resources]) -> str | None:
    name = health.device.id
    if health.is_lost:
        return None
    if health.state is GpuState.DRAINED:
        return f"{name} is drained (undo with `charm-gpusched resume {name}`)"
    if health.state is not GpuState.USABLE:
        return f"{name} is {health.state.value} ({health.reason})"
    if any(health.room < bundle.gpu_bytes <= health.size for bundle in bundles):
        return f"{name} has only {format_size(health.room)} that others do not use"
    return None
