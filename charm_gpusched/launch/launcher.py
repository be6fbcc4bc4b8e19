"""The process behind a plain `Pool`. It does what `charm-gpusched run` does, for PEs that serve.

It has a session of its own, so that the caller's signals and terminal stay the caller's. It reads a
pickled `LaunchRequest` from its input. What it writes to standard output is shown at once, and what
it writes to standard error becomes the caller's exception if the pool fails.
"""

import contextlib
import os
import pickle
import signal
import socket
import sys
import threading
import time

import psutil

from ..base.errors import GpuSchedError
from ..base.files import working_directory
from ..hosts.slurm_environment import own_environment
from ..runs.records.record import new_run_id
from . import processes
from .caller import Caller
from .fleet import Fleet
from .layout import at_most, lay_out
from .messages import Resume, Suspend
from .request import LaunchRequest
from .routes import LaunchSite, choose_routes, scheduler_only
from .slurm import salloc
from .supervisor import Supervisor

_SERVE = "-m", "charm_gpusched.charm.serve"
_POLL_SECONDS = 0.1
_ORDERLY_EXIT_SECONDS = 1
"""After the caller's death, time for PE 0 to notice it too and close the run's record."""


class _Diagnostics:
    merged = True

    def write(self, descriptor: int, data: bytes) -> None:
        with contextlib.suppress(OSError):  # The caller has gone.
            while data:
                data = data[os.write(2, data) :]


def main() -> int:
    request: LaunchRequest = pickle.load(sys.stdin.buffer)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, request.cores)
    processes.in_background(lambda: _end_with(request.caller_pid))
    try:
        if request.salloc_options is None:
            return _run(request)
        with salloc.allocated(request.salloc_options, _tell):
            return _run(request)
    except GpuSchedError as error:
        _Diagnostics().write(2, f"{error}\n".encode(errors="replace"))
        return 1
    finally:
        with contextlib.suppress(OSError):  # If the caller was killed before PE 0 had connected.
            os.unlink(request.socket_path)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(request.socket_path))


def _run(request: LaunchRequest) -> int:
    origin = LaunchSite(
        socket.gethostname(), working_directory(), sys.executable, own_environment()
    )
    routes = choose_routes(origin, request.nodes, request.settings)
    for warning in filter(None, (route.warning for route in routes)):
        _tell(warning)
    with Fleet(routes) as fleet:
        hellos = fleet.greet()
        # PE 0 is on the caller's host, even if that is to have no worker.
        has_workers_here = any(hello.survey.host == origin.host for hello in hellos)
        if not has_workers_here:
            hellos = fleet.greet([scheduler_only(origin, request.settings)])
        hellos.sort(key=lambda hello: hello.survey.host != origin.host)
        settings = at_most(request.most_workers, hellos, request.settings)
        layout = lay_out(
            [hello.survey for hello in hellos],
            settings,
            request.cpu_workers,
            all_cpu_workers=request.most_workers,
            first_host_works=has_workers_here,
        )
        caller = Caller(request.socket_path, request.argv, vars(settings))
        variables = {"_CHARM_GPUSCHED_RUN_ID": new_run_id(), Caller.VARIABLE: caller.encode()}
        if request.caller_draws_bars:
            variables["_CHARM_GPUSCHED_LIVE_BAR"] = "1"
        processes.in_background(lambda: _suspend_with(request.caller_pid, fleet.inbox))
        return Supervisor(fleet, layout, _SERVE, _Diagnostics()).run(variables)


def _end_with(caller: int) -> None:
    """Not by a pipe, which the caller's forked children would keep open."""
    while os.getppid() == caller:
        time.sleep(_POLL_SECONDS)
    time.sleep(_ORDERLY_EXIT_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _suspend_with(caller: int, inbox: processes.Inbox) -> None:
    """Ctrl-Z reaches only the caller, whose signals are its own. So we look at its state."""
    with contextlib.suppress(psutil.Error):
        process, was_stopped = psutil.Process(caller), False
        while True:
            if (process.status() == psutil.STATUS_STOPPED) != was_stopped:
                was_stopped = not was_stopped
                inbox.put(Suspend() if was_stopped else Resume())
            time.sleep(_POLL_SECONDS)
    inbox.put(Resume())  # The caller has gone, and PE 0 is to close the run's record.


def _tell(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(1, f"charm_gpusched: {text}\n".encode(errors="replace"))


if __name__ == "__main__":
    sys.exit(main())
