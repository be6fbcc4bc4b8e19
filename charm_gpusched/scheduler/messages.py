"""The core's vocabulary: the events that it takes and the commands that it gives.

Functions, items and results are `object` here. The core passes them on without looking inside.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..base.model.attempts import Failure, Place, Point, RunnerSpec
from ..base.model.readings import GpuReading, MemoryReading
from ..base.settings.call_options import JobOptions
from .resources import Request


@dataclass(frozen=True, kw_only=True)
class JobSpec(JobOptions):
    function: str
    """A name for messages."""
    program: object = None
    setup: str = ""
    """Equal for jobs whose initializer and initargs are, so that they can share runners."""
    retry_timeouts: bool = False
    stop_early: bool = False
    """Whether to give up if the first several tasks all fail."""
    prefetch: bool = False
    """Whether workers hold a spare long task, for when the caller keeps the GIL on PE 0."""
    nesting: int = 0
    total: int | None = None
    checkpoint: str | None = None
    """The directory, for telling people how to resume."""
    warning: str | None = None
    """What the closing lines are to repeat."""


# Events from callers.


class JobOpened(NamedTuple):
    job: int
    spec: JobSpec


Label = str | float | None
"""An item that is a number or None stands for itself, and becomes text only if it is shown."""


class TasksSubmitted(NamedTuple):
    job: int
    request: Request
    indices: Sequence[int]
    payloads: Sequence[object]
    sizes: Sequence[int]
    labels: Sequence[Label]


class TaskRejected(NamedTuple):
    """A task that failed before it could be submitted."""

    job: int
    task: int
    failure: Failure


class TasksRestored(NamedTuple):
    """Tasks that a checkpoint answered."""

    job: int
    tasks: int


class JobClosed(NamedTuple):
    """No more tasks will come."""

    job: int


class JobCancelled(NamedTuple):
    job: int


class JobThrottled(NamedTuple):
    """The caller holds too many results: only tasks below this index may start. None lifts that."""

    job: int
    below: int | None


class ResultsReceived(NamedTuple):
    """The caller has fetched the results of a `DeliverResults` that asked for a receipt."""

    job: int
    indices: Sequence[int]


class ResultsLost(NamedTuple):
    """It could not, as a worker that held them is lost."""

    job: int
    indices: Sequence[int]


class LogRecordsHandled(NamedTuple):
    """The caller has caught up with what this runner has logged."""

    runner: int


class ReportAnswered(NamedTuple):
    """`on_report` has dealt with the report for which this runner waits."""

    runner: int
    answer: object


class ControlRequest(NamedTuple):
    """A drain, resume or cancel. Its answer carries the same `request`; None asks for none."""

    request: object
    verb: str
    target: str
    graceful: bool = False


# Events from workers. Their times are the Unix times of their host.


class TasksFinished(NamedTuple):
    runner: int
    indices: Sequence[int]
    values: Sequence[object]
    starts: Sequence[float]
    ends: Sequence[float]
    keeps_values: bool = False
    """Whether some of the values only name what the worker keeps for the caller to fetch."""


class TaskFailed(NamedTuple):
    runner: int
    task: int
    failure: Failure
    start: float
    end: float


class MetricsReported(NamedTuple):
    runner: int
    job: int
    task: int
    attempt: int
    rank: int
    latest: Point
    """All since the last such event, merged."""
    to_record: Sequence[Point]


class TasksReturned(NamedTuple):
    """Tasks that have not started, and now never will in this runner."""

    runner: int
    indices: Sequence[int]


class RunnerExited(NamedTuple):
    """The runner and all its descendants have gone. Without a failure, it was asked to."""

    runner: int
    task: int | None = None
    failure: Failure | None = None
    start: float = 0
    end: float = 0


class NoRoomForRunner(NamedTuple):
    """In place of `RunnerExited`: it never started, as its worker is out of descriptors or processes."""

    runner: int
    failure: Failure


class RunnerReady(NamedTuple):
    """It has run the top level and loaded its first function, but not yet the initializer."""

    runner: int
    seconds: float
    """How long that took."""
    memory: int
    """Bytes of the host's memory that it holds for itself."""
    is_on_gpu: bool
    """Whether it has a CUDA context already, which takes GPU memory."""


class RankReady(NamedTuple):
    runner: int
    offer: object
    """Where the other ranks can meet it."""


class TaskSuspended(NamedTuple):
    """A task in a worker PE waits for the pool, and needs nothing meanwhile."""

    runner: int


class TaskWoken(NamedTuple):
    """It would go on, once it has its resources back."""

    runner: int


class GpuObserved(NamedTuple):
    device: str
    reading: GpuReading
    seconds: float = 0
    """How long the reading took."""


class MemoryObserved(NamedTuple):
    host: str
    reading: MemoryReading


class PesGone(NamedTuple):
    """PEs of one host, of which nothing runs any more. No later event comes from them.

    A worker may send this about itself. The core then gets it once that worker has been ended.
    """

    pes: Sequence[int]
    reason: str
    is_whole_host: bool = False
    time: float = 0


class HostSilent(NamedTuple):
    host: str
    is_silent: bool


class Tick(NamedTuple):
    """Time has passed."""


class Shutdown(NamedTuple):
    """The program is ending."""


# Commands for a worker, each about one runner.


class StartRunner(NamedTuple):
    runner: int
    spec: RunnerSpec
    is_spare: bool = False


class ActivateSpare(NamedTuple):
    """A spare has its GPUs now."""

    runner: int


class JoinGroup(NamedTuple):
    runner: int
    offers: Sequence[object]


class LoadJob(NamedTuple):
    runner: int
    job: int
    program: object
    cores: tuple[int, ...]


class RunTasks(NamedTuple):
    runner: int
    tasks: Sequence[tuple[int, int, object]]
    """The index, attempt and payload of each."""
    expected: float
    """Seconds that a task should take."""
    return_after: float
    """Seconds that one may take before those behind it are returned."""


class RecallTasks(NamedTuple):
    """Return the tasks behind the first. Always answered with `TasksReturned`."""

    runner: int


class EvictTasks(NamedTuple):
    """Get rid of these tasks, killing the runner if it is inside one."""

    runner: int
    indices: frozenset[int]


class StopRunner(NamedTuple):
    runner: int
    kill: bool
    """False gives an idle runner a moment to close its files."""


class ResumeTask(NamedTuple):
    runner: int


class ResumeLogging(NamedTuple):
    """Passes `LogRecordsHandled` on."""

    runner: int


class AnswerReport(NamedTuple):
    """Passes `ReportAnswered` on."""

    runner: int
    answer: object


RunnerCommand = (
    StartRunner
    | ActivateSpare
    | JoinGroup
    | LoadJob
    | RunTasks
    | RecallTasks
    | EvictTasks
    | StopRunner
    | ResumeTask
    | ResumeLogging
    | AnswerReport
)


# Commands for the caller of a job.


class DeliverResults(NamedTuple):
    job: int
    indices: Sequence[int]
    values: Sequence[object]
    """A group's value is a list by rank."""
    place: Place | None
    read_ahead: int
    """How many unfinished tasks keep this job's runners busy."""
    wants_receipt: bool = False


class FailTask(NamedTuple):
    job: int
    task: int
    failure: Failure


class AbortJob(NamedTuple):
    """Every task of the job that has not ended yet ends with this."""

    job: int
    failure: Failure


class ControlAnswer(NamedTuple):
    request: object
    ok: bool
    message: str
    pending: bool = False


@dataclass(slots=True)
class Commands:
    """All that follows from some events, each list in order."""

    for_workers: list[tuple[int, RunnerCommand]] = field(default_factory=list)
    """Each with the worker's address."""
    for_callers: list[DeliverResults | FailTask | AbortJob] = field(default_factory=list)
    answers: list[ControlAnswer] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    log: list[Mapping[str, Any]] = field(default_factory=list)
    unwanted: list[object] = field(default_factory=list)
    """Results that nobody will get, whose memory can go."""

    def take(self) -> "Commands":
        """All that has gathered. This object is left empty, for those that write to it."""
        taken = Commands(
            self.for_workers, self.for_callers, self.answers, self.notices, self.log, self.unwanted
        )
        self.for_workers, self.for_callers, self.answers = [], [], []
        self.notices, self.log, self.unwanted = [], [], []
        return taken
