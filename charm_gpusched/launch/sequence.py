"""The launch sequence: get hosts, start a starter on each, count the PEs, and supervise them."""

import asyncio
import contextlib
import signal
import socket
import sys
from collections.abc import Callable, Iterator

from ..base.files import working_directory
from ..base.processes import ulimits
from ..hosts.slurm_environment import own_environment
from .fleet import Fleet
from .layout import lay_out
from .messages import Hello
from .request import LaunchRequest
from .routes import LaunchSite, Route, RoutePlan, choose_routes, scheduler_only
from .slurm import salloc
from .supervisor import Console, Supervisor


def launch(request: LaunchRequest, console: Console) -> int:
    """Run the request's program to its end, and return its exit code."""

    async def run(plan: RoutePlan) -> int:
        async with Fleet() as fleet:
            await fleet.greet(plan.routes)
            # A caller's PE 0 is on its own host, even if that is to have no worker.
            is_added = bool(request.caller) and plan.site.host not in fleet.hosts
            if is_added:
                await fleet.greet([scheduler_only(plan.site, request.settings)])
            hellos = fleet.hellos
            if request.caller:
                hellos.sort(key=lambda hello: hello.survey.host != plan.site.host)
            layout = lay_out(request, hellos, first_host_works=not is_added)
            return await Supervisor(request, layout, fleet, console).run()

    with _routes_to_hosts(request, console.tell) as plan:
        return asyncio.run(run(plan))


def survey_hosts(
    request: LaunchRequest, tell: Callable[[str], None]
) -> tuple[list[Route], list[Hello]]:
    """Take only the first steps of `launch`. Return the ways to the hosts, and what each has."""

    async def run(plan: RoutePlan) -> list[Hello]:
        async with Fleet() as fleet:
            await fleet.greet(plan.routes)
            return fleet.hellos

    with _routes_to_hosts(request, tell) as plan:
        return plan.routes, asyncio.run(run(plan))


@contextlib.contextmanager
def _routes_to_hosts(request: LaunchRequest, tell: Callable[[str], None]) -> Iterator[RoutePlan]:
    """Choose the routes, inside a new SLURM allocation if the request asks for one."""
    # Our parent may have left signals blocked, or set SIGCHLD so that exit codes are lost.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ulimits.require_room(processes=10, descriptors=24)
    with ulimits.naming_limits(), contextlib.ExitStack() as stack:
        if request.hosts.salloc_options is not None:
            stack.enter_context(salloc.allocated(request.hosts.salloc_options, tell))
        host, directory = socket.gethostname(), working_directory()
        site = LaunchSite(host, directory, sys.executable, own_environment())
        plan = choose_routes(site, request.hosts.nodes, request.settings)
        if plan.warning:
            tell(plan.warning)
        yield plan
