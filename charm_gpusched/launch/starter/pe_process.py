"""One PE as its starter sees it: a process, its output, and its connection to "charmrun"."""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from ...base import ports
from ...base.background import Background
from ...base.processes import commands
from ...base.program.launch_info import program_name
from .. import charmrun
from .. import messages as m
from ..waiting import read_pipe, wait_until

_BOOTSTRAP = str(Path(__file__).parents[2] / "charm" / "internals" / "bootstrap.py")
_OUTPUT_KEPT = 65536
_MOST_UNSENT = 16


class Outbox:
    """Sends messages from a thread, so that a launcher which does not read holds up no signal."""

    def __init__(self) -> None:
        self.is_held = False
        self._writer = Background("outbox")
        self._writer.start()
        self._submitted = self._sent = 0

    @property
    def takes_output(self) -> bool:
        return not self.is_held and self._submitted - self._sent < _MOST_UNSENT

    def send(self, message: object) -> None:
        def write() -> None:
            m.write_to_launcher(message)
            self._sent += 1

        self._submitted += 1
        self._writer.submit(write)

    def flush(self) -> None:
        self._writer.wait()


class PeProcess:
    """What a PE prints before `charm.start` is sent on if it is PE 0, and otherwise kept."""

    def __init__(self, number: int, order: m.StartPes, outbox: Outbox) -> None:
        self.number = number
        self._outbox = outbox
        self._has_ended = False
        self._log = None if number == 0 else tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, far_end = socket.socketpair()
        self._datagrams = ports.udp_socket()
        """The PE binds this. As it stays open here, nobody can take the port when the PE dies."""
        total = sum(map(len, order.pes.values()))
        variables = charmrun.pe_variables(number, total, order.job_number)
        sockets = far_end.fileno(), self._datagrams.fileno()
        info = order.info._replace(netstart=variables["NETSTART"], sockets=sockets)
        name_for_ps = program_name(info.argv)
        with far_end:
            self.process = subprocess.Popen(
                commands.dying_with_us([sys.executable, "-u", _BOOTSTRAP, name_for_ps]),
                env={**os.environ, **variables, **info.as_variable()},
                stdin=subprocess.DEVNULL,
                stdout=self._log or subprocess.PIPE,
                stderr=self._log or subprocess.PIPE,
                pass_fds=sockets,
            )
        self._forwarding = [asyncio.create_task(self._forward_frames())] + [
            asyncio.create_task(self._forward_startup_output(pipe.fileno(), descriptor))
            for descriptor, pipe in ((1, self.process.stdout), (2, self.process.stderr))
            if pipe
        ]

    def tell(self, frame: bytes) -> None:
        with contextlib.suppress(OSError):  # Its end is reported anyway.
            self._connection.sendall(frame)

    def hang_up(self) -> None:
        """Tell the PE, and its watchdog if it has one, that the job is over."""
        self._connection.shutdown(socket.SHUT_WR)

    async def report_end(self, code: int) -> None:
        """Pass on all that the PE has said, and then that it has ended."""
        self._has_ended = True
        self._connection.shutdown(socket.SHUT_RD)  # Its children may keep their copies open.
        await asyncio.wait(self._forwarding, timeout=1)  # So they may a pipe.
        output = b""
        if self._log:
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
            output = self._log.read()
        self._outbox.send(m.PeEnded(socket.gethostname(), self.number, code, output))

    async def _forward_frames(self) -> None:
        received = bytearray()
        async for arrived in read_pipe(self._connection.fileno()):
            received += arrived
            frames = charmrun.take_frames(received)
            for kind, alike in itertools.groupby(frames, lambda frame: frame[0]):
                contents = [data for _, data in alike]
                if descriptor := charmrun.PRINTS.get(kind):
                    text = b"".join(data.partition(b"\0")[0] for data in contents)
                    await self._forward_output(descriptor, text)
                    if kind.endswith("syn"):  # Under Charm++'s option +syncprint.
                        self.tell(charmrun.frame("printdone"))
                elif kind != charmrun.PING:
                    for data in contents:
                        self._outbox.send(m.PeFrame(self.number, kind, data))

    async def _forward_startup_output(self, pipe: int, descriptor: int) -> None:
        async for data in read_pipe(pipe):
            await self._forward_output(descriptor, data)

    async def _forward_output(self, descriptor: int, data: bytes) -> None:
        await wait_until(lambda: self._outbox.takes_output or self._has_ended)
        self._outbox.send(m.PeOutput(descriptor, data))
