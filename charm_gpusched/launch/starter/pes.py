"""Starts, signals and suspends one host's PEs at the launcher's orders, and reports their ends."""

import asyncio
import contextlib
import os
import signal
import socket
from collections import defaultdict

import psutil

from ...base.processes import reaper, ulimits
from .. import charmrun
from .. import messages as m
from ..waiting import read_pipe
from .echoes import EchoSocket
from .pe_process import Outbox, PeProcess

_EXIT_SECONDS = 1
"""How long PEs get to end by themselves once the launcher has hung up."""
_ORPHAN_SECONDS = 2
"""How long the PEs' descendants then get to clean up after them."""
_MOST_SUSPEND_ROUNDS = 10
_PROCESSES_FOR_A_PE = 8
"""A PE has a few threads, and starts a watchdog, or a reaper and a runner."""
_DESCRIPTORS_FOR_A_PE = 48

_CHILD_ENDED, _HUNG_UP, _TIME_IS_UP = object(), object(), object()


class HostPes:
    """The PEs of this host. It reads the launcher's orders from standard input."""

    def __init__(self) -> None:
        self._outbox = Outbox()
        self._events: asyncio.Queue[object] = asyncio.Queue()
        self._pes: list[PeProcess] = []
        self._living: dict[int, PeProcess] = {}
        """By pid. Only this class collects exit codes, so none of these can be another process."""
        self._has_deadline = self._is_suspended = self._must_echo = False
        self._echoes: EchoSocket | None = None

    async def run(self, sends_pulses: bool) -> None:
        """Return when all PEs have ended, or should have."""
        loop, put = asyncio.get_running_loop(), self._events.put_nowait
        for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
            loop.add_signal_handler(number, put, m.Signal(number))
        for number in signal.SIGUSR1, signal.SIGUSR2:
            loop.add_signal_handler(number, lambda: None)  # SLURM's reach the PEs directly.
        loop.add_signal_handler(signal.SIGCHLD, put, _CHILD_ENDED)
        reading = asyncio.create_task(self._read_orders())
        try:
            if isinstance(order := await self._events.get(), m.StartPes):
                self._start(order)
                if sends_pulses:
                    self._start_pulses()
            while self._living and (event := await self._events.get()) is not _TIME_IS_UP:
                await self._handle(event)
        finally:
            reading.cancel()
            self._signal_pes(signal.SIGKILL)
            # A process stuck in a driver survives SIGKILL, so the waiting has an end too.
            reaper.end_descendants({}, _ORPHAN_SECONDS, _ORPHAN_SECONDS + m.GRACE_SECONDS)
            self._outbox.send(m.Goodbye(socket.gethostname()))
            self._outbox.flush()

    async def _read_orders(self) -> None:
        decoder = m.MessageDecoder()
        async for data in read_pipe(0):
            for order in decoder.feed(data):
                self._events.put_nowait(order)
        self._events.put_nowait(_HUNG_UP)

    def _start(self, order: m.StartPes) -> None:
        numbers = order.pes[socket.gethostname()]
        processes = _PROCESSES_FOR_A_PE * len(numbers)
        ulimits.require_room(processes=processes, descriptors=_DESCRIPTORS_FOR_A_PE)
        reaper.adopt_orphans()
        self._must_echo = 0 in numbers and len(order.pes) > 1
        for number in numbers:
            self._pes.append(pe := PeProcess(number, order, self._outbox))
            self._living[pe.process.pid] = pe

    def _start_pulses(self) -> None:
        loop = asyncio.get_running_loop()

        def note_suspension(is_suspended: bool) -> None:
            self._is_suspended = is_suspended
            self._outbox.send(m.Pulse(socket.gethostname(), is_suspended))

        def pulse() -> None:
            self._outbox.send(m.Pulse(socket.gethostname(), self._is_suspended))
            loop.call_later(m.PULSE_SECONDS, pulse)

        # SLURM suspends a job with SIGTSTP, and SIGSTOP two seconds later.
        loop.add_signal_handler(signal.SIGTSTP, note_suspension, True)
        loop.add_signal_handler(signal.SIGCONT, note_suspension, False)
        pulse()

    async def _handle(self, event: object) -> None:
        match event:
            case m.NodeTable(table):
                if self._must_echo:
                    self._echoes = EchoSocket(self._outbox)
                for pe in self._pes:
                    pe.tell(charmrun.table_frame(pe.number, table))
            case m.EchoAt() if not self._must_echo:
                self._echoes = EchoSocket(self._outbox, event)
            case m.EndEchoes() if self._echoes:
                self._echoes.close()
            case m.PassBarrier():
                for pe in self._pes:
                    pe.tell(charmrun.frame(charmrun.BARRIER))
            case m.HoldOutput(is_held):
                self._outbox.is_held = is_held
            case m.Signal(signal.SIGSTOP):
                _suspend_descendants()
            case m.Signal(signal.SIGCONT):
                # Children first, so that nobody who watches a process sees it stopped.
                _signal_all(_descendants()[::-1], signal.SIGCONT)
            case m.Signal(number):
                self._signal_pes(number)
                if number in m.FATAL_SIGNALS:
                    self._end_within(m.GRACE_SECONDS)
            case _ if event is _HUNG_UP:
                self._outbox.is_held = False
                for pe in self._pes:
                    pe.hang_up()
                self._end_within(_EXIT_SECONDS)
            case _ if event is _CHILD_ENDED:
                codes: dict[int, int] = {}
                reaper.reap(codes)
                ended = {pid: self._living.pop(pid) for pid in codes if pid in self._living}
                for pid, pe in ended.items():
                    await pe.report_end(codes[pid])

    def _end_within(self, seconds: float) -> None:
        if not self._has_deadline:
            self._has_deadline = True
            asyncio.get_running_loop().call_later(seconds, self._events.put_nowait, _TIME_IS_UP)

    def _signal_pes(self, number: int) -> None:
        for pid in self._living:
            os.kill(pid, number)


def _suspend_descendants() -> None:
    """Stop all but the watchdog, which must still end this host's tasks if the host is cut off."""
    seen: set[psutil.Process] = set()
    # Again and again, as one may have forked before its signal came.
    for _ in range(_MOST_SUSPEND_ROUNDS):
        if not (new := [process for process in _descendants() if process not in seen]):
            break
        _signal_all([p for p in new if p.info["name"] != reaper.WATCHDOG_NAME], signal.SIGSTOP)
        seen.update(new)


def _descendants() -> list[psutil.Process]:
    """List parents before their children. psutil's own `children()` fails under `hidepid=1`."""
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid", "name"]):
        children[process.info["ppid"]].append(process)
    family = [psutil.Process()]
    for process in family:
        family += children.pop(process.pid, [])
    return family[1:]


def _signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
