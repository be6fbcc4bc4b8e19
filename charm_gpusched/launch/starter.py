"""The one process that the launcher runs on each host. It starts and outlives the host's PEs."""

import contextlib
import functools
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from ..hardware import nvml
from ..hardware.survey import survey
from . import charmrun, messages, processes
from .messages import (
    GRACE_SECONDS,
    Connected,
    Ended,
    Hello,
    Left,
    Printed,
    Resume,
    Signal,
    Start,
    Suspend,
)
from .routes import OWN_VISIBLE_DEVICES

# How long PEs get to end by themselves once charmrun has.
_EXIT_SECONDS = 1
# How long the PEs' descendants then get to clean up after them.
_ORPHAN_SECONDS = 2

_BOOTSTRAP = Path(__file__).with_name("programs") / "bootstrap.py"
_OUTPUT_KEPT = 65536
_LAUNCHER_GONE = object()

_sending = threading.Lock()


def _send(message: object) -> None:
    data = messages.encode(message)
    with _sending, contextlib.suppress(OSError):  # A lost launcher also closes our input.
        while data:
            data = data[os.write(1, data) :]


class _Pe:
    def __init__(self, number: int, order: Start) -> None:
        self.number = number
        self._connected = False
        self._connected_pipe, childs_end = os.pipe()
        os.set_blocking(self._connected_pipe, False)
        self._log = None if number == 0 else tempfile.TemporaryFile()  # noqa: SIM115
        total = sum(map(len, order.pes.values()))
        name = order.argv[1] if order.argv[0] == "-m" else order.argv[0]
        self.process = subprocess.Popen(
            # The script's name is there for `ps`. The arguments travel in the variable.
            [sys.executable, "-u", _BOOTSTRAP, str(childs_end), name],
            env={
                **os.environ,
                **order.environment,
                **charmrun.pe_variables(order.charmrun_contact, number, total),
                "_CHARM_GPUSCHED_ARGV": json.dumps(order.argv),
            },
            stdin=subprocess.DEVNULL,
            stdout=self._log or subprocess.PIPE,
            stderr=self._log or subprocess.PIPE,
            pass_fds=[childs_end],
            preexec_fn=processes.die_with_parent,
        )
        os.close(childs_end)
        self._pumps = [
            processes.pump(pipe, functools.partial(self._forward, descriptor))
            for descriptor, pipe in ((1, self.process.stdout), (2, self.process.stderr))
            if pipe
        ]

    @property
    def connected(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            self._connected = self._connected or bool(os.read(self._connected_pipe, 1))
        return self._connected

    def ending(self) -> Ended:
        output = b""
        if self._log:
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
            output = self._log.read()
        if not self.connected:
            for pump in self._pumps:
                pump.join(1)  # A child of the script may keep the pipe open.
        code = self.process.returncode
        return Ended(socket.gethostname(), self.number, code, self.connected, output)

    @staticmethod
    def _forward(descriptor: int, data: bytes) -> None:
        _send(Printed(descriptor, data))


def main() -> None:
    host = socket.gethostname()
    launcher_host, _, visible = os.environ.pop(OWN_VISIBLE_DEVICES, "").partition("=")
    if launcher_host == host:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_"))]:
        del os.environ[name]  # They describe one rank, which the PEs cannot share.

    seen = survey()
    free = {gpu.uuid: nvml.free_memory(gpu.uuid) or 0 for gpu in seen.gpus if not gpu.fault}
    _send(Hello(seen, charmrun.announced_address(), free))
    inbox = _listen()
    order = next(filter(None, inbox.events(math.inf)))
    if isinstance(order, Start):
        processes.adopt_orphans()
        pes: list[_Pe] = []
        try:
            pes.extend(_Pe(number, order) for number in order.pes[host])
            _watch(pes, inbox)
        finally:
            _leave_nothing(pes)
            _send(Left(host))


def _listen() -> processes.Inbox:
    inbox = processes.Inbox()

    def read_orders() -> None:
        decoder = messages.Decoder()
        with contextlib.suppress(OSError):
            for data in processes.chunks(sys.stdin.buffer):
                for order in decoder.feed(data):
                    inbox.put(order)
        inbox.put(_LAUNCHER_GONE)

    processes.in_background(read_orders)
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: inbox.put(Signal(number, fatal=True)))
    # SLURM's --signal reaches the PEs by itself. Here it is only a reason to look at them.
    for number in signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, lambda *_: inbox.put(None))
    return inbox


def _watch(pes: list[_Pe], inbox: processes.Inbox) -> None:
    """Returns when all PEs have ended, or should have."""
    living = list(pes)
    deadline = math.inf
    announced = False
    for event in inbox.events(math.inf):
        if isinstance(event, Suspend):
            processes.suspend_descendants()
        elif isinstance(event, Resume):
            processes.resume_descendants()
        elif isinstance(event, Signal):
            for pe in living:
                pe.process.send_signal(event.number)
            if event.fatal:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        elif event is _LAUNCHER_GONE and deadline == math.inf:
            deadline = time.monotonic() + _EXIT_SECONDS
        if not announced and (announced := all(pe.connected for pe in pes)):
            _send(Connected(socket.gethostname()))
        codes: dict[int, int] = {}
        processes.reap(codes)
        for pe in living:  # Popen has collected the code itself if it was asked to send a signal.
            pe.process.returncode = codes.get(pe.process.pid, pe.process.returncode)
        for pe in [pe for pe in living if pe.process.returncode is not None]:
            living.remove(pe)
            _send(pe.ending())
        if not living or time.monotonic() > deadline:
            return


def _leave_nothing(pes: list[_Pe]) -> None:
    for pe in pes:
        pe.process.kill()
    # A process stuck in a driver survives SIGKILL, so the waiting has an end too.
    processes.end_descendants({}, _ORPHAN_SECONDS, _ORPHAN_SECONDS + GRACE_SECONDS)


if __name__ == "__main__":
    main()
