"""The one process that the launcher runs on each host. It starts and outlives the host's PEs."""

import contextlib
import math
import os
import signal
import socket
import sys
import threading
import time

from ...hosts import nvml
from ...hosts.survey import survey
from .. import charmrun, messages, processes
from ..messages import GRACE_SECONDS, Connected, Hello, Left, Resume, Signal, Start, Suspend
from ..routes import OWN_VISIBLE_DEVICES
from .pes import PeProcess

# How long PEs get to end by themselves once charmrun has.
_EXIT_SECONDS = 1
# How long the PEs' descendants then get to clean up after them.
_ORPHAN_SECONDS = 2

_LAUNCHER_GONE = object()

_sending = threading.Lock()


def _send(message: object) -> None:
    data = messages.encode(message)
    with _sending, contextlib.suppress(OSError):  # A lost launcher also closes our input.
        while data:
            data = data[os.write(1, data) :]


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
        pes: list[PeProcess] = []
        try:
            for number in order.pes[host]:
                pes.append(PeProcess(number, order, _send))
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


def _watch(pes: list[PeProcess], inbox: processes.Inbox) -> None:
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
                pe.send_signal(event.number)
            if event.fatal:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        elif event is _LAUNCHER_GONE and deadline == math.inf:
            deadline = time.monotonic() + _EXIT_SECONDS
        if not announced and (announced := all(pe.connected for pe in pes)):
            _send(Connected(socket.gethostname()))
        codes: dict[int, int] = {}
        processes.reap(codes)
        for pe in living if codes else ():
            pe.note_exits(codes)
        for pe in [pe for pe in living if pe.code is not None]:
            living.remove(pe)
            _send(pe.ending())
        if not living or time.monotonic() > deadline:
            return


def _leave_nothing(pes: list[PeProcess]) -> None:
    for pe in pes:
        pe.send_signal(signal.SIGKILL)
    # A process stuck in a driver survives SIGKILL, so the waiting has an end too.
    processes.end_descendants({}, _ORPHAN_SECONDS, _ORPHAN_SECONDS + GRACE_SECONDS)


if __name__ == "__main__":
    main()
