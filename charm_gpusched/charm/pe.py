"""The pool's parts on one PE. Which role it plays is settled when the pool starts."""

import functools
import os
import socket
import threading
from dataclasses import replace

from charm4py import charm

from ..api.connection import Receiver, WorkersLost
from ..api.plain.channel import Printed
from ..base.loop import Loop
from ..base.notices import notice, write
from ..base.processes import descriptors
from ..base.program.script import Script
from ..hosts.survey import survey
from ..values.transfer.downloads import Unreachable
from ..values.transfer.storage import Storage
from .agent import Agent
from .internals import libcharm, node_table
from .internals.runtime import Runtime, guarded
from .internals.transport import Transport
from .liveness import watchdog
from .liveness.user_chares import UserChares
from .liveness.watchdog_handle import WatchdogHandle
from .messages import AskSurvey, Bind, Bound, Exiting, GiveUp, PesLost, Surveyed
from .pe_connection import PeConnection
from .router import SCHEDULER_PE, Router
from .worker import Worker

_DORMANT_PERIOD = 0.05


class Pe:
    """Dormant until some PE uses the pool, so that a stock program runs as it always did."""

    def __init__(
        self,
        script: Script | None,
        old_sockets: set[int],
        had_cuda: bool,
        serves: bool,
    ) -> None:
        """The first three were found before `charm.start` forked. `serves`: the plain form."""
        self._serves = serves
        self.script = script
        self.is_awake = False
        self.loop = Loop()
        self.transport = Transport(old_sockets, guarded(self.wake_up))
        self.router = Router(charm.myPe(), self.loop, self.transport.transmit)
        self.runtime = Runtime(self.loop, self.transport, self.router.receive)
        self.storage = Storage(self.loop, self.router, self._own_address)
        self.user_chares = UserChares(self._give_up)
        self.watchdog: WatchdogHandle | None = None
        self._bind: Bind | None = None
        self._agent: Agent | None = None
        self._receive: Receiver = lambda _: None
        self._had_cuda = had_cuda
        self._worker: Worker | None = None
        self._globals: dict[tuple[str, str], object] = {}
        self._waking = threading.Lock()
        self._has_warned_of_tcp = False
        self.router.on({AskSurvey: self._on_ask_survey, Bind: self._on_bind})
        self.router.on({PesLost: self.on_lost, Exiting: lambda _: None})
        self.router.on({Unreachable: self._on_unreachable})
        # An idle PE keeps the GIL. Any callback lets go of it, for a thread that may use the pool.
        libcharm.call_every(_DORMANT_PERIOD, guarded(lambda: None))

    def wake_up(self) -> None:
        with self._waking:
            if not self.is_awake:
                self.is_awake = True
                descriptors.raise_limit()
                if self.transport.charmrun:
                    libcharm.replace_streams()
                self.runtime.start()

    def connect(self, receive: Receiver) -> PeConnection:
        self.wake_up()
        self._receive = receive
        return PeConnection(self.loop, self.router, self.runtime, self.storage, receive)

    def write(self, text: str, is_error: bool) -> None:
        """Show something to the user, who in the plain form is at the far end of PE 0's socket."""
        if self._serves:
            self.router.send(SCHEDULER_PE, Printed(text, is_error))
        else:
            write(text, is_error)

    def say(self, text: str) -> None:
        self.write(notice(text), is_error=True)

    def note_globals(self, module: str, values: dict[str, object]) -> None:
        """What `updateGlobals` has given this PE, which its runners should have too."""
        for name, value in values.items():
            self._globals[module, name] = value  # First, so that a worker made just now finds it.
            if self._worker:
                self._worker.update_global(module, name, value)

    @functools.cached_property
    def watchdog_socket(self) -> socket.socket:
        """Kept here, so that a watchdog which is started again has the same port."""
        datagrams = socket.socket(type=socket.SOCK_DGRAM)
        datagrams.bind(("" if charm.numHosts() > 1 else "127.0.0.1", 0))
        return datagrams

    def on_lost(self, news: PesLost) -> None:
        self.router.lost.update(news.pes)
        self.transport.mute(news.pes)
        if why := self.user_chares.needs(news):
            self._give_up(why)
        self._receive(WorkersLost(news.pes))
        if self._bind:
            self.storage.note_losses()
            self._be_agent_if_due(self._bind)

    def _own_address(self) -> str | None:
        known = node_table.address_of(self.router.pe)
        return known[0] if known else self.transport.address

    def _on_unreachable(self, news: Unreachable) -> None:
        if not self._has_warned_of_tcp:
            self._has_warned_of_tcp = True
            address, port = news.address
            self.say(
                f"PE {self.router.sender} gets no TCP connection to {news.host} ({address}, port "
                f"{port}), so large values go through Charm++, which is many times slower. Allow "
                "TCP between the hosts, on any port."
            )

    def _give_up(self, why: str) -> None:
        self.router.send(SCHEDULER_PE, GiveUp(why))

    def _be_agent_if_due(self, bind: Bind) -> None:
        if self.storage.agent == self.router.pe and not self._agent:
            self._agent = Agent(self.loop, self.router, bind)

    def _on_ask_survey(self, question: AskSurvey) -> None:
        seen = survey(self.router.pe, question.with_links)
        seen = replace(seen, cuda_initialised=seen.cuda_initialised or self._had_cuda)
        process = os.getpid(), watchdog.start_time(os.getpid())
        self.router.send(SCHEDULER_PE, Surveyed(seen, *process, self.transport.address))

    def _on_bind(self, bind: Bind) -> None:
        self.storage.bind(bind.host)
        self._bind = bind
        self._be_agent_if_due(bind)
        may_be_lost = self.transport.has_relay and bind.settings.survive_losses
        if may_be_lost and self.router.pe != SCHEDULER_PE:
            libcharm.crash_alone()
        if bind.watchdog and (charmrun := self.transport.charmrun):
            on_news = functools.partial(self.router.send, SCHEDULER_PE)
            sockets = self.watchdog_socket, charmrun
            self.watchdog = WatchdogHandle(self.loop, bind.watchdog, *sockets, on_news)
        if self.router.pe != bind.host.agent_pe:
            parts = self.loop, self.router, self.runtime, self.storage
            address = self.transport.address
            self._worker = Worker(*parts, bind, self.script, address, self.write)
            for (module, name), value in list(self._globals.items()):
                self._worker.update_global(module, name, value)
            self._worker.report(Bound())
        else:
            self.router.send(SCHEDULER_PE, Bound())
