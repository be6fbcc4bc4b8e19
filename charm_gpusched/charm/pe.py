"""Builds the pool's parts on one PE, and gives the PE its role when the pool starts."""

import functools
import os
import socket
import threading
from dataclasses import replace

from charm4py import charm

from ..api.connection import Receiver, WorkersLost
from ..api.plain.channel import ShowNotice
from ..base import notices, ports
from ..base.background import Background
from ..base.loop import Loop
from ..base.processes import descriptors
from ..base.program.launch_info import launch_info
from ..base.program.script import Script
from ..hosts.survey import survey
from ..values.transfer.storage import Storage
from .agent import MemoryReporter
from .internals import libcharm, port_guard, streams
from .internals.hooks import guarded
from .internals.network import CharmNetwork
from .internals.runtime import Runtime
from .internals.user_chares import UserChares
from .liveness.local_pes import ProcessId
from .liveness.watchdog_handle import WatchdogHandle
from .messages import AskSurvey, Bind, Bound, CannotGoOn, Exiting, PesLost, Surveyed
from .pe_connection import PeConnection
from .router import SCHEDULER_PE, Router, first_pe
from .worker import Worker

_DORMANT_PERIOD = 0.05


class Pe:
    """Holds the pool's parts on one PE.

    They stay dormant until some PE uses the pool, so that a stock program runs as it always did.
    """

    def __init__(self, script: Script | None, had_cuda: bool) -> None:
        """The arguments describe the process as it was before `charm.start`."""
        self.launch = launch_info()
        self.script = script
        self.is_awake = False
        self.loop = Loop()
        first = first_pe(self.launch.allocation)
        self.network = CharmNetwork(bool(self.launch.run_id), first, guarded(self.wake_up))
        self.router = Router(first + charm.myPe(), self.loop, self.network.transmit)
        self.runtime = Runtime(self.loop, self.network, self.router.receive)
        self.storage = Storage(self.loop, self.router, self.network.address, self.say)
        self.user_chares = UserChares(self._give_up)
        self.watchdog: WatchdogHandle | None = None
        self.notice_writer = Background("gpusched-notices")
        """A thread, because a write blocks while nobody reads the program's output."""
        self._had_cuda = had_cuda
        self._bind: Bind | None = None
        self._memory_reporter: MemoryReporter | None = None
        self._worker: Worker | None = None
        self._tell_caller: Receiver = lambda _: None
        self._waking = threading.Lock()
        self.router.on({AskSurvey: self._on_ask_survey, Bind: self._on_bind})
        self.router.on({PesLost: self.on_lost, Exiting: lambda _: None})
        # An idle PE keeps the GIL. Any callback lets go of it, for a thread that may use the pool.
        libcharm.call_every(_DORMANT_PERIOD, guarded(lambda: None))

    def connect(self, receive: Receiver) -> PeConnection:
        """Connect this PE's one caller to the scheduler, which starts the pool if need be."""
        self.wake_up()
        self._tell_caller = receive
        return PeConnection(self.loop, self.router, self.runtime, self.storage, receive)

    def say(self, text: str) -> None:
        """Show a notice to the user, who in the plain form is at the far end of PE 0's socket."""
        if self.launch.caller:
            self.router.send(SCHEDULER_PE, ShowNotice(text))
        else:
            self.notice_writer.submit(lambda: notices.say(text))

    @functools.cached_property
    def watchdog_socket(self) -> socket.socket:
        """The watchdog's UDP socket. It is kept here so that a restarted one has the same port."""
        datagrams = ports.udp_socket()
        datagrams.bind(("" if charm.numHosts() > 1 else ports.LOOPBACK, 0))
        return datagrams

    def on_lost(self, news: PesLost) -> None:
        self.router.lost.update(news.pes)
        self.network.mute(news.pes)
        if why := self.user_chares.note_loss(news):
            self._give_up(why)
        self._tell_caller(WorkersLost(news.pes))
        if self._bind:
            self.storage.note_losses()
            self._report_memory_if_agent(self._bind)

    def wake_up(self) -> None:
        """Begin to turn the loop, unless that has begun. Any thread may call this."""
        with self._waking:
            if not self.is_awake:
                self.is_awake = True
                descriptors.raise_limit()
                if self.network.charmrun:
                    streams.send_output_to(self.network.charmrun)
                self.runtime.start()

    def _give_up(self, why: str) -> None:
        self.router.send(self.router.leader, CannotGoOn(why))

    def _report_memory_if_agent(self, bind: Bind) -> None:
        """Start to report if this PE is the agent, as a worker is once the reserved PE is lost."""
        is_agent = self.storage.agent == self.router.pe
        if is_agent and bind.host.worker_pes and not self._memory_reporter:
            self._memory_reporter = MemoryReporter(self.loop, self.router, bind)

    def _on_ask_survey(self, question: AskSurvey) -> None:
        seen = survey(self.router.pe, question.with_links)
        seen = replace(seen, cuda_initialised=seen.cuda_initialised or self._had_cuda)
        process = ProcessId.of(os.getpid())
        self.router.send(self.router.leader, Surveyed(seen, process, self.network.address))

    def _on_bind(self, bind: Bind) -> None:
        self._bind = bind
        self.storage.bind(bind.host)
        self._report_memory_if_agent(bind)
        may_be_lost = self.network.has_launcher and bind.settings.survive_losses
        if may_be_lost and self.router.pe != self.router.leader:
            libcharm.remove_crash_handlers()
        if bind.watchdog and (charmrun := self.network.charmrun):
            if port_guard.is_up:
                ports.admit_only_with(self.watchdog_socket, bind.watchdog.token)
            on_news = functools.partial(self.router.send, self.router.leader)
            sockets = self.watchdog_socket, charmrun
            self.watchdog = WatchdogHandle(self.loop, bind.watchdog, *sockets, on_news)
        if self.router.pe == bind.host.agent_pe:
            self.router.send(self.router.leader, Bound())
            return
        parts = self.loop, self.router, self.runtime, self.storage
        self._worker = Worker(*parts, bind, self.script, self.network.address)
        self._worker.report_bound()
