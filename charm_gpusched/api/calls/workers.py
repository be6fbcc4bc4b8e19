"""What a caller knows of the pool's workers, by which it refuses requests and reads ahead."""

import functools
from collections.abc import Sequence

from ...base.model.cluster import Cluster, Host, node_of
from ...scheduler.placement.fitting import count_places, why_never
from ...scheduler.resources import Request
from ...scheduler.state.ledger import LiveLedger

_MOST_AT_ONCE = 10_000


class KnownWorkers:
    """Follows the hosts that join and the PEs that are lost. `Client.lock` guards it."""

    def __init__(self) -> None:
        self.cluster = Cluster(())
        self._allocations: int | None = None
        self._lost: set[int] = set()
        self._sample = self.cluster
        """The whole pool, or else the latest of its allocations."""
        self.why_never = functools.lru_cache(1024)(self._why_never)
        self.tasks_at_once = functools.lru_cache(1024)(self._tasks_at_once)
        self.has_gpus_only_elsewhere = False
        """True if the caller's host has none of the pool's GPUs, and others have or may have."""
        self.may_span_nodes = False
        """True if tasks may run on more than one machine."""
        self.planned = 0
        """The number of workers at the pool's full size. It grows only if it has their tasks."""

    @property
    def living(self) -> int:
        return sum(device.pe not in self._lost for device in self.cluster.devices)

    def start(self, cluster: Cluster, allocations: int | None) -> None:
        """Learn the pool's hosts. With `allocations`, up to so many jobs will bring the workers."""
        self.cluster = self._sample = cluster
        self._allocations = allocations
        self.planned = allocations or len(cluster.devices)
        self._on_change()

    def join(self, hosts: Sequence[Host]) -> None:
        self.cluster, self._sample = Cluster((*self.cluster.hosts, *hosts)), Cluster(tuple(hosts))
        self.planned = len(self._sample.devices) * (self._allocations or 1)
        self._on_change()

    def lose(self, pes: Sequence[int]) -> None:
        self._lost.update(pes)
        if self._allocations:
            hosts = (host for host in self.cluster.hosts if not self._lost.issuperset(host.pes))
            self.cluster = Cluster(tuple(hosts))

    def _on_change(self) -> None:
        self.tasks_at_once.cache_clear()
        devices, here = self.cluster.devices, self.cluster.host_of(0).devices
        nodes = {node_of(device.host) for device in devices}
        self.may_span_nodes = bool(self._allocations) or len(nodes) > 1
        may_have_gpus = not devices or any(device.gpu for device in devices)
        self.has_gpus_only_elsewhere = may_have_gpus and not any(device.gpu for device in here)

    def _tasks_at_once(self, request: Request) -> int:
        """Return how many tasks with this request the pool can run at its full size."""
        tasks = count_places(self._sample.hosts, request, _MOST_AT_ONCE)
        return max(tasks, 1) * (self._allocations or 1)

    def _why_never(self, request: Request) -> str | None:
        """Say why a request can never run. Of allocations, only the scheduler has seen all."""
        return None if self._allocations else why_never(LiveLedger.of(self.cluster.hosts), request)
