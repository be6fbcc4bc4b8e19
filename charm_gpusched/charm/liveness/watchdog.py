"""The one process on each host that watches its PEs, and ends them when they must go.

It is a process because a PE may hold the GIL: in a long native call, or in Charm++'s own loop,
which retries for ever to send to a host that there is no route to. Watchdogs speak UDP, as
Charm++ does, so they get through wherever it does. The one on PE 0's host holds the `Judge`.
"""

import contextlib
import json
import os
import pickle
import select
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...base.clock import RunningClock
from ...base.notices import notice
from ...base.processes import reaper
from ...launch import charmrun
from .local_pes import LocalPes, ProcessId, send_signal
from .verdicts import PERIOD, Heartbeat, HostLease, Judge, Verdict

MESSAGE_BYTES = 1 << 20
_GRACE_SECONDS = 1


class JudgePlan(NamedTuple):
    """What only the watchdog on PE 0's host needs to know."""

    pes_by_host: dict[str, tuple[int, ...]]
    addresses: dict[str, str]
    """The address of each other host."""
    charmrun: ProcessId | None
    """The charmrun process, if there is one and it runs on this host."""


class WatchdogPlan(NamedTuple):
    """The agent's first message to its watchdog."""

    host: str
    token: bytes
    """Random bytes that begin each of this run's datagrams."""
    judge_address: tuple[str, int]
    timeout: float
    processes: dict[int, ProcessId]
    """The process of each PE on this host."""
    may_kill: bool
    """True if the job outlives a PE's death. Otherwise a PE that must go is only stopped."""
    judge: JudgePlan | None


class Condemn(NamedTuple):
    """Evidence for the judge that some PEs are of no more use, though they live.

    It comes from PE 0, or through that from a worker which is stuck.
    """

    pes: Sequence[int]
    reason: str


class _Watchdog:
    def __init__(
        self,
        plan: WatchdogPlan,
        agent: socket.socket,
        datagrams: socket.socket,
        to_charmrun: socket.socket,
    ) -> None:
        self._plan = plan
        self._agent = agent
        self._datagrams = datagrams
        self._to_charmrun = to_charmrun
        self._pes = LocalPes(plan.processes)
        self._clock = RunningClock()
        self._judge = Judge(plan.judge.pes_by_host, plan.timeout) if plan.judge else None
        self._lease = HostLease(plan.timeout)
        self._condemned: set[int] = set()
        self._all_ended_at: float | None = None
        self._last_had_routes = 0.0
        self._is_needed = True

    def run(self) -> None:
        """Watch until the job is over for this host, or charmrun or the starter hangs up."""
        poll = select.poll()
        poll.register(self._to_charmrun, select.POLLRDHUP)
        poll.register(self._datagrams, select.POLLIN)
        poll.register(self._agent, select.POLLIN)
        now = next_beat = 0.0
        while self._is_needed:
            ready = dict(poll.poll(1000 * max(0, next_beat - now)))
            now = self._clock.now()
            if self._to_charmrun.fileno() in ready:
                return
            if self._agent.fileno() in ready and not self._read_from_agent():
                poll.unregister(self._agent)
                next_beat = now
            for sender, fields in self._read_datagrams():
                if self._judge:
                    self._send(self._judge.observe(Heartbeat(*fields), now), sender)
                else:
                    self._on_verdict(Verdict(*fields))
            if now >= next_beat:
                next_beat = now + PERIOD
                self._beat(now)

    def end_remaining_pes(self) -> None:
        self._to_charmrun.close()  # If PE 0 has died, charmrun learns of it only now.
        pes, every_pe = self._pes, set(self._plan.processes)
        deadline = time.monotonic() + _GRACE_SECONDS  # At a normal end they go by themselves.
        while every_pe - pes.dead() - pes.stopped() and time.monotonic() < deadline:
            time.sleep(0.005)
        if every_pe - pes.dead():
            pes.end(every_pe, signal.SIGKILL, self._clock.now())
        if self._judge is None:  # Perhaps only this host's starter has gone, and the job goes on.
            while pes.ended != every_pe:
                time.sleep(0.005)
                pes.end(every_pe, signal.SIGKILL, self._clock.now())
            last_beat = Heartbeat(self._plan.host, self._clock.now(), ended=sorted(every_pe))
            self._send(last_beat, self._plan.judge_address)

    def _beat(self, now: float) -> None:
        """End the PEs that must go, and tell the judge how this host stands."""
        pes, plan, dead = self._pes, self._plan, self._pes.dead()
        pes.end(dead | self._condemned, signal.SIGKILL if plan.may_kill else signal.SIGSTOP, now)
        heartbeat = Heartbeat(plan.host, now, sorted(pes.stopped()), sorted(pes.ended))
        if self._judge is None:
            self._send(heartbeat, plan.judge_address)
            if len(pes.ended) == len(plan.processes) and self._all_ended_at is None:
                self._all_ended_at = now
            if self._lease.has_expired(now):
                pes.end(plan.processes, signal.SIGKILL, now)
                self._is_needed = False
        elif self._judge.own_pe in dead or (
            plan.judge and self._end_run_without_routes(plan.judge, now)
        ):
            self._is_needed = False
        else:
            self._condemned.update(self._judge.observe(heartbeat, now).condemned)
            for news in self._judge.take_news(now):
                with contextlib.suppress(OSError):
                    self._agent.send(pickle.dumps(news))

    def _on_verdict(self, verdict: Verdict) -> None:
        self._lease.renew(verdict)
        self._condemned.update(verdict.condemned)
        judge_knows_all = self._all_ended_at is not None and verdict.sent >= self._all_ended_at
        if judge_knows_all and 0 < len(self._pes.dead()) == len(self._plan.processes):
            self._is_needed = False

    def _read_from_agent(self) -> bool:
        """Take one message. Return False once the agent has gone."""
        with contextlib.suppress(OSError):
            if (data := self._agent.recv(MESSAGE_BYTES)) and self._judge:
                self._judge.condemn(*pickle.loads(data))
            return bool(data)
        return False

    def _read_datagrams(self) -> Iterator[tuple[Any, list[Any]]]:
        """Yield each sender and its message. Not every port has a filter, so it is JSON."""
        with contextlib.suppress(OSError):
            for _ in range(1000):
                data, sender = self._datagrams.recvfrom(65536, socket.MSG_DONTWAIT)
                if data.startswith(self._plan.token):
                    yield sender, json.loads(data.removeprefix(self._plan.token))

    def _send(self, message: Heartbeat | Verdict, to: Any) -> None:
        data = self._plan.token + json.dumps(message).encode()
        with contextlib.suppress(OSError):  # To the other side that is silence, as it should be.
            self._datagrams.sendto(data, socket.MSG_DONTWAIT, to)

    def _end_run_without_routes(self, plan: JudgePlan, now: float) -> bool:
        """End the run, and return True, if there has long been no route to some host.

        PE 0 is then stuck inside Charm++, and charmrun's connections may never close.
        """
        host, timeout = self._plan.host, self._plan.timeout
        cut_off = [name for name, address in plan.addresses.items() if not _has_route(address)]
        if not cut_off:
            self._last_had_routes = now
        if now - self._last_had_routes <= timeout:
            return False
        cause = f"{host} has had no route to it for {timeout:g} s (host_timeout)"
        text = notice(f"Host {cut_off[0]} is lost: {cause}. The run ends.")
        if plan.charmrun and (process := plan.charmrun.find()):
            with contextlib.suppress(OSError), open(f"/proc/{process.pid}/fd/2", "a") as stderr:
                stderr.write(text)
            send_signal(process, signal.SIGTERM)
        else:
            with contextlib.suppress(OSError):
                self._to_charmrun.send(
                    charmrun.frame(charmrun.ABORT, text.strip()), socket.MSG_DONTWAIT
                )
        return True


def _has_route(address: str) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        return probe.connect_ex((address, 1)) == 0  # Sends nothing.


def main(to_agent: int, datagrams: int, to_charmrun: int) -> None:
    """Run the watchdog, given its sockets: to the agent, to other watchdogs, and to charmrun."""
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)  # Meant for the program, which may handle them.
    reaper.set_name(reaper.WATCHDOG_NAME)  # Ctrl-Z spares the process of this name.
    agent = socket.socket(fileno=to_agent)
    plan = pickle.loads(agent.recv(MESSAGE_BYTES))
    watchdog = _Watchdog(plan, agent, *(socket.socket(fileno=n) for n in (datagrams, to_charmrun)))
    watchdog.run()
    watchdog.end_remaining_pes()
    os._exit(0)
