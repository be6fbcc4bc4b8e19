"""The one process on each host that watches its PEs, and ends them when they must go.

It is a process because a PE may hold the GIL: in a long native call, or in Charm++'s own loop,
which retries for ever to send to a host that there is no route to. Watchdogs speak UDP, as
Charm++ does, so they get through wherever it does. `core/liveness.py` makes the decisions.
"""

import contextlib
import json
import os
import select
import signal
import socket
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...base.clock import RunningClock
from ...base.processes import reaper
from ...base.processes.reaper import WATCHDOG_NAME
from .verdicts import FENCE_SECONDS, PERIOD, Heartbeat, HostLease, Liveness, Verdict

MESSAGE_BYTES = 1 << 20
_GRACE_SECONDS = 1


class Plan(NamedTuple):
    host: str
    token: str
    """Marks this run's datagrams."""
    home: tuple[str, int]
    """Where PE 0's watchdog listens."""
    timeout: float
    processes: list[tuple[int, int, int]]
    """Each PE of this host, with its pid and the time at which that started."""
    may_kill: bool
    """Whether the job outlives a PE's death. If not, one that must go is only stopped."""
    pes_by_host: dict[str, tuple[int, ...]]
    """On PE 0's host alone, as are the next two."""
    addresses: dict[str, str]
    charmrun: int | None = None
    """Its pid, if it runs here."""


class _Stat(NamedTuple):
    name: str
    state: str
    started: int


def _stat(pid: int | str) -> _Stat:
    """Unlike a command line, this can be read while the process is stuck in a driver."""
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            name, _, rest = file.read().partition("(")[2].rpartition(") ")
        return _Stat(name, rest[0], int(rest.split()[19]))
    except (OSError, IndexError):
        return _Stat("", "Z", -1)


def start_time(pid: int) -> int:
    return _stat(pid).started


class _Pes:
    def __init__(self, plan: Plan) -> None:
        self._processes = {pe: (pid, started) for pe, pid, started in plan.processes}
        self._ending_since: dict[int, float] = {}
        self.ended: set[int] = set()

    def in_state(self, letters: str) -> list[int]:
        return [pe for pe in self._processes if self._state(pe) in letters]

    @property
    def are_all_dead(self) -> bool:
        return len(self.in_state("ZX")) == len(self._processes)

    def end(self, pes: list[int], number: int, now: float) -> None:
        """Call until they are in `ended`."""
        pes = [pe for pe in pes if pe in self._processes]
        for pe in pes:
            if self._state(pe) not in "ZX":
                _signal(self._processes[pe][0], number)
        if not (unsettled := set(pes) - self.ended):
            return
        stats = {int(pid): _stat(pid) for pid in os.listdir("/proc") if pid.isdigit()}
        for pe in unsettled:
            name = reaper.name_for(self._processes[pe][0])
            reapers = [pid for pid, s in stats.items() if s.name == name and s.state != "Z"]
            for pid in reapers:
                _signal(pid, reaper.KILL)
                _signal(pid, signal.SIGCONT)
            # What outlasts SIGKILL is stuck in a driver, and runs none of a task's code again.
            is_overdue = now - self._ending_since.setdefault(pe, now) > FENCE_SECONDS
            if is_overdue or (not reapers and self._state(pe) in "TZX"):
                self.ended.add(pe)

    def kill_all(self) -> None:
        self.end(list(self._processes), signal.SIGKILL, 0)

    def _state(self, pe: int) -> str:
        pid, started = self._processes[pe]
        stat = _stat(pid)
        return stat.state if stat.started == started else "Z"


class _Watchdog:
    def __init__(self, plan: Plan, owner: socket.socket, datagrams: socket.socket) -> None:
        self._plan = plan
        self._owner = owner
        self._datagrams = datagrams
        self._pes = _Pes(plan)
        self._clock = RunningClock()
        self._liveness = Liveness(plan.pes_by_host, plan.timeout) if plan.pes_by_host else None
        self._lease = HostLease(plan.timeout)
        self._condemned: list[int] = []
        self._all_ended_at: float | None = None
        self._routed = 0.0
        self._is_needed = True

    def run(self, charmrun: int) -> None:
        """Until the job is over for this host."""
        poll, next_report = select.poll(), 0.0
        poll.register(charmrun, select.POLLRDHUP)
        poll.register(self._datagrams, select.POLLIN)
        poll.register(self._owner, select.POLLIN)
        now = 0.0
        while self._is_needed:
            ready = dict(poll.poll(1000 * max(0, next_report - now)))
            now = self._clock.now()
            if charmrun in ready:
                return
            if self._owner.fileno() in ready and not self._take_order():
                poll.unregister(self._owner)
                next_report = now
            for sender, fields in self._received():
                self._on_datagram(sender, fields, now)
            if now >= next_report:
                next_report = now + PERIOD
                self._report(now)

    def finish(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS  # At a normal end they go by themselves.
        while self._pes.in_state("RSD") and time.monotonic() < deadline:
            time.sleep(0.005)
        if not self._pes.are_all_dead:
            self._pes.kill_all()

    def _report(self, now: float) -> None:
        pes, plan = self._pes, self._plan
        dead = pes.in_state("ZX")
        pes.end(dead + self._condemned, signal.SIGKILL if plan.may_kill else signal.SIGSTOP, now)
        report = Heartbeat(plan.host, now, pes.in_state("T"), sorted(pes.ended))
        if self._liveness is None:
            self._send(report, tuple(plan.home))
            if len(pes.ended) == len(plan.processes) and self._all_ended_at is None:
                self._all_ended_at = now
            if self._lease.has_expired(now):
                pes.kill_all()
                self._is_needed = False
        elif 0 in dead or self._has_long_lacked_a_route(now):
            self._is_needed = False
        else:
            self._condemned = list(self._liveness.observe(report, now).condemned)
            for news in self._liveness.take_news(now):
                with contextlib.suppress(OSError):
                    self._owner.send(json.dumps([type(news).__name__, *news]).encode())

    def _on_datagram(self, sender: Any, fields: list[Any], now: float) -> None:
        if self._liveness:
            self._send(self._liveness.observe(Heartbeat(*fields), now), sender)
            return
        verdict = Verdict(*fields)
        self._lease.renew(verdict)
        self._condemned = sorted({*self._condemned, *verdict.condemned})
        has_told_all = self._all_ended_at is not None and verdict.sent >= self._all_ended_at
        if has_told_all and self._plan.processes and self._pes.are_all_dead:
            self._is_needed = False

    def _take_order(self) -> bool:
        """False once the PE that started this watchdog has gone."""
        with contextlib.suppress(OSError):
            if (order := self._owner.recv(MESSAGE_BYTES)) and self._liveness:
                self._liveness.condemn(*json.loads(order))
            return bool(order)
        return False

    def _received(self) -> Iterator[tuple[Any, list[Any]]]:
        token = self._plan.token.encode()
        with contextlib.suppress(OSError):
            for _ in range(1000):
                data, sender = self._datagrams.recvfrom(65536, socket.MSG_DONTWAIT)
                if data.startswith(token):
                    yield sender, json.loads(data[len(token) :])

    def _send(self, message: Heartbeat | Verdict, to: Any) -> None:
        data = (self._plan.token + json.dumps(message)).encode()
        with contextlib.suppress(OSError):  # To the other side that is silence, as it should be.
            self._datagrams.sendto(data, socket.MSG_DONTWAIT, to)

    def _has_long_lacked_a_route(self, now: float) -> bool:
        """PE 0 is then stuck inside Charm++, and charmrun's connections may never close."""
        plan = self._plan
        cut_off = [host for host, address in plan.addresses.items() if not _has_route(address)]
        if not cut_off:
            self._routed = now
        if now - self._routed <= plan.timeout:
            return False
        if plan.charmrun:
            cause = f"{plan.host} has had no route to it for {plan.timeout:g} s (host_timeout)"
            with contextlib.suppress(OSError), open(f"/proc/{plan.charmrun}/fd/2", "a") as log:
                print(
                    f"charm_gpusched: Host {cut_off[0]} is lost: {cause}. The run ends.", file=log
                )
            _signal(plan.charmrun, signal.SIGTERM)
        return True


def _has_route(address: str) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        return probe.connect_ex((address, 1)) == 0  # Sends nothing.


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def main(owner: int, datagrams: int, charmrun: int) -> None:
    """Three sockets: to the PE that starts it, to other watchdogs, and that PE's to charmrun."""
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)  # Meant for the program, which may handle them.
    reaper.set_name(WATCHDOG_NAME)  # By which Ctrl-Z spares it.
    pe = socket.socket(fileno=owner)
    plan = Plan(*json.loads(pe.recv(MESSAGE_BYTES)))
    watchdog = _Watchdog(plan, pe, socket.socket(fileno=datagrams))
    watchdog.run(charmrun)
    os.close(charmrun)  # If PE 0 has died, charmrun learns of it only now.
    watchdog.finish()
    os._exit(0)
