"""Puts the pool's parts on a PE, and hooks into Charm4py's start, exit and globals."""

import gc
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import charm4py
from charm4py import Chare, Group, charm
from charm4py.chare import ARRAY, GROUP

from ..core.errors import GpuSchedError
from ..hardware.cuda import cuda_is_initialised
from ..hardware.survey import find_charmrun, survey
from ..runner import script
from . import libcharm, messages, runtime
from .agent import Agent
from .node import SCHEDULER_PE, Node, PoolMailbox, say
from .scheduler import ConstantWorkersPerHostPoolScheduler
from .storage import Storage
from .worker import Worker

_REMINDER_SECONDS = 3
_LIBRARY_FOLDERS = os.path.dirname(charm4py.__file__), os.path.dirname(os.path.dirname(__file__))


class Services:
    """This PE's share of the pool. Which role it plays is settled when the pool starts."""

    here: "Services | None" = None

    def __init__(self, node: Node, cuda_initialised_before_fork: bool) -> None:
        Services.here = self
        self.node = node
        self.storage = Storage(node)
        self._cuda_initialised = cuda_initialised_before_fork
        self._scheduler: Any = None
        self._worker: Worker | None = None
        self._globals: dict[tuple[str, str], object] = {}
        node.on({messages.Hello: self._on_hello, messages.Introduce: self._on_introduce})
        node.on({messages.Bind: self._on_bind, messages.Quit: lambda _: os._exit(1)})
        node.on({messages.Discard: lambda discard: self.storage.free(discard.values)})
        node.on({messages.Exit: lambda exit: node.loop.call_soon(lambda: node.exit_now(exit.code))})

    def note_globals(self, module: str, values: dict[str, object]) -> None:
        for name, value in values.items():
            if self._worker is None:
                self._globals[module, name] = value
            else:
                self._worker.update_global(module, name, value)

    def _on_hello(self, _: messages.Hello) -> None:
        if self._scheduler is None:
            self._scheduler = Chare(ConstantWorkersPerHostPoolScheduler, onPE=SCHEDULER_PE)
        self._scheduler.greet(self.node.sender)

    def _on_introduce(self, _: messages.Introduce) -> None:
        seen = survey(self.node.pe)
        seen = replace(seen, cuda_initialised=seen.cuda_initialised or self._cuda_initialised)
        introduction = messages.Introduction(seen, os.getpid(), self.node.runtime.endpoint)
        self.node.send(SCHEDULER_PE, introduction)

    def _on_bind(self, bind: messages.Bind) -> None:
        self.storage.host = bind.host
        is_agent = self.node.pe == bind.host.agent_pe
        addresses = {host: endpoint[0] for host, endpoint in bind.peers.items() if endpoint}
        charmrun = find_charmrun() if is_agent and addresses else None
        self.node.runtime.post_watchdog(
            addresses, bind.settings.host_timeout, charmrun.pid if charmrun else None
        )
        if is_agent:
            Agent(self.node, bind)
        else:
            self._worker = Worker(self.node, self.storage, bind)
            for (module, name), value in self._globals.items():
                self._worker.update_global(module, name, value)
        self.node.send(SCHEDULER_PE, messages.Bound())


def install() -> None:
    """Call just before `charm.start`, which forks the PEs."""
    remembered = script.remember()
    cuda_initialised = cuda_is_initialised()
    old_sockets = libcharm.internet_sockets()

    # Charm4py collects garbage several times as it starts, which in forked PEs copies every page.
    must_thaw = gc.get_freeze_count() < 1000  # Python 3.12 freezes a few; more are the script's.
    if must_thaw:
        gc.freeze()

    def on_creation(mailbox: PoolMailbox) -> None:
        if must_thaw:
            mailbox.thisProxy[charm.myPe()].thaw()
        Services(Node(mailbox, remembered, old_sockets), cuda_initialised)

    Node.on_creation = on_creation
    charm.register(PoolMailbox, (GROUP,))
    charm.register(ConstantWorkersPerHostPoolScheduler, (ARRAY,))
    _hook_creation()
    _hook_update_globals()
    charm.exit = _exit
    charm.handleGeneralError = _report_uncaught


def _hook_creation() -> None:
    stock = charm._createInternalChares

    def create_internal_chares() -> None:
        stock()
        Group(PoolMailbox)
        if main := charm.entry_func:
            charm.entry_func = lambda args: _run_main(main, args)

    charm._createInternalChares = create_internal_chares


def _run_main(main: Callable[[list[str]], object], args: list[str]) -> None:
    """Chares may go on working after main(), but more often the exit has been forgotten."""
    main(args)
    if Node.here and Node.here.is_awake:
        reminder = "main() has returned. The program goes on until something calls charm.exit()."
        Node.here.loop.call_later(_REMINDER_SECONDS, lambda: say(reminder))


def _hook_update_globals() -> None:
    remote = sys.modules["charm4py.charm"].CharmRemote
    stock = remote.updateGlobals

    def update_globals(self: object, *args: Any) -> None:
        """Its arguments are names and values in turn, then the module's name."""
        stock(self, *args)
        if Services.here is not None:
            Services.here.note_globals(args[-1], dict(zip(args[:-1:2], args[1::2], strict=True)))

    remote.updateGlobals = update_globals


def _exit(exit_code: int = 0) -> NoReturn:
    """Once the pool is in use, the scheduler ends the program, after its runners."""
    node = Node.here
    if node is None or not node.is_awake:
        type(charm).exit(charm, exit_code)
    else:
        node.send(SCHEDULER_PE, messages.Exit(exit_code))
    runtime.park_for_ever()


def _report_uncaught() -> None:
    """A Python traceback with its causes, where Charm4py would abort with pages of C frames."""
    error = sys.exc_info()[1]
    ours = isinstance(error, GpuSchedError) or "_CHARM_GPUSCHED_RUN_ID" in os.environ
    if error is None or charm.interactive or not (ours or (Node.here and Node.here.is_awake)):
        type(charm).handleGeneralError(charm)
        return
    frames = error.__traceback__
    while frames and _is_library_frame(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    if remote := getattr(error, "remote_stacktrace", None):
        print(f"Traceback on PE {remote[0]}:\n{remote[1]}", file=sys.stderr)
    report = traceback.TracebackException(type(error), error, frames or error.__traceback__)
    if frames and (isinstance(error, GpuSchedError) or hasattr(error, "partial_results")):
        while _is_library_frame(report.stack[-1].filename):  # Raised on purpose: how is no news.
            report.stack.pop()
    print("".join(report.format()), end="", file=sys.stderr)
    if frames is None:
        os._exit(1)  # The pool itself has failed, and cannot be trusted to end the program.
    _exit(1)


def _is_library_frame(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS) or path.endswith(".pyx")
