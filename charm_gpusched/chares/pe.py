"""The pool's parts on one PE. Which role it plays is settled when the pool starts."""

import os
import threading
from dataclasses import replace

from charm4py import charm

from ..channel import Printed
from ..connection import Receiver
from ..hardware.survey import find_charmrun, survey
from ..notices import notice, write
from ..runner import descriptors
from ..runner.loop import Loop
from ..runner.script import Script
from . import libcharm, watchdog
from .agent import Agent
from .messages import AskSurvey, Bind, Bound, Exiting, Quit, Surveyed
from .pe_connection import PeConnection
from .router import SCHEDULER_PE, Router
from .runtime import Runtime, guarded
from .storage import Storage
from .transport import Transport
from .worker import Worker

_DORMANT_PERIOD = 0.05


class Pe:
    """Dormant until some PE uses the pool, so that a stock program runs as it always did."""

    def __init__(
        self, script: Script | None, old_sockets: set[int], had_cuda: bool, serves: bool
    ) -> None:
        """The first three were found before `charm.start` forked. `serves`: the plain form."""
        self._serves = serves
        self.script = script
        self.is_awake = False
        self.loop = Loop()
        self._transport = Transport(old_sockets, guarded(self.wake_up))
        self.router = Router(charm.myPe(), self.loop, self._transport.transmit)
        self.runtime = Runtime(self.loop, self._transport, self.router.receive)
        self.storage = Storage(self.router)
        self._had_cuda = had_cuda
        self._worker: Worker | None = None
        self._globals: dict[tuple[str, str], object] = {}
        self._waking = threading.Lock()
        self.router.on({AskSurvey: self._on_ask_survey, Bind: self._on_bind})
        self.router.on({Quit: lambda _: os._exit(1), Exiting: lambda _: None})
        # An idle PE keeps the GIL. Any callback lets go of it, for a thread that may use the pool.
        libcharm.call_every(_DORMANT_PERIOD, guarded(lambda: None))

    def wake_up(self) -> None:
        with self._waking:
            if not self.is_awake:
                self.is_awake = True
                descriptors.raise_limit()
                if self._transport.charmrun:
                    libcharm.replace_streams()
                self.runtime.start()

    def connect(self, receive: Receiver) -> PeConnection:
        self.wake_up()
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

    def _on_ask_survey(self, _: AskSurvey) -> None:
        seen = survey(self.router.pe)
        seen = replace(seen, cuda_initialised=seen.cuda_initialised or self._had_cuda)
        self.router.send(SCHEDULER_PE, Surveyed(seen, os.getpid(), self._transport.endpoint))

    def _on_bind(self, bind: Bind) -> None:
        self.storage.bind(bind.host)
        is_agent = self.router.pe == bind.host.agent_pe
        if connection := self._transport.charmrun:
            addresses = {peer.name: peer.endpoint[0] for peer in bind.peers if peer.endpoint}
            charmrun = find_charmrun() if is_agent and addresses else None
            self._watchdog = watchdog.start(
                connection.fileno(),
                addresses,
                bind.settings.host_timeout,
                charmrun.pid if charmrun else None,
            )
        if is_agent:
            Agent(self.loop, self.router, bind)
        else:
            parts = self.loop, self.router, self.runtime, self.storage
            self._worker = Worker(*parts, bind, self.script, self._transport.endpoint, self.write)
            for (module, name), value in list(self._globals.items()):
                self._worker.update_global(module, name, value)
        self.router.send(SCHEDULER_PE, Bound())
