"""On PE 0: starts the pool at its first use, by surveying every PE and binding it to its role."""

import os
import shlex
from collections.abc import Callable, Sequence

from charm4py import Chare, charm

from ...api.connection import Refusal, Welcome
from ...base.errors import GpuSchedError
from ...base.settings.loading import settle_settings
from ...base.text import printable
from ...hosts.binding.bind import bind
from ...runs.records.record import new_run_id
from ..liveness.survival import Survival, watchdog_plans
from ..messages import JOBS_PER_PE, AskSurvey, Bind, Bound, Connect, Exit, Exiting, Surveyed
from ..pe import Pe
from .driver import Scheduler


class ConstantWorkersPerHostPoolScheduler(Chare):  # type: ignore[misc]
    """Reserves the first PE of every host, and binds each other PE to one GPU of that host.

    The pool creates it on PE 0; programs need not. It takes the pool's messages from the router,
    not as entry methods, which could not run while `main()` does.
    """

    def serve(self, pe: Pe, argv: Sequence[str], leave: Callable[[int], None]) -> None:
        """Stands in for the constructor, whose arguments Charm4py would pickle."""
        self._pe = pe
        self._router = router = pe.router
        self._argv = argv
        self._leave = leave
        self._callers: list[int] = []
        self._surveys: dict[int, Surveyed] = {}
        self._unbound = charm.numPes()
        self._greeting: Welcome | Refusal | None = None
        self._scheduler: Scheduler | None = None
        self._survival: Survival | None = None
        self._has_started = self._is_exiting = False
        router.on({Connect: self._on_connect, Surveyed: self._on_surveyed})
        router.on({Bound: self._on_bound, Exit: self._on_exit})

    def exit_charm(self, code: int) -> None:
        """On the main thread, when the pool has nothing more to do."""
        if self._survival:
            self._survival.stand_by_to_exit(code)
        type(charm).exit(charm, code)

    def _on_connect(self, _: Connect) -> None:
        self._callers.append(self._router.sender)
        self._greet_if_ready()
        if not self._has_started:
            self._has_started = True
            for pes in _layout():
                for pe in pes:
                    self._router.send(pe, AskSurvey(with_links=pe == pes[0]))

    def _on_surveyed(self, surveyed: Surveyed) -> None:
        self._surveys[surveyed.survey.pe] = surveyed
        if len(self._surveys) == charm.numPes() and not self._is_exiting:
            try:
                self._greeting = self._bind_hosts()
            except GpuSchedError as error:
                self._greeting, self._unbound = Refusal(error), 0
                self._greet_if_ready()

    def _bind_hosts(self) -> Welcome:
        found, settings = self._surveys, settle_settings()
        layout = _layout()
        script = printable(shlex.quote(self._argv[0]))
        launched_as = os.environ.get("_CHARM_GPUSCHED_RUN_ID")
        surveys = [[found[pe].survey for pe in pes] for pes in layout]
        cluster, notices = bind(surveys, settings, script, expect_spares=bool(launched_as))
        for notice in notices:
            self._pe.say(notice)
        run_id = launched_as or new_run_id()
        about = {"run": run_id, "script": script, "arguments": list(self._argv[1:]), **_slurm_job()}
        pe = self._pe
        self._scheduler = Scheduler(pe.loop, pe.router, cluster, settings, about, pe.say)
        self._survival = Survival(pe, self._scheduler, cluster, settings)
        plans = watchdog_plans(pe, cluster, settings, found)
        for host, pes in zip(cluster.hosts, layout, strict=True):
            pids = frozenset(found[number].pid for number in pes)
            for number in pes:
                self._router.send(number, Bind(host, settings, pids, plans.get(number)))
        return Welcome(cluster, settings, run_id, first_job=1)

    def _on_bound(self, _: Bound) -> None:
        self._unbound -= 1
        if not self._unbound and self._survival:
            self._survival.note_start()
        self._greet_if_ready()

    def _greet_if_ready(self) -> None:
        while self._callers and not self._unbound:
            pe, greeting = self._callers.pop(), self._greeting
            if isinstance(greeting, Welcome):
                greeting = greeting._replace(first_job=pe * JOBS_PER_PE + 1)
            self._router.send(pe, greeting)

    def _on_exit(self, request: Exit) -> None:
        if self._is_exiting:
            return
        self._is_exiting = True
        for pe in range(charm.numPes()) if self._has_started else ():
            self._router.send(pe, Exiting(request.code))
        if self._scheduler and self._survival:
            self._survival.note_exit()
            self._scheduler.shut_down(lambda: self._leave(request.code))
        else:
            self._leave(request.code)


def _layout() -> list[list[int]]:
    """Each host's PEs. Not by arithmetic: they may be dealt out in blocks, in turn or unequally."""
    return sorted(sorted(charm.getHostPes(host)) for host in range(charm.numHosts()))


def _slurm_job() -> dict[str, str | None]:
    """The job's id, and for an element of an array also the name that squeue shows."""
    array = [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    return {
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "slurm_array_element": "_".join(array) if all(array) else None,
    }
