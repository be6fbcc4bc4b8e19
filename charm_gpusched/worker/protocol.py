"""Defines what a worker and its runner say to each other. Every message is a pickle in a frame.

Orders go down a socket. Replies come up a pipe, one for each task the moment that it ends, so a
crash takes no finished result with it.

To start a task, the runner must read a *ticket* of its batch from a second pipe. The worker takes
tasks back by reading the tickets itself. That works even while the runner is stuck in native code,
and leaves no doubt about which tasks have started.

The runner's standard output and error are two more pipes, which carry nothing but output. The
runner does not reply that a step has ended until the worker has read what that step printed. So
the replies alone tell the worker whose output it is reading.
"""

import struct
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from ..base.model.attempts import Failure, RunnerSpec
from ..base.program.script import Script
from ..values.blobs import BlobId
from ..values.serialize import Payload
from .execution import Program

TICKET = struct.Struct("<I")


class RunnerDescriptors(NamedTuple):
    """The file descriptors that a runner inherits."""

    orders: int
    tickets: int
    replies: int
    stdout: int
    stderr: int
    stdout_reader: int
    """The read end of the pipe, at which the runner only looks whether output is left."""
    stderr_reader: int
    stack: int
    """The file into which the runner dumps its Python stack when it crashes."""
    stack_requests: int
    """The socket on which the worker asks for that stack: see runner/stacks.py."""


# Orders, from the worker. A `CallbackAnswer` is one too.


class Boot(NamedTuple):
    """Tells a new runner what it is. This is always the first order."""

    script: Script | None
    spec: RunnerSpec
    pe: int
    pes: int
    address: str
    is_spare: bool
    """True if it starts before its GPUs are free. It exits if it fails or takes GPU memory."""
    hidden_variables: Mapping[str, str] = {}
    """Environment variables that mpiexec must not see, but tasks should."""
    mpi_folder: str = ""
    """A path at which a rank may make a folder, which the worker removes if the rank dies."""


class MeetRanks(NamedTuple):
    """Tells a rank to connect to the other ranks of its group."""

    offers: "list[RankAddress]"


class LoadProgram(NamedTuple):
    """Gives the runner the job of the tasks that follow. It loads that before the first of them."""

    job: int
    program: Program
    cores: tuple[int, ...]
    loads_at_once: bool = False
    """True for a spare, which loads the function without waiting for a task."""
    initializes_at_once: bool = False
    """True for a later stage of a pipeline, which does not let even its initializer wait."""


class TaskBatch(NamedTuple):
    """Gives the runner tasks to run in order, for as long as it gets a ticket for the next."""

    ticket: bytes
    indices: list[int]
    attempts: list[int]
    payloads: list[Payload]


class ForgetShared(NamedTuple):
    """Tells the runner to drop a shared value, which the caller has freed."""

    blob: BlobId


class OutputRead(NamedTuple):
    """Answers `RunnerStep.OUTPUT_UNREAD`."""


# Replies, from the runner. A `TaskReport`, a `LogEntry` and a `TaskNotice` are replies too.

ResultReply = tuple[bytes | None, float, float, object]
"""A task's packed result, its start, its end, and the result's summary for the run's record.

None stands for a file sent over the socket. This is a plain tuple because pickling a class
would take longer than a short task does.
"""


class FailureReply(NamedTuple):
    """Says why the current task has failed, or why a rank cannot join its group."""

    failure: Failure
    start: float = 0
    end: float = 0


class RunnerStep(Enum):
    """A point that the runner has reached."""

    TOP_LEVEL_RAN = auto()
    JOB_LOADED = auto()
    OUTPUT_UNREAD = auto()
    """It has ended a step whose output is still in the pipes, and waits for `OutputRead`."""
    AWAITING_THREADS = auto()
    """It has been asked to exit, and first lets the threads that its tasks have started end."""


class StartupCost(NamedTuple):
    """What it took to get this runner ready. The fields are those of the event `RunnerReady`."""

    seconds: float
    memory: int
    is_on_gpu: bool


class InitializerCost(NamedTuple):
    """The seconds that this runner's initializer took, or 0 if it has none."""

    seconds: float


class RankAddress(NamedTuple):
    """Where the other ranks of a group can reach this one."""

    address: str
    port: int
    mpi_port: str
