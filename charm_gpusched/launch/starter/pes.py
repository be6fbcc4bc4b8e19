"""Starts, signals and suspends one host's PEs at the launcher's orders, and reports their ends."""

import asyncio
import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import psutil

from ...base.processes import commands, reaper, ulimits
from .. import charmrun
from .. import messages as m
from ..waiting import read_pipe, wait_until

Send = Callable[[object], None]

_BOOTSTRAP = str(Path(__file__).parents[2] / "charm" / "internals" / "bootstrap.py")
_OUTPUT_KEPT = 65536
_EXIT_SECONDS = 1
"""How long PEs get to end by themselves once the launcher has hung up."""
_ORPHAN_SECONDS = 2
"""How long the PEs' descendants then get to clean up after them."""
_MOST_SUSPEND_ROUNDS = 10
_PROCESSES_FOR_A_PE = 6
"""A PE has a few threads, and starts a watchdog, or a reaper and a runner."""
_DESCRIPTORS_FOR_A_PE = 48

_CHILD_ENDED, _HUNG_UP, _TIME_IS_UP = object(), object(), object()


class _PeProcess:
    """One PE. What it prints before `charm.start` is sent on if it is PE 0, and otherwise kept."""

    def __init__(self, number: int, order: m.StartPes, send: Send) -> None:
        self._number = number
        self._log = None if number == 0 else tempfile.TemporaryFile()  # noqa: SIM115
        total = sum(map(len, order.pes.values()))
        variables = charmrun.pe_variables(order.charmrun_contact, number, total)
        info = order.info._replace(netstart=variables["NETSTART"])
        name_for_ps = info.argv[1] if info.argv[0] == "-m" else info.argv[0]
        self.process = subprocess.Popen(
            commands.dying_with_us([sys.executable, "-u", _BOOTSTRAP, name_for_ps]),
            env={**os.environ, **variables, **info.as_variable()},
            stdin=subprocess.DEVNULL,
            stdout=self._log or subprocess.PIPE,
            stderr=self._log or subprocess.PIPE,
        )

        def forward(descriptor: int, data: bytes) -> None:
            send(m.StartupOutput(descriptor, data))

        self._pipe_ends = [
            read_pipe(pipe.fileno(), functools.partial(forward, descriptor))
            for descriptor, pipe in ((1, self.process.stdout), (2, self.process.stderr))
            if pipe
        ]

    async def describe_end(self, code: int) -> m.PeEnded:
        # Only for a moment, as a child of the script may keep a pipe open.
        await wait_until(lambda: all(end.is_set() for end in self._pipe_ends), 1)
        output = b""
        if self._log:
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
            output = self._log.read()
        return m.PeEnded(socket.gethostname(), self._number, code, output)


class HostPes:
    """The PEs of this host. It reads the launcher's orders from standard input."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._events: asyncio.Queue[object] = asyncio.Queue()
        self._living: dict[int, _PeProcess] = {}
        """By pid. Only this class collects exit codes, so none of these can be another process."""

    async def run(self) -> None:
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
            await self._watch()
        finally:
            reading.cancel()
            self._signal_pes(signal.SIGKILL)
            # A process stuck in a driver survives SIGKILL, so the waiting has an end too.
            reaper.end_descendants({}, _ORPHAN_SECONDS, _ORPHAN_SECONDS + m.GRACE_SECONDS)
            self._send(m.Goodbye(socket.gethostname()))

    async def _read_orders(self) -> None:
        decoder = m.MessageDecoder()

        def receive(data: bytes) -> None:
            for order in decoder.feed(data):
                self._events.put_nowait(order)

        await read_pipe(0, receive).wait()
        self._events.put_nowait(_HUNG_UP)

    def _start(self, order: m.StartPes) -> None:
        numbers = order.pes[socket.gethostname()]
        processes = _PROCESSES_FOR_A_PE * len(numbers)
        ulimits.require_room(processes=processes, descriptors=_DESCRIPTORS_FOR_A_PE)
        reaper.adopt_orphans()
        for number in numbers:
            pe = _PeProcess(number, order, self._send)
            self._living[pe.process.pid] = pe

    async def _watch(self) -> None:
        has_deadline = False
        while self._living and (event := await self._events.get()) is not _TIME_IS_UP:
            if event == m.Signal(signal.SIGSTOP):
                _suspend_descendants()
            elif event == m.Signal(signal.SIGCONT):
                # Children first, so that nobody who watches a process sees it stopped.
                _signal_all(_descendants()[::-1], signal.SIGCONT)
            elif isinstance(event, m.Signal):
                self._signal_pes(event.number)
                if event.number in m.FATAL_SIGNALS:
                    has_deadline = True
                    self._end_within(m.GRACE_SECONDS)
            elif event is _HUNG_UP and not has_deadline:
                self._end_within(_EXIT_SECONDS)
            elif event is _CHILD_ENDED:
                codes: dict[int, int] = {}
                reaper.reap(codes)
                ended = {pid: self._living.pop(pid) for pid in codes if pid in self._living}
                for pid, pe in ended.items():
                    self._send(await pe.describe_end(codes[pid]))

    def _end_within(self, seconds: float) -> None:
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
