"""The events that the scheduler takes, and the commands that it gives.

Functions, items and results are typed as `object`: the scheduler never looks inside them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..base.model.attempts import Failure, Place, Point, RunnerSpec
from ..base.model.cluster import Host
from ..base.model.readings import GpuReading, MemoryReading
from ..base.model.slurm_jobs import SlurmNews
from ..base.settings.call_options import JobOptions
from .resources import Request


@dataclass(frozen=True, kw_only=True)
class JobSpec(JobOptions):
    """What the scheduler knows of a call: the user's options, and these fields."""

    function_name: str
    program: object = None
    """The pickled function and initializer, which runners get in `LoadJob`."""
    setup_key: str = ""
    """A key for the initializer and its arguments. Jobs with equal keys share runners."""
    retry_timeouts: bool = False
    stop_early: bool = False
    """True to cancel the job if its first several tasks all fail."""
    prefetch: bool = False
    """True if each runner holds its next task in advance, as the caller may stall the scheduler."""
    nesting: int = 0
    """0 for a call from the main program, 1 for a call from one of its tasks, and so on."""
    total: int | None = None
    checkpoint: str | None = None
    """The checkpoint's directory, for telling the user how to resume."""


# Events from callers.


class JobOpened(NamedTuple):
    """A caller has begun a call."""

    job: int
    spec: JobSpec


class TasksSubmitted(NamedTuple):
    """A caller adds tasks of one request and priority. Each sequence has an entry for each."""

    job: int
    request: Request
    indices: Sequence[int]
    payloads: Sequence[object]
    sizes: Sequence[int]
    labels: Sequence[str]
    priority: int = 0
    record: Mapping[str, Sequence[object]] = {}
    """What the run's record keeps of these tasks, as a list for each field."""


class TaskRejected(NamedTuple):
    """A caller could not submit a task, for example because its item cannot be pickled."""

    job: int
    task: int
    failure: Failure
    record: Mapping[str, Sequence[object]] = {}


class TasksRestored(NamedTuple):
    """A caller has taken this many results from a checkpoint."""

    job: int
    tasks: int
    record: Mapping[str, Sequence[object]] = {}


class JobClosed(NamedTuple):
    """A caller will add no more tasks to this job."""

    job: int


class JobCancelled(NamedTuple):
    """A caller gives up all unfinished tasks of this job."""

    job: int


class JobThrottled(NamedTuple):
    """A caller with too many unread results lets only lower indices start. None lifts the limit."""

    job: int
    below: int | None


class TasksExpected(NamedTuple):
    """A caller that reads its items lazily guesses how many tasks the job will have in all."""

    job: int
    tasks: int


class StageOpened(NamedTuple):
    """A caller has begun an `imap` with an initializer, which may turn out to feed another."""

    job: int
    request: Request | None
    """What each task will ask for, or None if that depends on the item."""


class StageAwaited(NamedTuple):
    """A caller waits for a stage's first result, so it has opened all the stages."""


class ResultsReceived(NamedTuple):
    """A caller has fetched the results of a `DeliverResults` that wanted a receipt."""

    job: int
    indices: Sequence[int]


class ResultsLost(NamedTuple):
    """A caller could not fetch these results, because the worker that kept them is lost."""

    job: int
    indices: Sequence[int]


class ToldToStop(NamedTuple):
    """A caller's `on_report` has returned True for the first time in this attempt."""

    job: int
    task: int
    attempt: int
    step: float | None


class ControlRequest(NamedTuple):
    """A caller or the command line steers the run, or asks about its tasks."""

    request: object
    """The id that each `ControlAnswer` repeats, or None if no answer is wanted."""
    verb: str
    """One of those in `policy.controls`, such as "drain"."""
    target: str
    graceful: bool = False
    priority: int = 0


# Events from workers. Starts and ends are Unix times, by the clock of the worker's host.


class TasksFinished(NamedTuple):
    """A worker reports tasks that have succeeded."""

    runner: int
    indices: Sequence[int]
    values: Sequence[object]
    starts: Sequence[float]
    ends: Sequence[float]
    keeps_values: bool = False
    """True if some values are references to large results, which the caller must fetch."""
    summaries: Sequence[object] = ()
    """What the run's record keeps of each result."""


class TaskFailed(NamedTuple):
    """A worker reports a task that has raised. Its runner is still alive."""

    runner: int
    task: int
    failure: Failure
    start: float
    end: float


class MetricsReported(NamedTuple):
    """A worker passes on what a running task has given to `context().report`."""

    runner: int
    job: int
    task: int
    attempt: int
    rank: int
    latest: Point
    """All reports since the previous event, merged into one for the status."""
    to_record: Sequence[Point]


class TasksReturned(NamedTuple):
    """A worker gives back tasks that this runner has not started."""

    runner: int
    indices: Sequence[int]


class RunnerExited(NamedTuple):
    """A worker reports that a runner and all its descendants have gone."""

    runner: int
    task: int | None = None
    """The index of the task that it was running."""
    failure: Failure | None = None
    """The reason for its exit, or None if it was told to stop."""
    start: float = 0
    end: float = 0
    stack: str = ""
    """Where the task was, if it has been cancelled or is a rank of a group."""


class StackDumped(NamedTuple):
    """A worker answers `DumpStack`. The text is empty if the runner has not responded."""

    runner: int
    stack: str


class NoRoomForRunner(NamedTuple):
    """A worker could not start a runner, for lack of descriptors or processes. No exit follows."""

    runner: int
    failure: Failure


class RunnerReady(NamedTuple):
    """A worker reports that a runner has done its imports. The initializer has yet to run."""

    runner: int
    seconds: float
    memory: int
    """Bytes of host memory that the runner holds."""
    is_on_gpu: bool
    """True if its imports have made a CUDA context, which takes GPU memory."""
    reaper: int = 0
    """The pid under which a `GpuReading` lists the runner's memory."""


class RunnerLoaded(NamedTuple):
    """A worker reports that a runner's initializer has returned. Without one, `seconds` is 0."""

    runner: int
    seconds: float


class RankReady(NamedTuple):
    """A worker offers the address at which the other ranks of a group can meet this runner."""

    runner: int
    offer: object


class TaskSuspended(NamedTuple):
    """A worker's own task (`isolate=False`) waits for the pool, and lends its resources."""

    runner: int


class TaskWoken(NamedTuple):
    """A worker's suspended task wants its resources back. `ResumeTask` grants them."""

    runner: int


class GpuObserved(NamedTuple):
    """A worker has read the state of its GPU, which took `seconds`."""

    device: str
    reading: GpuReading
    seconds: float = 0


class CallerOnGpus(NamedTuple):
    """A caller answers `AskCallersGpus`, with the hex digits of those GPUs' UUIDs."""

    uuids: Sequence[str]


# Events about hosts and the whole run.


class MemoryObserved(NamedTuple):
    """A host's agent has read how much memory is left there."""

    host: str
    reading: MemoryReading


class PesGone(NamedTuple):
    """The watchdog has found PEs of one host lost. They run nothing, and send no more events."""

    pes: Sequence[int]
    reason: str
    is_whole_host: bool = False
    time: float = 0


class HostSilent(NamedTuple):
    """The watchdog reports that a host has stopped answering, or answers again."""

    host: str
    is_silent: bool


class AllocationNews(NamedTuple):
    """The caller passes on what an allocation's launcher reports. `SlurmEnded` always comes."""

    allocation: int
    news: SlurmNews


class HostsJoined(NamedTuple):
    """An allocation's gateway brings its hosts. Their readings follow, but they take no task yet.

    Their names and PEs are new, even where an earlier allocation was on the same node.
    """

    allocation: int
    hosts: Sequence[Host]


class AllocationStarted(NamedTuple):
    """An allocation's gateway reports that all its PEs have their roles, and can take tasks."""

    allocation: int


class DirectoryRead(NamedTuple):
    """The scheduler's driver answers `ReadDirectory`."""

    job: int
    task: int
    digest: str
    """It changes whenever the task saves something, and is empty if there is nothing."""


class Tick(NamedTuple):
    """The scheduler's driver sends this a few times a second, for rules that depend on time."""

    time: float = 0
    """The Unix time, for the run's record."""


class Shutdown(NamedTuple):
    """The scheduler's driver reports that the program is ending."""


# Commands from the scheduler to a worker, each about one of its runners.


class StartRunner(NamedTuple):
    """Start a runner. A spare must leave its GPUs alone until `ActivateSpare`."""

    runner: int
    spec: RunnerSpec
    is_spare: bool = False


class ActivateSpare(NamedTuple):
    """Let a spare use its GPUs: the runner before it has gone."""

    runner: int


class JoinGroup(NamedTuple):
    """Have a rank meet the others, whose offers are listed by rank."""

    runner: int
    offers: Sequence[object]


class LoadJob(NamedTuple):
    """Have a runner load the function of the tasks that follow, and pin it to these cores."""

    runner: int
    job: int
    program: object
    cores: tuple[int, ...]
    initializes_at_once: bool = False
    """True if it is to run the initializer without waiting for a task."""


class RunTasks(NamedTuple):
    """Have a runner run these tasks in order, after those that it holds."""

    runner: int
    tasks: Sequence[tuple[int, int, object]]
    """The index, attempt and payload of each task. Plain tuples are much cheaper to pickle."""
    expected: float
    """Seconds that a task is expected to take."""
    return_after: float
    """Seconds that a task may run before the worker returns those that wait behind it."""


class RecallTasks(NamedTuple):
    """Give back all of a runner's tasks but the first. `TasksReturned` always answers this."""

    runner: int


class EvictTasks(NamedTuple):
    """Remove cancelled tasks from a runner, and kill it if it is running one of them."""

    runner: int
    indices: frozenset[int]


class DumpStack(NamedTuple):
    """Find out where in its code a runner is, and leave it running."""

    runner: int


class StopRunner(NamedTuple):
    """End a runner. Without `kill`, it gets a moment to close its files."""

    runner: int
    kill: bool


class ResumeTask(NamedTuple):
    """Let a suspended task go on: it has its resources again."""

    runner: int


class ResumeOutput(NamedTuple):
    """Read a runner's output and log records again. The caller sends this, once caught up."""

    runner: int


class AnswerReport(NamedTuple):
    """Give a waiting task the answer of `on_report`. The caller sends this."""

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
    | DumpStack
    | StopRunner
    | ResumeTask
    | ResumeOutput
    | AnswerReport
)


# Commands from the scheduler to a caller.


class DeliverResults(NamedTuple):
    """Hand over the results of these tasks. A group's result is a list by rank."""

    job: int
    indices: Sequence[int]
    values: Sequence[object]
    place: Place | None
    read_ahead: int
    """The number of unfinished tasks that keeps this job's runners busy."""
    wants_receipt: bool = False
    """True if the caller must answer with `ResultsReceived` or `ResultsLost`."""


class FailTask(NamedTuple):
    """End one task with this failure. It will not be tried again."""

    job: int
    task: int
    failure: Failure


class AbortJob(NamedTuple):
    """End every unfinished task of the job with this failure."""

    job: int
    failure: Failure


class AskCallersGpus(NamedTuple):
    """Ask this job's caller on which GPUs it has a CUDA context, as NVML cannot tell."""

    job: int


class ControlAnswer(NamedTuple):
    """Answer a `ControlRequest`. After a `pending` answer, the final one is still to come."""

    request: object
    ok: bool
    message: str
    pending: bool = False
    tasks: Sequence[Mapping[str, Any]] = ()
    """The rows that the verb "waiting" asks for."""


class RequestAllocation(NamedTuple):
    """Ask SLURM for one more job. Allocations are numbered from 1, and no number is used twice."""

    allocation: int


class ReleaseAllocation(NamedTuple):
    """Give a job back, or withdraw it from the queue."""

    allocation: int


class ReadDirectory(NamedTuple):
    """Look at what a task has saved in `context().directory`, which its payload names."""

    job: int
    task: int
    payload: object


@dataclass(slots=True)
class Commands:
    """Everything that follows from a batch of events. Each list is in order."""

    for_workers: list[tuple[int, RunnerCommand]] = field(default_factory=list)
    """Pairs of a worker's PE and a command for it."""
    for_callers: list[DeliverResults | FailTask | AbortJob | AskCallersGpus] = field(
        default_factory=list
    )
    for_slurm: list[RequestAllocation | ReleaseAllocation] = field(default_factory=list)
    for_storage: list[ReadDirectory] = field(default_factory=list)
    answers: list[ControlAnswer] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    """Lines to print for the user."""
    log: list[Mapping[str, Any]] = field(default_factory=list)
    """Events for the run's record, as runs/records/__init__.py describes them."""
    unwanted: list[object] = field(default_factory=list)
    """Results that no caller will get, whose memory can be freed."""
