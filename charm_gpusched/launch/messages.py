"""What the launcher and its starters tell each other, over standard input and output."""

import base64
import contextlib
import os
import pickle
import signal
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..base.framing import FrameReader, frame
from ..base.model.cluster import Survey
from ..base.program.launch_info import LaunchInfo

FATAL_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM
GRACE_SECONDS = 5
"""How long PEs get to act on a fatal signal."""
PULSE_SECONDS = 1

_MARK = b"@charm-gpusched "
_SENDER = os.urandom(6).hex().encode()
_BYTES_IN_A_LINE = 675


class Introduction(NamedTuple):
    """The launcher's first message. The starter answers with `Hello`."""

    launcher_host: str
    visible_devices: str | None = None
    """A CUDA_VISIBLE_DEVICES that holds only on the launcher's host."""
    granted_gpus: int | None = None
    """The number of GPUs that SLURM granted the job on all its nodes."""


class Hello(NamedTuple):
    """A starter's description of its host."""

    survey: Survey
    free_memory: Mapping[str, int]
    """The free bytes of each GPU, by UUID."""


class StartPes(NamedTuple):
    pes: Mapping[str, range]
    """The PEs of each host, by its name."""
    job_number: int
    """Tells this job's PEs from another's. It is no secret."""
    info: LaunchInfo


class PeFrame(NamedTuple):
    """What a PE has written to charmrun, unless that is output. charmrun.py has the kinds."""

    pe: int
    kind: str
    data: bytes


class NodeTable(NamedTuple):
    """The address of every PE, for every PE."""

    table: bytes


class PassBarrier(NamedTuple):
    """Every PE has reached the barrier, and may go on."""


class Pulse(NamedTuple):
    """A starter on another host than the launcher's shows that it can still be heard."""

    host: str
    is_suspended: bool
    """True if SLURM is about to stop it, so that its silence means nothing."""


class EchoAt(NamedTuple):
    """The starter of PE 0 sends this token back to whoever sends it there. See echoes.py."""

    address: str
    """PE 0's address, which the launcher fills in as it passes this on to every starter."""
    port: int
    token: bytes


class NoEcho(NamedTuple):
    """A starter has had no echo for so many seconds."""

    host: str
    seconds: float


class EndEchoes(NamedTuple):
    """The pool's watchdogs have started."""


class Signal(NamedTuple):
    """A signal for every PE. SIGSTOP and SIGCONT are also for all that the PEs have started."""

    number: int


class PeOutput(NamedTuple):
    """What a PE has printed. Before `charm.start` only PE 0's is sent, as the others repeat it."""

    descriptor: int
    data: bytes


class HoldOutput(NamedTuple):
    """The PEs that print are to wait, or may go on."""

    is_held: bool


class PeEnded(NamedTuple):
    host: str
    pe: int
    code: int
    """Its exit code, which is negative for a signal."""
    unseen_output: bytes
    """The end of what a PE other than 0 printed before Charm++ took over its streams."""


class Goodbye(NamedTuple):
    """A starter's last message: nothing of the run is left on its host."""

    host: str


def encode(message: object) -> bytes:
    """Return a message's frame as short lines of text, each marked with its sender.

    Login scripts print things too. And srun mixes the output of all starters, keeping a line whole
    only up to 1 KiB.
    """
    data = frame(pickle.dumps(message))
    pieces = (data[at : at + _BYTES_IN_A_LINE] for at in range(0, len(data), _BYTES_IN_A_LINE))
    return b"".join(b"%s%s %s\n" % (_MARK, _SENDER, base64.b64encode(piece)) for piece in pieces)


def write_to_launcher(message: object) -> None:
    write_unless_gone(1, encode(message))  # A lost launcher also closes the starter's input.


def write_unless_gone(descriptor: int, data: bytes) -> None:
    """Write all of the data to a pipe, or drop it if the reader has gone."""
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


class MessageDecoder:
    """Finds the messages in a stream that holds the lines of several senders, and other text."""

    def __init__(self) -> None:
        self._unfinished_line = b""
        self._readers: defaultdict[bytes, FrameReader] = defaultdict(FrameReader)

    def feed(self, data: bytes) -> Iterator[object]:
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            sender, _, piece = line.partition(_MARK)[2].partition(b" ")
            yield from map(pickle.loads, self._readers[sender].feed(base64.b64decode(piece)))
