"""Starts the pool at its first use, by surveying every PE and binding it to its role."""

import os
import shlex
from collections.abc import Callable
from dataclasses import replace

from charm4py import Chare, charm

from ...api.connection import Refusal, Welcome
from ...base.errors import GpuSchedError
from ...base.model.cluster import Cluster, Host, Survey, host_in_job
from ...base.processes import environment
from ...base.program.user_code import is_users_file
from ...base.settings.fields import Settings
from ...base.settings.loading import settle_settings
from ...base.text import printable
from ...hosts.binding.bind import bind
from ...runs.records.record import new_run_id
from ..internals import hooks
from ..messages import JOBS_PER_PE, AskSurvey, Bind, Bound, Connect, Exiting, ExitRequest, Surveyed
from ..pe import Pe
from ..router import SCHEDULER_PE
from .allocations.gateway import Gateway
from .allocations.hub import Hub
from .driver import SchedulerDriver
from .survival import Survival, end_run, plan_watchdogs


class ConstantWorkersPerHostPoolScheduler(Chare):  # type: ignore[misc]
    """Reserves the first PE of every host, and binds each other PE to one GPU of that host.

    The pool creates it on PE 0; programs need not. It takes the pool's messages from the router,
    not as entry methods, which could not run while `main()` does. In an allocation that joins
    another job's scheduler, it starts a gateway in place of a scheduler.
    """

    def serve(self, pe: Pe, on_stopped: Callable[[int], None]) -> None:
        """Set the chare up, which its constructor cannot: Charm4py would pickle the arguments.

        `on_stopped` is called with the exit code, once the pool has stopped for the program's end.
        """
        self._pe = pe
        self._router = router = pe.router
        self._on_stopped = on_stopped
        self._ungreeted: list[int] = []
        self._surveys: dict[int, Surveyed] = {}
        self._unbound = charm.numPes()
        self._greeting: Welcome | Refusal | None = None
        self._driver: SchedulerDriver | None = None
        self._gateway: Gateway | None = None
        self._survival: Survival | None = None
        self._has_started = self._is_exiting = False
        router.on({Connect: self._on_connect, Surveyed: self._on_surveyed})
        router.on({Bound: self._on_bound, ExitRequest: self._on_exit})

    def start_pool(self) -> None:
        """Survey the PEs, unless that has begun. They are bound once all have answered."""
        if not self._has_started:
            self._has_started = True
            self._pe.wake_up()
            for pes in self._layout():
                for pe in pes:
                    self._router.send(pe, AskSurvey(with_links=pe == pes[0]))

    def exit_charm(self, code: int) -> None:
        """End the program. Call this on the main thread, after the pool has stopped."""
        if self._survival:
            self._survival.force_exit_if_pes_missing(code)
        hooks.stock_exit(code)

    def _on_connect(self, _: Connect) -> None:
        self._ungreeted.append(self._router.sender)
        self._greet_if_ready()
        self.start_pool()

    def _on_surveyed(self, surveyed: Surveyed) -> None:
        self._surveys[surveyed.survey.pe] = surveyed
        if len(self._surveys) == charm.numPes() and not self._is_exiting:
            try:
                self._greeting = self._bind_hosts()
            except GpuSchedError as error:
                if self._pe.launch.allocation:
                    end_run(str(error).rstrip("."))
                self._greeting, self._unbound = Refusal(error), 0
                self._greet_if_ready()

    def _bind_hosts(self) -> Welcome:
        """Choose each PE's role, start the scheduler or the gateway, and tell the PEs."""
        pe, found, layout, settings = self._pe, self._surveys, self._layout(), settle_settings()
        caller, run_id = pe.launch.caller, pe.launch.run_id or new_run_id()
        cluster = self._choose_roles([[found[n].survey for n in pes] for pes in layout], settings)
        driver: SchedulerDriver | Gateway
        if caller and pe.launch.allocation:
            driver = self._gateway = Gateway(pe, caller.hub_path, cluster)
        else:
            driver = self._driver = _start_scheduler(pe, cluster, settings, run_id)
        self._survival = Survival(pe, driver, cluster, settings)
        plans = plan_watchdogs(pe, cluster, settings, found)
        for host, pes in zip(cluster.hosts, layout, strict=True):
            pids = frozenset(found[number].process.pid for number in pes)
            caller_pid = (caller.pid if caller else os.getpid()) if pe.router.pe in pes else None
            for number in pes:
                self._router.send(number, Bind(host, settings, pids, caller_pid, plans.get(number)))
        return Welcome(cluster, settings, run_id, 1, caller.allocations if caller else None)

    def _choose_roles(self, surveys: list[list[Survey]], settings: Settings) -> Cluster:
        launch = self._pe.launch
        if launch.allocation:
            job = os.environ["SLURM_JOB_ID"]
            surveys = [
                [replace(s, host=host_in_job(s.host, job)) for s in host] for host in surveys
            ]
        elif launch.caller and launch.caller.allocations:  # All workers are still to come.
            return Cluster((Host(surveys[0][0].host, SCHEDULER_PE, (), (), (), 0, 0),))
        script = printable(shlex.quote(_argv(self._pe)[0]))
        cluster, notices = bind(surveys, settings, script, expect_surplus_pes=bool(launch.run_id))
        for notice in notices:
            self._pe.say(notice)
        return cluster

    def _layout(self) -> list[list[int]]:
        """Return each host's PEs, which may have been dealt out in blocks, in turn or unequally."""
        by_host = (charm.getHostPes(host) for host in range(charm.numHosts()))
        return sorted(sorted(self._router.pe + pe for pe in pes) for pes in by_host)

    def _on_bound(self, _: Bound) -> None:
        self._unbound -= 1
        if not self._unbound and self._survival:
            self._survival.note_start()
            if self._gateway:
                self._gateway.note_start()
        self._greet_if_ready()

    def _greet_if_ready(self) -> None:
        while self._ungreeted and not self._unbound:
            pe, greeting = self._ungreeted.pop(), self._greeting
            if isinstance(greeting, Welcome):
                greeting = greeting._replace(first_job=pe * JOBS_PER_PE + 1)
            self._router.send(pe, greeting)

    def _on_exit(self, request: ExitRequest) -> None:
        if self._is_exiting:
            return
        self._is_exiting = True
        for pe in range(charm.numPes()) if self._has_started else ():
            self._router.send(pe, Exiting(request.code))
        if self._driver and self._survival:
            self._survival.is_exiting = True
            self._driver.shut_down(request.ending, lambda: self._on_stopped(request.code))
        else:
            self._on_stopped(request.code)


def _start_scheduler(pe: Pe, cluster: Cluster, settings: Settings, run_id: str) -> SchedulerDriver:
    path, *arguments = _argv(pe)
    directory = (pe.script.directory if pe.script else environment.directory()) or ""
    script = printable(shlex.quote(path))
    about = {"run": run_id, "script": script, "arguments": arguments, **_slurm_job()}
    about |= {"name": settings.name, "directory": directory}
    file = os.path.join(directory, path)
    code = os.path.dirname(file) if is_users_file(file) else directory
    driver = SchedulerDriver(pe.loop, pe.router, cluster, settings, about, code, pe.say)
    if (caller := pe.launch.caller) and caller.allocations:
        Hub(pe, caller.hub_path, driver)
    return driver


def _argv(pe: Pe) -> list[str]:
    program = pe.launch.caller or pe.script
    return list(program.argv) if program else ["app.py"]


def _slurm_job() -> dict[str, str | None]:
    """Return the SLURM job's id, and for an element of an array the name that squeue shows."""
    array = [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    return {
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "slurm_array_element": "_".join(array) if all(array) else None,
    }
