"""A host's PEs, as its starter sees them: it starts them, signals them and learns of their ends."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from ...base.program.launch_info import Caller, LaunchInfo
from .. import charmrun, processes
from ..messages import Ended, Start, StartupOutput

BOOTSTRAP = str(Path(__file__).parents[2] / "charm" / "internals" / "bootstrap.py")
_OUTPUT_KEPT = 65536


class PeProcess:
    """One PE's process. It writes a byte to a pipe when it has connected to charmrun."""

    def __init__(self, number: int, order: Start, send: Callable[[StartupOutput], None]) -> None:
        self.number = number
        self.code: int | None = None
        total = sum(map(len, order.pes.values()))
        self._pipe, childs_end = os.pipe()
        os.set_blocking(self._pipe, False)
        self._news = b""
        self.log = None if number == 0 else tempfile.TemporaryFile()  # noqa: SIM115
        argv = order.argv
        old, netstart = order.environment, f"{number} {order.charmrun_contact}"
        caller = old.get("_CHARM_GPUSCHED_CALLER")
        granted = os.environ.get("_CHARM_GPUSCHED_GRANTED_GPUS", "").partition(":")[2]
        info = LaunchInfo(
            old["_CHARM_GPUSCHED_RUN_ID"],
            argv,
            shows_progress="_CHARM_GPUSCHED_LIVE_BAR" in old,
            granted_gpus=int(granted) if granted else None,
            caller=Caller(**json.loads(caller)) if caller else None,
            netstart=netstart,
        )
        self.process = subprocess.Popen(
            # The script's name is there for `ps`. The arguments travel in the variable.
            [sys.executable, "-u", BOOTSTRAP, str(childs_end), argv[argv[0] == "-m"]],
            env={
                **os.environ,
                **order.environment,
                **charmrun.pe_variables(order.charmrun_contact, number, total),
                "_CHARM_GPUSCHED_ARGV": json.dumps(argv),
                **info.as_variable(),
            },
            stdin=subprocess.DEVNULL,
            stdout=self.log or subprocess.PIPE,
            stderr=self.log or subprocess.PIPE,
            pass_fds=[childs_end],
            preexec_fn=processes.die_with_parent,
        )
        os.close(childs_end)

        def forward(descriptor: int, data: bytes) -> None:
            send(StartupOutput(descriptor, data))

        self._pumps = [
            processes.pump(pipe, functools.partial(forward, descriptor))
            for descriptor, pipe in ((1, self.process.stdout), (2, self.process.stderr))
            if pipe
        ]

    @property
    def connected(self) -> bool:
        return self._read().endswith(b".")

    def note_exits(self, codes: Mapping[int, int]) -> None:
        if self.code is None:
            self.code = codes.get(self.process.pid)

    def send_signal(self, number: int) -> None:
        """Only the starter collects exit codes, so until then the pid cannot be another's."""
        if self.code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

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
