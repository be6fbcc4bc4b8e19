"""Loads a job's function and calls it on items. Every kind of runner does that through here."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..base.errors import GpuSchedError, SerializationError, TaskCrashedError
from ..base.model.attempts import Cause, Failure
from ..base.model.call_style import CallStyle
from ..base.program.interpreter import after_import
from ..caller_state.globals.loading import TaskInputs, holds_nothing
from ..caller_state.globals.placing import StaleRunnerError
from ..caller_state.mirror import Mirror
from ..caller_state.random_streams import Seeds
from ..checkpoint.changes.inputs import Environment
from ..checkpoint.changes.watching import Recording, Watcher
from ..runs.trials import context
from ..runs.trials.context import Context, RunningTask
from ..runs.trials.reports import Reporter
from ..runs.trials.summaries import Summarizer, Summary
from ..values.blobs import BlobId
from ..values.serialize import Packed, Parcel, Payload, pack, unpack
from . import failures

TaskEntry = tuple[int, int, Payload]
"""A task's index, its attempt and its packed item, as the scheduler sends them."""

_UNWATCHED = contextlib.nullcontext()


@dataclass(frozen=True)
class Program:
    """All that a runner needs to run a job's tasks, other than their items."""

    function: Payload
    """The function and the `retry_on` types."""
    style: CallStyle = "item"
    setup_key: str = ""
    """A key that is equal for jobs whose initializers and all that they read are."""
    seeds: Seeds = Seeds()  # noqa: RUF009
    setup_seeds: Seeds | None = None
    """The initializer's seeds, if there is one. It travels in the function's snapshot."""
    is_one_off: bool = False
    """True if each runner has only one task."""
    nesting: int = 0
    """How many tasks deep the call was made."""
    timeout: float | None = None
    asks_caller: bool = False
    """True if a task's `report` waits for the caller's `on_report`."""
    records_results: bool = False
    """True if the run's record is to have a summary of each result."""
    watched: Environment | None = None
    """The caller's environment, if a checkpoint is to know what each task has read."""


class _Function(NamedTuple):
    """A job's function, in the form in which it takes an item."""

    call: Callable[[Any], Any]
    retry_on: tuple[type[BaseException], ...]


class TaskExecutor:
    """Keeps what lasts between a runner's tasks: the job, and what its initializer has made.

    Its methods return a `Failure` where the user's code raises an exception.
    """

    def __init__(
        self,
        base: Context,
        gpu_fraction: float = 1,
        mirror: Mirror | None = None,
        interrupts: tuple[type[BaseException], ...] = (),
    ) -> None:
        """Without a `mirror`, tasks run in their caller's own process.

        Exceptions of the types in `interrupts` are no failures, and are raised as they are.
        """
        self.base = base
        """The part of `context()` that is the same for all tasks."""
        self.mirror = mirror or Mirror()
        self.reporter = Reporter(lambda _: None)
        self.on_initialized: Callable[[float], None] = lambda _: None
        """Is called with the seconds that an initializer took, once that has returned."""
        self.summary: Summary = None
        """What the record is to keep of the result that `run` has last returned."""
        self._summarizer = Summarizer(is_wanted=False)
        self._gpu_fraction = gpu_fraction
        self._must_cap_torch = 0 < gpu_fraction < 1
        self._interrupts = interrupts
        self._job = 0
        self._program = Program(b"")
        self.state: Payload = b""
        """The parcel whose snapshot the process follows: the function's, or an item's."""
        self._must_follow = self._is_seeded = False
        self._is_ready = False
        """True if a task that brings nothing but its item needs no `initialize`."""
        self._common: _Function | None = None
        """The job's function, if tasks need no copies of it."""
        self._began = self._seconds_copying = 0.0
        self._watcher = Watcher()

    def load_function(self, job: int, program: Program) -> Failure | None:
        """Begin a job: take on its caller's state, and import what its function needs."""
        context.current = RunningTask(self.base, job, -1, 0, None, self.reporter)
        self.reporter.asks_caller = program.asks_caller
        self._job, self._program, self.state, self._common = job, program, program.function, None
        self._summarizer = Summarizer(program.records_results)
        self._is_ready, self._began, self._seconds_copying = False, time.monotonic(), 0
        if program.watched:
            self._watcher.begin_job(program.watched)
        try:
            self.mirror.seeder.seed(program.seeds, ())  # For the top levels that this imports.
            if program.setup_seeds and program.setup_key != self.mirror.globals.setup_key:
                self.mirror.globals.drop_setup()
            self.follow_caller()
            function, retry_on = TaskInputs(self.mirror.globals, program.function).function()
        except BaseException as error:
            return self._failure_for(error, Cause.SETUP, "the function cannot be loaded: ")
        self._common = self._in_style(function, retry_on) if holds_nothing(function) else None
        return None

    def initialize(self, index: int, payload: Payload) -> Failure | None:
        """Take on the state for a task, and run the initializer unless this process has done so."""
        program, runner_globals = self._program, self.mirror.globals
        state = payload if isinstance(payload, Parcel) and payload.snapshot else program.function
        is_other = getattr(state, "snapshot", None) != getattr(self.state, "snapshot", None)
        self.state = state
        try:
            if runner_globals.take_back() or is_other or self._must_follow:
                self.follow_caller()
        except BaseException as error:
            return self._failure_for(error, Cause.SETUP, "the globals cannot be loaded: ")
        if self._must_cap_torch:
            self._must_cap_torch = False
            after_import("torch", functools.partial(_cap_torch_memory, self._gpu_fraction))
        if not program.setup_seeds:
            return None
        if runner_globals.setup_key is None and runner_globals.setup:
            initializer, arguments = runner_globals.setup
            # In a runner for one task, what the initializer seeds is meant for that task.
            self._is_seeded = program.is_one_off
            seeds = self._seeds_for(index, payload) if program.is_one_off else program.setup_seeds
            self.mirror.seeder.seed(seeds, runner_globals.generators)
            recording = program.watched and Recording(self._watcher, is_setup=True)
            began = time.monotonic()
            try:
                with self.mirror.initializing(program.setup_key), recording or _UNWATCHED:
                    runner_globals.state = initializer(*arguments)
            except BaseException as error:
                return self._failure_for(error, Cause.SETUP, "the initializer failed: ")
            self.on_initialized(time.monotonic() - began)
        if self.base.state is not runner_globals.state:
            self.base = replace(self.base, state=runner_globals.state)
        return None

    def run(self, index: int, attempt: int, payload: Payload) -> bytes | Packed | Failure:
        """Run one task, and return its packed result."""
        is_plain = type(payload) is bytes
        if not (is_plain and self._is_ready):
            if failure := self.initialize(index, payload):
                return failure
            self._is_ready = is_plain and self._common is not None
        directory = None if isinstance(payload, bytes) else payload.directory
        job, reporter = self._job, self.reporter
        context.current = RunningTask(self.base, job, index, attempt, directory, reporter)
        try:
            function, item = self._load_task(index, payload)
        except Exception as error:
            return _wrapped(error, SerializationError(f"item {index} cannot be unpickled: {error}"))
        recording = self._program.watched and Recording(self._watcher)
        try:
            result = recording.call(function.call, item) if recording else function.call(item)
        except BaseException as error:
            cause = Cause.RETRY_ON if isinstance(error, function.retry_on) else Cause.ERROR
            if isinstance(error, SystemExit):
                crash = TaskCrashedError(f"the task called sys.exit({error.code!r})")
                return self._callback_failure(index, attempt) or _wrapped(error, crash)
            return self._callback_failure(index, attempt) or self._failure_for(error, cause)
        if reporter.failures and (failure := self._callback_failure(index, attempt)):
            return failure
        try:
            packed = pack(result, to_cpu=True)
        except Exception as error:
            what = f"the result of item {index} ({type(result).__name__})"
            return _wrapped(error, SerializationError(f"{what} cannot be pickled: {error}"))
        self.summary = self._summarizer.of(index, result, type(packed) is bytes)
        return recording.attach_to(packed) if recording else packed

    def follow_caller(self) -> None:
        """Give this process the caller's globals and surroundings, as of the current task."""
        self._must_follow = True  # If this fails, the next task tries again.
        if isinstance(self.state, Parcel):
            self.mirror.follow(self.state)
        self._must_follow = False

    def expect_changes(self) -> None:
        """Have the next task take on its caller's state again, as the process has left that."""
        self._must_follow, self._is_ready = True, False

    def forget(self, blob: BlobId) -> None:
        """Drop the globals that rest on shared data which the caller has freed."""
        if self.mirror.globals.forget(blob):
            self.expect_changes()

    def _load_task(self, index: int, payload: Payload) -> tuple[_Function, Any]:
        """Unpickle a task's function and item, and give its generators a stream of their own."""
        runner_globals = self.mirror.globals
        generators = runner_globals.generators
        if self._common and isinstance(payload, bytes):
            function, item = self._common, unpack(payload)
        else:
            began = time.monotonic()
            inputs = TaskInputs(runner_globals, self._program.function, payload)
            common = None if inputs.are_linked else self._common
            function = common or self._in_style(*inputs.function())
            copied, item = time.monotonic(), inputs.item()
            has_shared_values = isinstance(payload, Parcel) and payload.shared
            self._note_copying((time.monotonic() if has_shared_values else copied) - began)
            generators = generators + inputs.generators
        if not self._is_seeded:
            self.mirror.seeder.seed(self._seeds_for(index, payload), generators)
        runner_globals.has_served = True
        return function, item

    def _seeds_for(self, index: int, payload: Payload) -> Seeds:
        seeds: Seeds = getattr(payload, "seeds", None) or self._program.seeds.of(index)
        return seeds.of(self.base.rank) if self.base.rank else seeds

    def _in_style(self, function: Any, retry_on: tuple[type[BaseException], ...]) -> _Function:
        if (style := self._program.style) != "item":
            function = functools.partial(_CALL_STYLES[style], function)
        return _Function(function, retry_on)

    def _note_copying(self, seconds: float) -> None:
        self._seconds_copying += seconds
        if self._seconds_copying > max(1, (time.monotonic() - self._began) / 10):
            self._seconds_copying = -math.inf
            self.mirror.warn(
                "Each task gets its own copy of what is bound to its function, and of each value "
                "from pool.put, and making those takes over a tenth of the time. Build what tasks "
                "only read in the initializer."
            )

    def _failure_for(self, error: BaseException, cause: Cause, doing: str = "") -> Failure:
        if isinstance(error, self._interrupts):
            raise error
        return failures.from_exception(
            error, Cause.STALE if isinstance(error, StaleRunnerError) else cause, doing
        )

    def _callback_failure(self, index: int, attempt: int) -> Failure | None:
        """Return what `on_report` has raised for this attempt, if anything."""
        return self.reporter.failures.pop((self._job, index, attempt), None)


def _cap_torch_memory(gpu_fraction: float, torch: Any) -> None:
    """Keep PyTorch to the runner's share of its GPU. Other frameworks go by variables."""
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(gpu_fraction)


def _wrapped(cause: BaseException, error: GpuSchedError) -> Failure:
    """Return the failure for an error of the pool's that another exception has caused."""
    error.__cause__ = cause
    return failures.from_exception(error)


_CALL_STYLES: dict[str, Callable[[Any, Any], Any]] = {
    "star": lambda function, item: function(*item),
    "apply": lambda function, item: function(*item[0], **item[1]),
    "pair": lambda _, item: item[0](item[1]),
}
