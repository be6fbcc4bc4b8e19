"""Sets the pool up on each PE of a Charm4py program, and takes over the program's exit."""

import os
import sys
import threading

from charm4py import Group, charm

from ..api import default
from ..api.calls.client import Client
from ..base.errors import ConfigError, GpuSchedError
from ..base.program import rerun, script
from ..base.program.launch_info import launch_info, restart_if_taken_for_plain
from ..base.settings.loading import configure
from ..hosts.cuda import cuda_is_initialised
from ..runs.records.endings import Ending
from . import stock_pool
from .internals import coroutines, hooks, port_guard
from .internals.tracebacks import print_uncaught
from .messages import ExitRequest
from .pe import Pe
from .router import SCHEDULER_PE
from .scheduler_pe.constant_workers_per_host import ConstantWorkersPerHostPoolScheduler
from .scheduler_pe.server import CallerServer

_REMINDER_SECONDS = 3
_FAILED_EXIT_SECONDS = 5


def install() -> None:
    """Call this just before `charm.start`, which may fork the PEs."""
    if caller := launch_info().caller:
        configure(**caller.settings)
    else:
        rerun.exit_if_rerun()
        rerun.mark_pe()
        restart_if_taken_for_plain()
    port_guard.install()
    found = None if caller else script.remember(), cuda_is_initialised()
    charm.register(ConstantWorkersPerHostPoolScheduler)
    hooks.skip_collections_at_start()
    hooks.on_pe_start(lambda: _Plugin(Pe(*found)))
    stock_pool.extend_calls()
    coroutines.inherit_context()


class _Plugin:
    """Hooks the pool into one PE's start, errors and exit."""

    def __init__(self, pe: Pe) -> None:
        self._pe = pe
        self._pid = os.getpid()
        self._server: CallerServer | None = None
        self._client: Client | None = None
        self._error: BaseException | None = None
        """The uncaught exception for which the program is ending."""
        self._connecting = threading.Lock()
        default.provide(self._get_client)
        stock_pool.extend_waits(pe)
        if pe.router.pe == pe.router.leader:
            hooks.before_main(self._create_scheduler)
        else:
            pe.user_chares.watch()
        hooks.on_uncaught_error(self._on_uncaught_error)
        charm.exit = self._exit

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

    def _create_scheduler(self) -> None:
        pe = self._pe
        # A lone chare would be made only when main() first yields, which it may never do.
        # A group's member on this PE exists at once.
        self._pool_chare = Group(ConstantWorkersPerHostPoolScheduler).ckLocalBranch()
        self._pool_chare.serve(pe, self._on_pool_stopped)
        pe.user_chares.watch()
        if pe.launch.allocation:
            self._pool_chare.start_pool()
        elif pe.launch.caller:
            self._server = CallerServer(pe, pe.launch.caller.socket_path)
        else:
            hooks.after_main(self._remind_to_exit)

    def _remind_to_exit(self) -> None:
        """Chares may go on working after main(), but more often the exit has been forgotten."""
        reminder = "main() has returned. The program goes on until something calls charm.exit()."
        if self._pe.is_awake:
            self._pe.loop.call_later(_REMINDER_SECONDS, lambda: self._pe.say(reminder))

    def _exit(self, exit_code: int = 0) -> None:
        """Replace `charm.exit`. Once the pool is in use, its runners must be stopped first."""
        pe = self._pe
        request = ExitRequest(exit_code, Ending.by(self._error or SystemExit(exit_code)))
        if os.getpid() != self._pid:  # A forked child ends alone, as it would without Charm4py.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_code)
        elif not pe.is_awake:
            hooks.stock_exit(exit_code)
        elif coroutines.on_main_thread() and pe.runtime.main_is_in_loop:
            # A signal handler has interrupted the loop, which must go on to carry out the exit.
            pe.router.send(SCHEDULER_PE, request)
            return
        else:
            if self._client:
                self._client.finish_saving()
            pe.router.send(SCHEDULER_PE, request)
            if not coroutines.on_main_thread():
                raise SystemExit(exit_code)
        coroutines.park_for_ever()

    def _on_pool_stopped(self, code: int) -> None:
        """End the program from PE 0, now that the runners have gone."""
        pe = self._pe

        def send_last_messages() -> None:
            if self._server:
                self._server.send_last_messages()
            pe.runtime.call_on_main(exit_charm)

        def exit_charm() -> None:
            if self._client:
                self._client.finish_saving()
            pe.notice_writer.wait()
            self._pool_chare.exit_charm(code)

        if code:  # After a failure some PE may never answer, and Charm++'s exit waits for all.
            pe.loop.call_later(_FAILED_EXIT_SECONDS, lambda: os._exit(code))
        pe.loop.call_soon(send_last_messages)

    def _on_uncaught_error(self, error: BaseException) -> bool:
        """Print it and exit, unless this is a stock program, for which nothing may change."""
        if not (isinstance(error, GpuSchedError) or self._pe.launch.run_id or self._pe.is_awake):
            return False
        if not print_uncaught(error):
            os._exit(1)  # The pool itself has failed, and cannot be trusted to end the program.
        self._error = error
        self._exit(1)
        return True
