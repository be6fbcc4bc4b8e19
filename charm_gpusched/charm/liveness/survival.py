"""On PE 0: acts on what the watchdog has found, by going on without those PEs or ending the run."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ...base import notices
from ...base.clock import RunningClock
from ...base.model.cluster import Cluster
from ...base.settings.fields import Settings
from ...hosts.survey import find_charmrun
from ...launch import charmrun_frames as frames
from ...scheduler import messages as m
from ...scheduler.policy.losses import describe_loss
from ..internals import node_table
from ..messages import GiveUp, PesLost, Surveyed
from ..pe import Pe
from ..scheduler_pe.driver import Scheduler
from .verdicts import PERIOD, Loss, Silence, Unanswered
from .watchdog import Plan


class Survival:
    def __init__(self, pe: Pe, scheduler: Scheduler, cluster: Cluster, settings: Settings) -> None:
        self._pe = pe
        self._scheduler = scheduler
        self._cluster = cluster
        self._settings = settings
        self._has_started = self._is_exiting = False
        self._silent: set[str] = set()
        self._exit_code: int | None = None
        self._unanswered = Unanswered(settings.host_timeout)
        self._clock = RunningClock()
        pe.router.on({Loss: self._on_loss, Silence: self._on_silence})
        pe.router.on({m.PesGone: lambda event: self._condemn(event.pes, event.reason)})
        pe.router.on({GiveUp: self._on_give_up})
        if cluster.hosts[1:]:
            pe.loop.every(PERIOD, self._check_answers)

    def note_start(self) -> None:
        """Every PE has its role, and every host its watchdog."""
        self._has_started = True
        self._pe.transport.tell_relay(frames.WATCHED)
        if self._settings.survive_losses:
            self._pe.transport.tell_relay(frames.SURVIVE)

    def note_exit(self) -> None:
        self._is_exiting = True

    def stand_by_to_exit(self, code: int) -> None:
        """Charm++'s own exit waits for every PE. If one is missing, or goes missing, we end it."""
        self._exit_code = code
        self._end_job_if_it_would_hang()

    def _end_job_if_it_would_hang(self) -> None:
        if self._exit_code is not None and (self._pe.router.lost or self._silent):
            for host in self._silent:
                self._pe.transport.tell_relay(frames.ABSENT, host)
            pes = sum(len(host.pes) for host in self._cluster.hosts)
            self._pe.transport.end_job(self._exit_code, pes)

    def _on_give_up(self, message: GiveUp) -> None:
        if not self._is_exiting:
            end_run(message.why)

    def _on_silence(self, news: Silence) -> None:
        (self._silent.add if news.is_silent else self._silent.discard)(news.host)
        host = next(host for host in self._cluster.hosts if host.name == news.host)
        self._pe.transport.mute(set(host.pes) - self._pe.router.lost, news.is_silent)
        self._scheduler.on_event(m.HostSilent(*news))
        self._end_job_if_it_would_hang()

    def _on_loss(self, loss: Loss) -> None:
        router = self._pe.router
        if not (pes := tuple(pe for pe in loss.pes if pe not in router.lost)):
            return  # A new watchdog has found it again.
        host = self._cluster.host_of(pes[0])
        is_whole_host = router.lost.union(pes) >= set(host.pes)
        event = m.PesGone(pes, loss.reason, is_whole_host, time.time())
        news = PesLost(pes, describe_loss(host, event), loss.seconds)
        if is_whole_host:
            self._pe.transport.tell_relay(frames.ABSENT, host.name)
        if not self._is_exiting:
            if not self._settings.survive_losses:
                end_run(f"{news.what}. survive_losses is off")
            if not self._has_started or self._pe.watchdog is None:
                end_run(f"{news.what}. Charm++ cannot go on without it")
            if why := self._pe.user_chares.needs(news):
                end_run(why)
        self._scheduler.lose(event)
        for pe in (pe for host in self._cluster.hosts for pe in host.pes if pe != router.pe):
            router.send(pe, news)
        self._pe.on_lost(news)
        self._end_job_if_it_would_hang()

    def _check_answers(self) -> None:
        router, timeout = self._pe.router, self._settings.host_timeout
        living = {h.name: set(h.pes) - router.lost for h in self._cluster.hosts[1:]}
        counts = {
            name: sum(router.received[pe] for pe in pes) for name, pes in living.items() if pes
        }
        for host in self._unanswered.check(counts, self._scheduler.has_work, self._clock.now()):
            reason = f"nothing has come from it for {timeout:g} s (host_timeout)"
            self._condemn(sorted(living[host]), reason)

    def _condemn(self, pes: Sequence[int], reason: str) -> None:
        if self._pe.watchdog:
            self._pe.watchdog.condemn(pes, reason)
        else:
            self._on_loss(Loss(pes, reason, 0))


def watchdog_plans(
    pe: Pe, cluster: Cluster, settings: Settings, found: Mapping[int, Surveyed]
) -> dict[int, Plan]:
    """By the agent that is to start each."""
    if pe.transport.address is None:
        return {}

    def address_of(number: int) -> str:
        known = node_table.address_of(number)
        return known[0] if known else str(found[number].address)

    away = {host.name: address_of(host.agent_pe) for host in cluster.hosts[1:]}
    home = address_of(0) if away else "127.0.0.1", pe.watchdog_socket.getsockname()[1]
    token, may_kill = os.urandom(8).hex(), pe.transport.has_relay
    plans = {}
    for host in cluster.hosts:
        processes = [(number, found[number].pid, found[number].start_time) for number in host.pes]
        plans[host.agent_pe] = Plan(
            host.name, token, home, settings.host_timeout, processes, may_kill, {}, {}
        )
    charmrun = find_charmrun() if away else None
    plans[0] = plans[0]._replace(
        pes_by_host={host.name: host.pes for host in cluster.hosts},
        addresses=away,
        charmrun=charmrun.pid if charmrun else None,
    )
    return plans


def end_run(why: str) -> NoReturn:
    # Straight to charmrun, as the loop will not turn again.
    notices.say(f"{why}, so the run ends. Results under checkpoint= are kept for a rerun.")
    os._exit(1)  # An orderly exit would wait for the lost PEs.
