"""The scheduler chare: feeds the core with events, and carries its commands to the PEs."""

import os
import shlex
import time

from charm4py import Chare, charm

from ..core import messages as m
from ..core.binding import bind
from ..core.engine import Engine
from ..core.errors import GpuSchedError
from ..core.text import printable
from ..store.runs import new_run_id
from ..store.settings import settle_settings
from . import messages
from .liveness import Liveness
from .node import SCHEDULER_PE, Node, say
from .recorder import Recorder

JOBS_PER_PE = 10**9
"""A job's id tells the PE that called it: PE 0 counts from 1, the next from this, and so on."""

_TICK_SECONDS = 0.25
_COMMAND_SECONDS = 0.1
_EXIT_SECONDS = 4
_EVENTS = (
    *(m.JobOpened, m.Submitted, m.Rejected, m.Restored, m.JobClosed, m.JobCancelled, m.Control),
    *(m.Finished, m.Failed, m.Returned, m.Exited, m.RankReady, m.Suspended, m.Woken),
    *(m.GpuObserved, m.MemoryObserved),
)


class ConstantWorkersPerHostPoolScheduler(Chare):  # type: ignore[misc]
    """Reserves the first PE of every host, and binds each other PE to one GPU of that host.

    The pool creates it on PE 0 at its first use; programs need not.
    """

    def __init__(self) -> None:
        assert Node.here is not None
        self.setMigratable(False)
        self._node = node = Node.here
        self._introductions: dict[int, messages.Introduction] = {}
        self._unbound = charm.numPes()
        self._callers: list[int] = []
        self._greeting: messages.Welcome | messages.Refusal | None = None
        self._engine: Engine | None = None
        self._events: list[object] = []
        self._vigils: dict[int, Liveness] = {}
        """By the PEs of each other host."""
        self._wants_summary = False
        self._exit: tuple[int, float] | None = None
        """The exit code, and how long to wait for the runners to go."""
        self._has_left = False
        node.on(dict.fromkeys(_EVENTS, self._on_event))
        node.on({messages.Introduction: self._on_introduction, messages.Bound: self._on_bound})
        node.on({messages.AskStatus: self._on_ask_status, messages.Exit: self._on_exit})
        node.before_flush = self._decide
        for pe in range(charm.numPes()):
            node.send(pe, messages.Introduce())

    def greet(self, pe: int) -> None:
        """Tell a PE that wants to use the pool how it has turned out, as soon as that is known."""
        if self._greeting and (self._unbound == 0 or isinstance(self._greeting, messages.Refusal)):
            self._node.send(pe, self._greeting)
        else:
            self._callers.append(pe)

    def _on_introduction(self, introduction: messages.Introduction) -> None:
        self._introductions[introduction.survey.pe] = introduction
        if len(self._introductions) == charm.numPes() and not self._exit:
            try:
                self._bind_hosts()
            except GpuSchedError as error:
                self._greeting = messages.Refusal(error)
                self._greet_callers()

    def _bind_hosts(self) -> None:
        node, met = self._node, self._introductions
        settings = settle_settings()
        # Not by arithmetic: PEs may be dealt out in blocks, round robin or unequally.
        layout = sorted(sorted(charm.getHostPes(host)) for host in range(charm.numHosts()))
        script = printable(shlex.quote(node.script.argv[0])) if node.script else "app.py"
        launched_as = os.environ.get("_CHARM_GPUSCHED_RUN_ID")
        surveys = [[met[pe].survey for pe in pes] for pes in layout]
        cluster, notices = bind(surveys, settings, script, expect_spares=bool(launched_as))
        for notice in notices:
            say(notice)
        run_id = launched_as or new_run_id()
        self._greeting = messages.Welcome(cluster, settings, run_id)
        self._recorder = Recorder(run_id, script, cluster, settings)
        self._engine = Engine(cluster, settings, time.monotonic())
        home, *away = [(host.name, met[host.agent_pe].endpoint) for host in cluster.hosts]
        self._agents = [host.agent_pe for host in cluster.hosts[1:]]
        for host, pes in zip(cluster.hosts, layout, strict=True):
            pids = frozenset(met[pe].pid for pe in pes)
            peers = dict(away if host.agent_pe == SCHEDULER_PE else [home])
            for pe in pes:
                node.send(pe, messages.Bind(host, settings, pids, peers))
            if host.agent_pe != SCHEDULER_PE:
                vigil = Liveness(host.name, met[host.agent_pe].endpoint, settings.host_timeout)
                self._vigils |= dict.fromkeys(pes, vigil)
        node.loop.every(_TICK_SECONDS, self._on_tick)
        node.loop.every(_COMMAND_SECONDS, self._poll_commands)

    def _on_bound(self, _: messages.Bound) -> None:
        self._unbound -= 1
        if not self._unbound:
            self._greet_callers()

    def _greet_callers(self) -> None:
        while self._callers:
            self._node.send(self._callers.pop(), self._greeting)

    def _on_event(self, event: object) -> None:
        if vigil := self._vigils.get(self._node.sender):
            vigil.heard()
        if isinstance(event, m.JobOpened):
            if self._exit:
                return
            self._wants_summary |= event.spec.progress
        self._events.append(event)
        self._node.flush_soon()

    def _decide(self) -> None:
        """One call to the core for all that has arrived since the last."""
        if not self._events or self._engine is None or self._has_left:
            return
        node = self._node
        events, self._events = self._events, []
        commands = self._engine.handle(events, time.monotonic())
        for pe, command in commands.for_workers:
            node.send(pe, command)
        for outcome in commands.for_callers:
            node.send(outcome.job // JOBS_PER_PE, outcome)
        for answer in commands.answers:
            if isinstance(answer.ticket, tuple):
                node.send(answer.ticket[0], answer)
            else:
                self._recorder.publish(self._engine.status(time.monotonic()))
                self._recorder.answer(answer)
        if commands.unwanted:
            node.send(node.pe, messages.Discard(commands.unwanted))
        for notice in commands.notices:
            say(notice)
        self._recorder.log(commands.log)
        if self._recorder.shows_work and not self._engine.has_work:
            # main() is about to go on, and may leave no chance to say so for a long time.
            self._recorder.publish(self._engine.status(time.monotonic()))
        if self._exit:
            node.loop.call_soon(self._leave_when_ready)

    def _on_ask_status(self, request: messages.AskStatus) -> None:
        assert self._engine is not None
        self._decide()
        status = self._recorder.completed(self._engine.status(time.monotonic()))
        self._node.send(self._node.sender, messages.Status(request.ticket, status))

    def _poll_commands(self) -> None:
        if commands := self._recorder.take_commands():
            self._events += commands
            self._node.flush_soon()

    def _on_tick(self) -> None:
        assert self._engine is not None
        for pe in self._agents:
            if self._vigils[pe].is_lost(must_answer=self._engine.has_work):
                self._give_up_on(self._vigils[pe].host)
            if not self._has_left:
                self._node.send(pe, messages.Heartbeat())
        if self._exit is None:
            self._recorder.publish(self._engine.status(time.monotonic()))
        self._events.append(m.Tick())
        self._node.flush_soon()

    def _give_up_on(self, host: str) -> None:
        assert self._engine is not None
        say(
            f"Host {host} is lost: nothing has come from it for "
            f"{self._engine.state.settings.host_timeout:g} s (host_timeout). Charm++ cannot go on "
            "without it, so the run ends. Results under checkpoint= are kept for a rerun."
        )
        if not self._has_left:
            self._recorder.publish(self._engine.status(time.monotonic()))
        os._exit(1)  # An orderly exit would wait for that host.

    def _on_exit(self, request: messages.Exit) -> None:
        if self._exit is not None:
            return
        self._exit = request.code, time.monotonic() + _EXIT_SECONDS
        if self._engine is not None:
            self._decide()
            self._last_status = self._engine.status(time.monotonic())
            self._events.append(m.Shutdown())
            self._node.flush_soon()
        self._node.loop.call_soon(self._leave_when_ready)

    def _leave_when_ready(self) -> None:
        """End the program once the runners have gone, so that their GPUs are free by then."""
        assert self._exit is not None
        code, deadline = self._exit
        if self._has_left:
            return
        if self._engine is not None:
            runners = self._engine.state.fleet.runners.values()
            if time.monotonic() < deadline and any(runner.isolated for runner in runners):
                return
            self._recorder.close(self._last_status, self._wants_summary)
        self._has_left = True
        self._node.exit_now(code)
