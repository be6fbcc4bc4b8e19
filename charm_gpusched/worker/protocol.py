"""What a worker and its runner say to each other.

Orders go down a socket as length-prefixed pickles. Replies come up a pipe, one for each task the
moment it ends, so a crash takes no finished result with it. To start a task, the runner must read
a ticket of its batch from a second pipe. The worker takes tasks back by reading the tickets itself,
which works even while the runner is stuck in native code, and leaves no doubt about what started.
"""

import struct
from collections.abc import Mapping
from typing import NamedTuple

from ..base.model.attempts import RunnerSpec
from ..base.program.script import Script
from ..runs.trials.reports import CallbackAnswer
from ..values.blobs import BlobId
from ..values.serialize import Payload
from .execution import Program

LENGTH = struct.Struct("<Q")
TICKET = struct.Struct("<I")
REPLY = struct.Struct("<BQdd")
"""The kind, the length of what follows, and when the task started and ended."""
VALUE, VALUE_IN_FILE, FAILURE, LOADED, OFFER, READY, MESSAGE, REPORT = range(8)
"""A MESSAGE is for a caller. It holds the job's id, packed as a LENGTH, and then a pickle."""

LABEL_START, LABEL_END = b"\0\x1e", b"\x1e"
"""Around JOB.INDEX.ATTEMPT in stdout and stderr, where that attempt's output begins. With `.setup`
after it, or after JOB alone, it is that of loading the job."""


class Descriptors(NamedTuple):
    orders: int
    tickets: int
    replies: int
    stack: int
    """Where the runner dumps its Python stack when it crashes or times out."""


class Boot(NamedTuple):
    script: Script | None
    spec: RunnerSpec
    pe: int
    pes: int
    address: str
    is_spare: bool
    """It then exits if its top level fails or takes GPU memory."""
    hidden_variables: Mapping[str, str] = {}
    """Those that mpiexec must not see, but the task should."""


class Offer(NamedTuple):
    address: str
    port: int
    mpi_port: str


class Meet(NamedTuple):
    offers: list[Offer]


class Load(NamedTuple):
    job: int
    program: Program
    cores: tuple[int, ...]
    is_ahead: bool = False
    """A spare loads the function at once, and exits if that fails or takes GPU memory."""


class TaskBatch(NamedTuple):
    ticket: bytes
    """Each of its tasks has one like this."""
    indices: list[int]
    attempts: list[int]
    payloads: list[Payload]


class UpdateGlobal(NamedTuple):
    module: str
    name: str
    value: bytes


class Forget(NamedTuple):
    blob: BlobId


Order = Boot | Meet | Load | TaskBatch | UpdateGlobal | Forget | CallbackAnswer
