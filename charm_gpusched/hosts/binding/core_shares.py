"""Divides a host's CPUs among its workers."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ...base.model.cluster import CpuPlace

_Core = tuple[int, ...]
"""The CPUs that are hyperthreads of one core."""


def share_cores(
    cpus: Sequence[int], places: Mapping[int, CpuPlace], near_cpus: Sequence[Collection[int]]
) -> list[tuple[int, ...]]:
    """Return the CPUs of each worker, given those that are near each worker's GPU.

    All get equally many whole cores: near ones first, then others of the same socket. With fewer
    cores than workers they get single hyperthreads, and with too few of those all share all.
    """
    threads: defaultdict[int, list[int]] = defaultdict(list)
    for cpu in cpus:
        threads[places[cpu].core if cpu in places else cpu].append(cpu)
    cores = [tuple(siblings) for siblings in threads.values()]
    if len(cores) < len(near_cpus):
        cores = [(cpu,) for cpu in cpus]
    each = len(cores) // max(len(near_cpus), 1)
    if not each:
        return [tuple(cpus) for _ in near_cpus]

    def on_sockets_of(near: Collection[int]) -> set[int]:
        sockets = {places[cpu].socket for cpu in near if cpu in places}
        return {cpu for cpu, place in places.items() if place.socket in sockets}

    shares: list[list[_Core]] = [[] for _ in near_cpus]
    same_socket, anywhere = [*map(on_sockets_of, near_cpus)], [set(cpus)] * len(near_cpus)
    for liked in near_cpus, same_socket, anywhere:
        while _deal(cores, shares, liked, each):
            pass
    return [tuple(sorted(cpu for core in share for cpu in core)) for share in shares]


def _deal(
    left: list[_Core], shares: list[list[_Core]], liked: Sequence[Collection[int]], each: int
) -> bool:
    """Deal cores out evenly to the shares that like them. Return False if none was dealt."""
    before = len(left)
    short = [(share, cpus) for share, cpus in zip(shares, liked, strict=True) if len(share) < each]
    for turn, (share, cpus) in enumerate(short):
        wanted = [core for core in left if core[0] in cpus]
        others = sum(any(core[0] in theirs for core in wanted) for _, theirs in short[turn + 1 :])
        fair = -(-len(wanted) // (others + 1))
        for core in wanted[: min(fair, each - len(share))]:
            share.append(core)
            left.remove(core)
    return len(left) < before
