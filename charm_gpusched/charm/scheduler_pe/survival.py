"""Acts on the watchdog's findings: the run goes on without the lost PEs, or it ends."""

import os
import time
from collections.abc import Mapping
from typing import NoReturn

from ...base import notices
from ...base.clock import RunningClock
from ...base.model.cluster import Cluster, node_of
from ...base.program.launch_info import launch_info
from ...base.settings.fields import Settings
from ...hosts.survey import find_charmrun
from ...launch import charmrun
from ...scheduler import messages as m
from ...scheduler.policy.losses import describe_loss
from ..liveness.local_pes import ProcessId
from ..liveness.verdicts import PERIOD, LossFinding, MuteHosts, Silence
from ..liveness.watchdog import Condemn, JudgePlan, WatchdogPlan
from ..messages import CannotGoOn, PesLost, Surveyed
from ..pe import Pe
from .allocations.gateway import Gateway
from .driver import SchedulerDriver


class Survival:
    """Decides no loss itself. What PE 0 notices, it passes to the watchdog as evidence."""

    def __init__(
        self, pe: Pe, driver: SchedulerDriver | Gateway, cluster: Cluster, settings: Settings
    ) -> None:
        self.is_exiting = False
        self._pe = pe
        self._driver = driver
        self._cluster = cluster
        self._settings = settings
        self._all_pes = [number for host in cluster.hosts for number in host.pes]
        self._has_started = False
        self._silent: set[str] = set()
        self._exit_code: int | None = None
        self._mute_hosts = MuteHosts(settings.host_timeout)
        self._clock = RunningClock()
        pe.router.on({LossFinding: self._on_loss, Silence: self._on_silence})
        pe.router.on({Condemn: self._condemn, CannotGoOn: self._on_cannot_go_on})
        if cluster.hosts[1:]:
            pe.loop.every(PERIOD, self._condemn_mute_hosts)

    def note_start(self) -> None:
        """Tell the launcher that every PE has its role, and every host its watchdog."""
        self._has_started = True
        self._pe.network.tell_launcher(charmrun.WATCHED, str(self._settings.host_timeout))
        if self._settings.survive_losses:
            self._pe.network.tell_launcher(charmrun.SURVIVE)

    def force_exit_if_pes_missing(self, code: int | None) -> None:
        """End the job with this code if a PE is or goes missing, as Charm++'s exit would hang."""
        self._exit_code = code
        if code is not None and (self._pe.router.lost or self._silent):
            for host in self._silent:
                self._pe.network.tell_launcher(charmrun.ABSENT, node_of(host))
            self._pe.network.end_job(code, len(self._all_pes))

    def _on_cannot_go_on(self, message: CannotGoOn) -> None:
        if not self.is_exiting:
            end_run(message.why)

    def _on_silence(self, news: Silence) -> None:
        (self._silent.add if news.is_silent else self._silent.discard)(news.host)
        host = next(host for host in self._cluster.hosts if host.name == news.host)
        self._pe.network.mute(set(host.pes) - self._pe.router.lost, news.is_silent)
        self._driver.on_event(m.HostSilent(news.host, news.is_silent))
        self.force_exit_if_pes_missing(self._exit_code)

    def _on_loss(self, loss: LossFinding) -> None:
        router = self._pe.router
        if not (pes := tuple(pe for pe in loss.pes if pe not in router.lost)):
            return  # A restarted watchdog has found it again.
        host = self._cluster.host_of(pes[0])
        is_whole_host = router.lost.union(pes) >= set(host.pes)
        event = m.PesGone(pes, loss.reason, is_whole_host, time.time())
        news = PesLost(pes, describe_loss(host, event), loss.seconds)
        if is_whole_host:
            self._pe.network.tell_launcher(charmrun.ABSENT, node_of(host.name))
        if not self.is_exiting:
            if not self._settings.survive_losses:
                end_run(f"{news.description}. survive_losses is off")
            if not self._has_started or self._pe.watchdog is None:
                end_run(f"{news.description}. Charm++ cannot go on without it")
            if why := self._pe.user_chares.note_loss(news):
                end_run(why)
        self._driver.on_loss(event)
        for pe in self._all_pes:
            if pe != router.pe:
                router.send(pe, news)
        self._pe.on_lost(news)
        self.force_exit_if_pes_missing(self._exit_code)

    def _condemn_mute_hosts(self) -> None:
        router, timeout = self._pe.router, self._settings.host_timeout
        living = {host.name: set(host.pes) - router.lost for host in self._cluster.hosts[1:]}
        counts = {
            name: sum(router.received[pe] for pe in pes) for name, pes in living.items() if pes
        }
        for host in self._mute_hosts.find(counts, self._driver.has_work, self._clock.now()):
            reason = f"nothing has come from it for {timeout:g} s (host_timeout)"
            self._condemn(Condemn(sorted(living[host]), reason))

    def _condemn(self, order: Condemn) -> None:
        if self._pe.watchdog:
            self._pe.watchdog.condemn(order)
        else:  # A build without charmrun has no watchdog, and the loss ends its run.
            self._on_loss(LossFinding(order.pes, order.reason, 0))


def plan_watchdogs(
    pe: Pe, cluster: Cluster, settings: Settings, found: Mapping[int, Surveyed]
) -> dict[int, WatchdogPlan]:
    """Return the plan of each host's watchdog, by the agent that is to start it."""
    if pe.network.charmrun is None:
        return {}
    others = {host.name: str(found[host.agent_pe].address) for host in cluster.hosts[1:]}
    process = find_charmrun() if others and not pe.network.has_launcher else None
    pes_by_host = {host.name: host.pes for host in cluster.hosts}
    judge = JudgePlan(pes_by_host, others, ProcessId.of(process.pid) if process else None)
    judge_address = str(found[pe.router.pe].address), pe.watchdog_socket.getsockname()[1]
    token = os.urandom(16)
    return {
        host.agent_pe: WatchdogPlan(
            host.name,
            token,
            judge_address,
            settings.host_timeout,
            processes={number: found[number].process for number in host.pes},
            may_kill=pe.network.has_launcher,
            judge=None if host.name in others else judge,
        )
        for host in cluster.hosts
    }


def end_run(why: str) -> NoReturn:
    """Say why this Charm++ job cannot go on, and end it at once."""
    # Straight to charmrun, as the loop will not turn again.
    sequel = ", so the run ends. Results under checkpoint= are kept for a rerun"
    notices.say(f"{why}{'' if launch_info().allocation else sequel}.")
    os._exit(1)  # An orderly exit would wait for the lost PEs.
