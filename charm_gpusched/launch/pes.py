"""A host's PEs, as its starter sees them: it starts them, signals them and learns of their ends."""

import contextlib
import functools
import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..core.attempts import RunnerSpec
from . import charmrun, processes
from .messages import Ended, Printed, Start

BOOTSTRAP = str(Path(__file__).with_name("programs") / "bootstrap.py")
HANDOVER = "_CHARM_GPUSCHED_HANDOVER"
"""For a host's first PE: a file for the light PEs, a pipe to wake them, and their number."""
FORK_PLAN = "_CHARM_GPUSCHED_FORK_PLAN"
"""For the process from which the light PEs are forked: a file with a pickled `ForkPlan`."""
_OUTPUT_KEPT = 65536


class Forked(NamedTuple):
    number: int
    variables: dict[str, str]
    news: int
    """The pipe to the starter."""
    log: int
    runner: RunnerSpec | None


class ForkPlan(NamedTuple):
    pes: list[Forked]
    total: int
    handover: int
    wake_up: int


class Pe:
    """On its pipe comes its pid and a newline if it was forked, and a dot when it has connected."""

    def __init__(self, number: int, order: Start) -> None:
        self.number = number
        self.code: int | None = None
        self.total = sum(map(len, order.pes.values()))
        self.variables = charmrun.pe_variables(order.charmrun_contact, number, self.total)
        self._order = order
        self._pipe, self.childs_end = os.pipe()
        os.set_blocking(self._pipe, False)
        self._news = b""
        self.log = None if number == 0 else tempfile.TemporaryFile()  # noqa: SIM115
        self._pumps: list[threading.Thread] = []

    def start(
        self,
        send: Callable[[Printed], None],
        variables: Mapping[str, str] = {},
        descriptors: Sequence[int] = (),
    ) -> None:
        argv = self._order.argv
        self.process = subprocess.Popen(
            # The script's name is there for `ps`. The arguments travel in the variable.
            [sys.executable, "-u", BOOTSTRAP, str(self.childs_end), argv[argv[0] == "-m"]],
            env={
                **os.environ,
                **self._order.environment,
                **self.variables,
                **variables,
                "_CHARM_GPUSCHED_ARGV": json.dumps(argv),
            },
            stdin=subprocess.DEVNULL,
            stdout=self.log or subprocess.PIPE,
            stderr=self.log or subprocess.PIPE,
            pass_fds=[self.childs_end, *descriptors],
            preexec_fn=processes.die_with_parent,
        )

        def forward(descriptor: int, data: bytes) -> None:
            send(Printed(descriptor, data))

        self._pumps = [
            processes.pump(pipe, functools.partial(forward, descriptor))
            for descriptor, pipe in ((1, self.process.stdout), (2, self.process.stderr))
            if pipe
        ]

    @property
    def pid(self) -> int:
        """Until it has been forked, that of the process which is to do so."""
        return int(self._read().rpartition(b"\n")[0] or self.process.pid)

    @property
    def connected(self) -> bool:
        return self._read().endswith(b".")

    def note_exits(self, codes: Mapping[int, int]) -> None:
        if self.code is None:
            self.code = codes.get(self.pid)

    def send_signal(self, number: int) -> None:
        """Only the starter collects exit codes, so until then the pid cannot be another's."""
        if self.code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def ending(self) -> Ended:
        assert self.code is not None
        output = b""
        if self.log:
            self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
            output = self.log.read()
        if not self.connected:
            for pump in self._pumps:
                pump.join(1)  # A child of the script may keep the pipe open.
        return Ended(socket.gethostname(), self.number, self.code, self.connected, output)

    def _read(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            self._news += os.read(self._pipe, 64)
        return self._news


def start_pes(
    numbers: range, order: Start, runners: Mapping[int, RunnerSpec], send: Callable[[Printed], None]
) -> list[Pe]:
    """`runners` are those that light PEs start at once."""
    pes = [Pe(number, order) for number in numbers]
    if order.light and len(pes) > 1:
        _start_light(pes[0], pes[1:], runners, send)
    else:
        for pe in pes:
            pe.start(send)
    for pe in pes:
        os.close(pe.childs_end)
    return pes


def _start_light(
    first: Pe, others: list[Pe], runners: Mapping[int, RunnerSpec], send: Callable[[Printed], None]
) -> None:
    woken, waking = os.pipe()
    with tempfile.TemporaryFile() as handover, tempfile.TemporaryFile() as plan:
        shared = handover.fileno()
        first.start(send, {HANDOVER: f"{shared} {waking} {len(others)}"}, [shared, waking])
        forked = [
            Forked(pe.number, pe.variables, pe.childs_end, pe.log.fileno(), runners.get(pe.number))
            for pe in others
            if pe.log
        ]
        pickle.dump(ForkPlan(forked, first.total, shared, woken), plan)
        plan.seek(0)
        theirs = [descriptor for pe in forked for descriptor in (pe.news, pe.log)]
        others[0].start(
            send, {FORK_PLAN: str(plan.fileno())}, [plan.fileno(), shared, woken, *theirs]
        )
    for pe in others:
        pe.process = others[0].process
    os.close(woken)
    os.close(waking)
