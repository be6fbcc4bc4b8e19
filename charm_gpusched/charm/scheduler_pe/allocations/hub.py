"""The scheduler's end of the sockets to the allocations' gateways."""

import socket

from ....api.connection import WorkersJoined
from ....api.plain.channel import Channel
from ....api.plain.local_sockets import LocalListener
from ....base.model.cluster import Host
from ....base.model.slurm_jobs import SlurmEnded
from ....scheduler import messages as m
from ...messages import PesLost
from ...pe import Pe
from ...router import SCHEDULER_PE, first_pe
from ..driver import SchedulerDriver
from .gateway import GatewayOpened


class Hub:
    """Accepts gateways, and tells the scheduler and the caller who comes and goes.

    Other allocations need not know: only the caller fetches the values that a worker owns.
    """

    def __init__(self, pe: Pe, socket_path: str, driver: SchedulerDriver) -> None:
        self._pe = pe
        self._router = router = pe.router
        self._driver = driver
        self._hosts: dict[int, list[Host]] = {}
        """The hosts of each allocation whose gateway is connected."""
        LocalListener(pe.loop, socket_path, self._on_connected)
        router.on({m.HostsJoined: self._on_joined, m.PesGone: self._on_pes_gone})
        router.on({m.AllocationNews: self._on_news})

    def _on_connected(self, connected: socket.socket) -> None:
        allocation = 0

        def on_message(message: GatewayOpened | bytes) -> None:
            nonlocal allocation
            if isinstance(message, bytes):
                self._router.receive(message)
                return
            allocation = message.allocation
            self._router.sockets[first_pe(allocation)] = channel.send
            if message.address:
                self._pe.storage.serve_at(message.address)

        channel = Channel(self._pe.loop, connected, on_message, lambda: self._cut_off(allocation))

    def _on_joined(self, event: m.HostsJoined) -> None:
        self._hosts[event.allocation] = list(event.hosts)
        self._router.send(SCHEDULER_PE, WorkersJoined(event.hosts))
        self._driver.on_event(event)

    def _on_pes_gone(self, event: m.PesGone) -> None:
        self._driver.on_event(event)
        self._pe.on_lost(PesLost(tuple(event.pes), event.reason, 0))

    def _on_news(self, event: m.AllocationNews) -> None:
        if isinstance(event.news, SlurmEnded):
            self._cut_off(event.allocation)
        self._driver.on_event(event)

    def _cut_off(self, allocation: int) -> None:
        """Exchange nothing more with an allocation. Its tasks may run until its launcher ends."""
        if not allocation:
            return  # A gateway has gone before its first message.
        self._router.lost.add(gateway := first_pe(allocation))
        self._router.sockets.pop(gateway, None)
        if hosts := self._hosts.pop(allocation, None):
            for host in hosts:
                self._driver.on_event(m.HostSilent(host.name, True))
            pes = tuple(pe for host in hosts for pe in host.pes)
            self._pe.on_lost(PesLost(pes, "Their SLURM job has ended", 0))
