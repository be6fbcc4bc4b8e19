"""Loads a job's function and calls it on items. Every kind of runner does that through here."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from ..base.errors import GpuSchedError, SerializationError, TaskCrashedError
from ..base.model.attempts import Cause, Failure
from ..base.model.call_style import CallStyle
from ..caller_state.mirror import Mirror
from ..runs.trials import context
from ..runs.trials.context import Context, RunningTask
from ..runs.trials.reports import Reporter
from ..runs.trials.summaries import Summarizer, Summary
from ..values import reducers
from ..values.blobs import Blob, BlobId
from ..values.serialize import Packed, Parcel, Payload, pack, unpack
from . import failures

TaskEntry = tuple[int, int, Payload]
"""A task's index, its attempt and its packed item, as the scheduler sends them."""


@dataclass(frozen=True)
class Program:
    """All that a runner needs to run a job's tasks, other than their items."""

    function: Payload
    """The function and the `retry_on` types."""
    style: CallStyle = "item"
    setup: Payload | None = None
    """The initializer and its arguments."""
    setup_key: str = ""
    """A key that is equal for jobs whose initializers and their arguments are."""
    nesting: int = 0
    """How many tasks deep the call was made."""
    timeout: float | None = None
    asks_caller: bool = False
    """True if a task's `report` waits for the caller's `on_report`."""
    records_results: bool = False
    """True if the run's record is to have a summary of each result."""

    def payloads(self) -> list[Payload]:
        """Return the parts whose data must reach a runner's host."""
        return [self.function, self.setup or b""]

    def with_payloads(self, payloads: Sequence[Payload]) -> "Program":
        """Return this program with local copies of its `payloads()`."""
        function, setup = payloads
        return replace(self, function=function, setup=setup or None)


class _LoadedFunction(NamedTuple):
    call: Callable[[Any], Any]
    retry_on: tuple[type[BaseException], ...] = ()


class TaskExecutor:
    """Keeps what lasts between a runner's tasks: the function, its setup and shared values.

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
        self.mirror = mirror
        self.reporter = Reporter(lambda _: None)
        self.summary: Summary = None
        """What the record is to keep of the result that `run` has last returned."""
        self._summarizer = Summarizer(is_wanted=False)
        self._gpu_fraction = gpu_fraction
        self._interrupts = interrupts
        self._is_initialized = False
        self._shared: dict[BlobId, Any] = {}
        self._job = 0
        self._program = Program(b"")
        self._function: _LoadedFunction | Failure = _LoadedFunction(_raise_freed)
        self._item_with_globals: Parcel | None = None
        """The job's latest item that has brought globals of its own."""

    def load(self, job: int, program: Program) -> Failure | None:
        return self.load_function(job, program) or self.initialize(program)

    def load_function(self, job: int, program: Program) -> Failure | None:
        """Begin a job: take on its caller's state, and unpickle its function."""
        context.current = RunningTask(self.base, job, -1, 0, None, self.reporter)
        self.reporter.asks_caller = program.asks_caller
        self._job, self._program = job, program
        self._summarizer = Summarizer(program.records_results)
        self._item_with_globals = None
        if failure := self.try_following_caller():
            return failure
        self._function = self._open_function(program.function)
        return self._function if isinstance(self._function, Failure) else None

    def initialize(self, program: Program) -> Failure | None:
        """Run the initializer, unless this runner has done so."""
        if not self._is_initialized:
            try:
                initializer, arguments = self._open(program.setup) if program.setup else (None, ())
                self._cap_torch_memory()
                if initializer is not None:
                    with self.mirror.initializing() if self.mirror else contextlib.nullcontext():
                        self.base = replace(self.base, state=initializer(*arguments))
            except BaseException as error:
                return self._failure_for(error, Cause.SETUP, "the initializer failed: ")
        self._is_initialized = True
        return None

    def run(self, index: int, attempt: int, payload: Payload) -> bytes | Packed | Failure:
        """Run one task, and return its packed result."""
        directory = None if isinstance(payload, bytes) else payload.directory
        job, reporter = self._job, self.reporter
        context.current = RunningTask(self.base, job, index, attempt, directory, reporter)
        if isinstance(function := self._function, Failure):
            return function
        try:
            item = unpack(payload) if isinstance(payload, bytes) else self._open_item(payload)
        except Exception as error:
            return _wrapped(error, SerializationError(f"item {index} cannot be unpickled: {error}"))
        try:
            result = function.call(item)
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
        return packed

    def follow_caller(self) -> None:
        """Give this process the caller's globals, directory and variables, as of this job."""
        if self.mirror:
            payload = self._program.function
            parcel = payload if isinstance(payload, Parcel) else Parcel(payload)
            self.mirror.follow(parcel.snapshot, functools.partial(self._open_global, parcel))
            if self._item_with_globals:
                self.add_globals(self._item_with_globals)

    def try_following_caller(self) -> Failure | None:
        try:
            self.follow_caller()
        except BaseException as error:
            return self._failure_for(error, Cause.SETUP, "the function cannot be loaded: ")
        return None

    def add_globals(self, parcel: Parcel) -> None:
        """Set the globals that a parcel has brought, beside those that are set already."""
        if self.mirror and parcel.snapshot:
            self.mirror.add(parcel.snapshot, functools.partial(self._open_global, parcel))

    def parcels_of_globals(self) -> list[Parcel]:
        """Return what `add_globals` needs to give another process the current task's globals."""
        payloads = self._program.function, self._item_with_globals
        return [each._replace(body=b"") for each in payloads if isinstance(each, Parcel)]

    def forget(self, blob: BlobId) -> None:
        """Drop a shared value that the caller has freed, and the function if that holds it."""
        if self.mirror:
            self.mirror.globals.forget(blob)
        self._shared.pop(blob, None)
        if isinstance(parcel := self._program.function, Parcel) and blob in dict(parcel.shared):
            self._function = _LoadedFunction(_raise_freed)

    def _failure_for(self, error: BaseException, cause: Cause, doing: str = "") -> Failure:
        if isinstance(error, self._interrupts):
            raise error
        return failures.from_exception(error, cause, doing)

    def _callback_failure(self, index: int, attempt: int) -> Failure | None:
        """Return what `on_report` has raised for this attempt, if anything."""
        return self.reporter.failures.pop((self._job, index, attempt), None)

    def _open_function(self, payload: Payload) -> _LoadedFunction | Failure:
        try:
            function, retry_on = self._open(payload)
        except BaseException as error:
            return self._failure_for(error, Cause.SETUP, "the function cannot be loaded: ")
        if self._program.style != "item":
            function = functools.partial(_CALL_STYLES[self._program.style], function)
        return _LoadedFunction(function, retry_on)

    def _open_item(self, item: Parcel) -> Any:
        if item.snapshot:
            self._item_with_globals = item
            self.add_globals(item)
        return self._open(item)

    def _open(self, payload: Payload) -> Any:
        if isinstance(payload, bytes):
            return unpack(payload)
        return unpack(_writable(payload.body), functools.partial(self._open_shared, payload))

    def _open_shared(self, parcel: Parcel, name: BlobId) -> Any:
        """Return a value from `pool.put`, which is unpickled only once in each runner."""
        if name not in self._shared:
            data = dict(parcel.shared)[name]
            view = data.view(writable=False) if isinstance(data, Blob) else memoryview(data)
            # Unpickling sets the value's classes back to how they were at `pool.put`.
            newer = reducers.class_states()
            self._shared[name] = unpack(_unless_freed(view))
            reducers.restore_class_states(newer)
        return self._shared[name]

    def _open_global(self, parcel: Parcel, data: bytes | BlobId, used: set[BlobId]) -> Any:
        """Unpickle one of the caller's globals, and add the blobs that it rests on to `used`."""

        def open_shared(name: BlobId) -> Any:
            used.add(name)
            return self._open_shared(parcel, name)

        if isinstance(data, bytes):
            return unpack(data, open_shared)
        used.add(data)
        return unpack(_writable(dict(parcel.shared)[data]), open_shared)

    def _cap_torch_memory(self) -> None:
        """Keep PyTorch to the runner's share of its GPU. Other frameworks go by variables."""
        torch = sys.modules.get("torch")
        if 0 < self._gpu_fraction < 1 and torch and torch.cuda.is_available():
            torch.cuda.set_per_process_memory_fraction(self._gpu_fraction)


def _writable(data: bytes | Blob) -> bytes | memoryview:
    return _unless_freed(data.view(writable=True) if isinstance(data, Blob) else data)


def _unless_freed(data: bytes | memoryview) -> bytes | memoryview:
    """Return the data. That of a blob which has been freed arrives empty."""
    return data or _raise_freed(None)


def _wrapped(cause: BaseException, error: GpuSchedError) -> Failure:
    """Return the failure for an error of the pool's that another exception has caused."""
    error.__cause__ = cause
    return failures.from_exception(error)


def _raise_freed(_: object) -> NoReturn:
    raise SerializationError(
        "its data has been freed: keep the handle from pool.put alive, and give it only to the "
        "pool that made it"
    )


_CALL_STYLES: dict[str, Callable[[Any, Any], Any]] = {
    "star": lambda function, item: function(*item),
    "apply": lambda function, item: function(*item[0], **item[1]),
    "pair": lambda _, item: item[0](item[1]),
}
