"""What the launcher and its starters tell each other, over standard input and output."""

import base64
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
    address: str | None
    """Where Charm++ will tell other PEs to find this host. None if that would be another's."""
    free_memory: Mapping[str, int]
    """The free bytes of each GPU, by UUID."""


class StartPes(NamedTuple):
    pes: Mapping[str, range]
    """The PEs of each host, by its name."""
    charmrun_contact: str
    info: LaunchInfo


class Signal(NamedTuple):
    """A signal for every PE. SIGSTOP and SIGCONT are also for all that the PEs have started."""

    number: int


class StartupOutput(NamedTuple):
    """Output of PE 0 from before Charm++ took over its streams. Other PEs would repeat it."""

    descriptor: int
    data: bytes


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
