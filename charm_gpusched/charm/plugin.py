"""Joins api/ to the PEs, and both to Charm4py's start, exit and globals."""

import gc
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import charm4py
from charm4py import Chare, Group, charm
from charm4py.chare import ARRAY, GROUP

from ..api import default
from ..api.calls.client import Client
from ..base.errors import ConfigError, GpuSchedError
from ..base.notices import say
from ..base.program import script
from ..base.program.user_code import PACKAGE_FOLDER
from ..base.settings.loading import configure
from ..hosts.cuda import cuda_is_initialised
from ..launch.caller import RUN_OPTIONS, Caller
from . import stock_pool
from .internals import coroutines
from .internals.transport import internet_sockets
from .messages import Exit
from .pe import Pe
from .router import SCHEDULER_PE
from .scheduler_pe.chare import ConstantWorkersPerHostPoolScheduler
from .scheduler_pe.server import Server

_REMINDER_SECONDS = 3
_FAILED_EXIT_SECONDS = 5
_LIBRARY_FOLDERS = os.path.dirname(charm4py.__file__), PACKAGE_FOLDER


class Unfreezer(Chare):  # type: ignore[misc]
    """A group that undoes `gc.freeze`, by a message: that arrives when Charm4py has started."""

    def __init__(self) -> None:
        self.thisProxy[charm.myPe()].unfreeze()

    def unfreeze(self) -> None:
        gc.unfreeze()


def install(caller: Caller | None = None) -> None:
    """Call just before `charm.start`, which forks the PEs. A `caller` makes it the plain form."""
    _start_again_if_taken_for_plain()
    users_script = None if caller else script.remember()
    if caller:
        configure(**caller.settings)
    found, is_freezing = (internet_sockets(), cuda_is_initialised()), _freeze_objects()
    charm.register(Unfreezer, (GROUP,))
    charm.register(ConstantWorkersPerHostPoolScheduler, (GROUP, ARRAY))
    register = charm.registerMainModule

    def register_and_plug_in() -> None:
        """Charm++ calls this on each PE, before `main()` starts on any."""
        register()
        _Plugin(Pe(users_script, *found, bool(caller)), caller, is_freezing)

    charm.registerMainModule = register_and_plug_in
    stock_pool.extend_calls()


def _freeze_objects() -> bool:
    """Charm4py collects garbage several times as it starts, which in forked PEs copies every page.

    False if the script has frozen them itself. Python 3.12 starts with a few frozen.
    """
    if is_ours := gc.get_freeze_count() < 1000:
        gc.freeze()
    return is_ours


def _start_again_if_taken_for_plain() -> None:
    """`run` goes by a script's imports, and cannot see those that an installed package makes."""
    run = json.loads(os.environ.get(RUN_OPTIONS, "{}"))
    if run.get("pid") == os.getpid() and run["as_charm4py"]:
        del os.environ[RUN_OPTIONS]
        sys.stdout.flush()
        os.chdir(run["directory"])
        os.execv(sys.executable, [sys.executable, "-m", "charm_gpusched", *run["as_charm4py"]])


class _Plugin:
    def __init__(self, pe: Pe, caller: Caller | None, must_unfreeze: bool) -> None:
        self._pe = pe
        self._caller = caller
        self._server: Server | None = None
        self._must_unfreeze = must_unfreeze
        self._client: Client | None = None
        self._connecting = threading.Lock()
        default.provide(self._get_client)
        stock_pool.extend_waits(pe)
        if pe.router.pe == SCHEDULER_PE:
            self._hook_creation()
        else:
            pe.user_chares.watch()
        self._hook_update_globals()
        charm.exit = self._exit
        charm.handleGeneralError = self._report_uncaught

    def _get_client(self) -> Client:
        if self._client is None:
            if charm.options.profiling:
                raise ConfigError(
                    "The pool cannot run under charm.options.profiling, which expects all work to "
                    "happen in entry methods. Turn it off, and see `charm-gpusched report` for a "
                    "timeline."
                )
            with self._connecting:
                self._client = self._client or Client(self._pe.connect)
        return self._client

    def _hook_creation(self) -> None:
        stock, pe = charm._createInternalChares, self._pe

        def create_internal_chares() -> None:
            stock()
            if self._must_unfreeze:
                Group(Unfreezer)
            # A lone chare would be made only when main() first yields, which it may never do.
            # A group's member on this PE, which is PE 0, exists at once.
            group = Group(ConstantWorkersPerHostPoolScheduler)
            program = self._caller or pe.script
            argv = program.argv if program else ["app.py"]
            self._scheduler = group.ckLocalBranch()
            self._scheduler.serve(pe, argv, self._leave)
            pe.user_chares.watch()
            if self._caller:
                self._server = Server(pe, self._caller.socket_path)
            elif main := charm.entry_func:
                charm.entry_func = lambda args: self._run_main(main, args)

        charm._createInternalChares = create_internal_chares

    def _run_main(self, main: Callable[[list[str]], object], args: list[str]) -> None:
        """Chares may go on working after main(), but more often the exit has been forgotten."""
        main(args)
        if self._pe.is_awake:
            reminder = (
                "main() has returned. The program goes on until something calls charm.exit()."
            )
            self._pe.loop.call_later(_REMINDER_SECONDS, lambda: say(reminder))

    def _hook_update_globals(self) -> None:
        remote = sys.modules["charm4py.charm"].CharmRemote
        stock = remote.updateGlobals

        def update_globals(chare: object, *args: Any) -> None:
            """Its arguments are names and values in turn, then the module's name."""
            stock(chare, *args)
            self._pe.note_globals(args[-1], dict(zip(args[:-1:2], args[1::2], strict=True)))

        remote.updateGlobals = update_globals

    def _exit(self, exit_code: int = 0) -> None:
        """Once the pool is in use, the scheduler ends the program, after its runners."""
        pe = self._pe
        if not pe.is_awake:
            type(charm).exit(charm, exit_code)
        elif coroutines.on_main_thread() and pe.runtime.main_is_in_loop:
            # A signal handler has interrupted the loop, which must go on to carry out the exit.
            pe.router.send(SCHEDULER_PE, Exit(exit_code))
            return
        else:
            if self._client:
                self._client.finish_saving()
            pe.router.send(SCHEDULER_PE, Exit(exit_code))
            if not coroutines.on_main_thread():
                raise SystemExit(exit_code)
        coroutines.park_for_ever()

    def _leave(self, code: int) -> None:
        """Charm4py's own exit. It waits for every PE, so after a failure it gets a deadline."""

        def leave() -> None:
            if self._client:
                self._client.finish_saving()
            self._scheduler.exit_charm(code)

        if code:
            self._pe.loop.call_later(_FAILED_EXIT_SECONDS, lambda: os._exit(code))
        if self._server:
            self._server.when_all_is_sent(lambda: self._pe.runtime.call_on_main(leave))
        else:
            self._pe.runtime.call_on_main(leave)

    def _report_uncaught(self) -> None:
        """A Python traceback with its causes, where Charm4py would abort with pages of C frames."""
        error = sys.exc_info()[1]
        ours = isinstance(error, GpuSchedError) or "_CHARM_GPUSCHED_RUN_ID" in os.environ
        if error is None or charm.interactive or not (ours or self._pe.is_awake):
            type(charm).handleGeneralError(charm)
            return
        frames = error.__traceback__
        while frames and _is_library_frame(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        if remote := getattr(error, "remote_stacktrace", None):
            print(f"Traceback on PE {remote[0]}:\n{remote[1]}", file=sys.stderr)
        report = traceback.TracebackException(type(error), error, frames or error.__traceback__)
        if frames and (isinstance(error, GpuSchedError) or hasattr(error, "partial_results")):
            # Raised on purpose, so the pool's own frames say nothing.
            while _is_library_frame(report.stack[-1].filename):
                report.stack.pop()
        print("".join(report.format()), end="", file=sys.stderr)
        if frames is None:
            os._exit(1)  # The pool itself has failed, and cannot be trusted to end the program.
        self._exit(1)


def _is_library_frame(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS) or path.endswith(".pyx")
