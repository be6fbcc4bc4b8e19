"""The launch sequence: get hosts, start a starter on each, count the PEs, and supervise them."""

import asyncio
import contextlib
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..base.errors import GpuSchedError
from ..base.files import working_directory
from ..base.processes import ulimits
from ..hosts.slurm_environment import own_environment
from .fleet import Fleet
from .layout import lay_out
from .messages import Hello
from .request import LaunchRequest
from .routes import LaunchSite, Route, choose_routes, scheduler_only
from .slurm import salloc
from .supervisor import Console, Supervisor

Tell = Callable[[str], None]
T = TypeVar("T")


def launch(request: LaunchRequest, console: Console) -> int:
    """Run the request's program to its end, and return its exit code."""

    async def run(site: LaunchSite, fleet: Fleet) -> int:
        has_workers_here = any(hello.survey.host == site.host for hello in fleet.hellos)
        # A caller's PE 0 is on its own host, even if that is to have no worker.
        if request.caller and not has_workers_here:
            await fleet.greet([scheduler_only(site, request.settings)])
        hellos = fleet.hellos
        if request.caller:
            hellos.sort(key=lambda hello: hello.survey.host != site.host)
        layout = lay_out(request, hellos, first_host_works=has_workers_here or not request.caller)
        code = await Supervisor(request, layout, fleet, console).run()
        if code and console.report:  # Or the SLURM job would count as given back.
            raise GpuSchedError(f"The pool's processes have failed, with exit code {code}.")
        return code

    return _with_starters(request, console.tell, run, console.report)


def survey_hosts(request: LaunchRequest, tell: Tell) -> tuple[list[Route], list[Hello]]:
    """Take only the first steps of `launch`. Return the ways to the hosts, and what each has."""

    async def survey(_: LaunchSite, fleet: Fleet) -> tuple[list[Route], list[Hello]]:
        return fleet.routes, fleet.hellos

    return _with_starters(request, tell, survey)


def _with_starters(
    request: LaunchRequest,
    tell: Tell,
    work: Callable[[LaunchSite, Fleet], Awaitable[T]],
    report: salloc.Report | None = None,
) -> T:
    """Get a SLURM allocation if the request asks for one, greet every host, and do `work`."""

    async def greet_and_work(site: LaunchSite, routes: list[Route]) -> T:
        async with Fleet() as fleet:
            await fleet.greet(routes)
            return await work(site, fleet)

    # Our parent may have left signals blocked, or set SIGCHLD so that exit codes are lost.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ulimits.require_room(processes=10, descriptors=24)
    with ulimits.naming_limits(), contextlib.ExitStack() as stack:
        if request.hosts.salloc_options is not None and not request.is_scheduler_only:
            # Without a report, no task runs again elsewhere, so nobody waits for the job's end.
            host_timeout = request.settings.host_timeout if report else 0
            report = report or salloc.telling_why_it_waits(tell)
            stack.enter_context(
                salloc.allocated(request.hosts.salloc_options, report, host_timeout)
            )
        host, directory = socket.gethostname(), working_directory()
        site = LaunchSite(
            host, directory, sys.executable, own_environment(), needs_directory=not request.caller
        )
        if request.is_scheduler_only:
            routes = [scheduler_only(site, request.settings)]
        else:
            routes = choose_routes(site, request.hosts.nodes, request.settings, tell)
        return asyncio.run(greet_and_work(site, routes))
