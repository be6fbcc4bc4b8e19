"""What the launcher and its starters tell each other, over standard input and output."""

import base64
import os
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ..base.model.cluster import Survey

GRACE_SECONDS = 5
"""How long PEs get to act on a fatal signal."""

# srun mixes the output of its tasks, and keeps a line whole only up to 1 KiB.
_PIECE = 900
# Login scripts print things too.
_MARK = b"@charm-gpusched "


@dataclass(frozen=True)
class Hello:
    survey: Survey
    address: str | None
    """Where Charm++ will tell other PEs to find this host. None if that would be another's."""
    free_memory: Mapping[str, int] = field(default_factory=dict)
    """Of each GPU, by UUID."""


@dataclass(frozen=True)
class Start:
    pes: Mapping[str, range]
    """By host name."""
    argv: tuple[str, ...]
    charmrun_contact: str
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Signal:
    number: int
    fatal: bool
    """Whether to kill the PEs that outlive it."""


@dataclass(frozen=True)
class Suspend:
    """Stop every process of the run where it stands, as Ctrl-Z does to one program."""


@dataclass(frozen=True)
class Resume:
    """Undo `Suspend`."""


@dataclass(frozen=True)
class StartupOutput:
    """Output of PE 0 from before Charm++ took over its streams. Other PEs would repeat it."""

    descriptor: int
    data: bytes


@dataclass(frozen=True)
class Connected:
    """All PEs of a host have reached `charm.start`, and charmrun."""

    host: str


@dataclass(frozen=True)
class Ended:
    host: str
    pe: int
    code: int
    """Negative for a signal."""
    connected: bool
    unseen_output: bytes


@dataclass(frozen=True)
class Left:
    """A starter's last word: nothing of the run is left on its host."""

    host: str


def encode(message: object) -> bytes:
    """Lines that each name their message, so that those of several senders may mix."""
    text, name = base64.b64encode(pickle.dumps(message)), os.urandom(6).hex().encode()
    pieces = [*(text[at : at + _PIECE] for at in range(0, len(text), _PIECE)), b"."]
    return b"".join(b"%s%s %s\n" % (_MARK, name, piece) for piece in pieces)


class Decoder:
    def __init__(self) -> None:
        self._unfinished_line = b""
        self._pieces: dict[bytes, list[bytes]] = {}

    def feed(self, data: bytes) -> Iterator[object]:
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            name, _, piece = line.partition(_MARK)[2].strip().partition(b" ")
            if piece == b".":
                yield pickle.loads(base64.b64decode(b"".join(self._pieces.pop(name))))
            elif piece:
                self._pieces.setdefault(name, []).append(piece)
