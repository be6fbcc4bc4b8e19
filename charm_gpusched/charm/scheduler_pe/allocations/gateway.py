"""The first PE of an allocation, which connects the others to the scheduler."""

import os
from typing import NamedTuple

from ....api.plain import local_sockets
from ....api.plain.channel import Channel
from ....base.model.cluster import Cluster
from ....scheduler import messages as m
from ...pe import Pe
from ...router import SCHEDULER_PE


class GatewayOpened(NamedTuple):
    """A gateway's first message on its socket. Batches of the router follow."""

    allocation: int
    address: str | None
    """The address at which its nodes reach the caller's host. None if that is its only node."""


class Gateway:
    """Stands in for the scheduler's driver, and passes on what that would be told."""

    has_work = True
    """Only the scheduler knows, so an allocation's hosts must always answer."""

    def __init__(self, pe: Pe, socket_path: str, cluster: Cluster) -> None:
        self._router = router = pe.router
        self._allocation = pe.launch.allocation
        hub = local_sockets.connect(socket_path)
        channel = Channel(pe.loop, hub, router.receive, on_closed=lambda: os._exit(1))
        channel.send(
            GatewayOpened(self._allocation, pe.network.address if cluster.hosts[1:] else None)
        )
        router.sockets[SCHEDULER_PE] = channel.send
        working = [host for host in cluster.hosts if host.worker_pes]
        self.on_event(m.HostsJoined(self._allocation, working))

    def note_start(self) -> None:
        """Let the scheduler use this allocation, now that every PE has its role."""
        self.on_event(m.AllocationStarted(self._allocation))

    def on_event(self, event: object) -> None:
        self._router.send(SCHEDULER_PE, event)

    on_loss = on_event
