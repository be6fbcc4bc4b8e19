"""Loads a job's function and runs its tasks, in a runner or in a worker PE."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from ..base.errors import GpuSchedError, SerializationError, TaskCrashedError
from ..base.model.attempts import Cause, Failure
from ..base.model.call_style import CallStyle
from ..caller_state.mirror import Mirror
from ..runs.trials import context
from ..runs.trials.context import Context
from ..runs.trials.reports import Reporter
from ..values import reducers
from ..values.blobs import Blob, BlobId
from ..values.serialize import WITH_FOLDER, Packed, Parcel, Payload, pack, unpack
from . import failures


@dataclass(frozen=True)
class Program:
    function: Payload
    """The function and the `retry_on` types."""
    style: CallStyle = "item"
    setup: Payload | None = None
    """The initializer and its arguments."""
    setup_key: str = ""
    nesting: int = 0
    timeout: float | None = None
    is_mixed: bool = False
    """Whether items may bring other functions, so that this one's failure is not the job's."""
    asks_caller: bool = False
    """Whether a report waits for `on_report`."""
    folder: str | None = None
    """With a checkpoint: the one that holds its items' own."""


class _Function(NamedTuple):
    call: Callable[[Any], Any]
    retry_on: tuple[type[BaseException], ...] = ()


class Executor:
    """One runner's state: the initializer has run at most once, and shared values are kept."""

    def __init__(
        self, base: Context, gpu_fraction: float = 1, mirror: Mirror | None = None
    ) -> None:
        """Without a `mirror`, tasks run in their caller's own process."""
        self.base = base
        self.mirror = mirror
        self.reporter = Reporter(lambda _: None)
        self._job_payload: Payload = b""
        self._item_payload: Parcel | None = None
        """The last of the job that has brought globals of its own."""
        self._gpu_fraction = gpu_fraction
        self._initialised = False
        self._shared: dict[BlobId, Any] = {}
        self._job = 0
        self._used_by_function: set[BlobId] = set()
        self._function: _Function | Failure = _Function(_freed)
        self._style: CallStyle = "item"
        self._folder: str | None = None
        self._own_function: tuple[bytes, _Function | Failure] | None = None
        """The last that an item brought."""

    def load(self, job: int, program: Program) -> Failure | None:
        return self.load_function(job, program) or self.initialize(job, program)

    def load_function(self, job: int, program: Program) -> Failure | None:
        context.current = self.base, job, -1, 0, None, self.reporter
        self.reporter.asks_caller = program.asks_caller
        self._style, self._own_function, self._folder = program.style, None, program.folder
        self._job_payload, self._item_payload = program.function, None
        try:
            self.follow_caller()
        except BaseException as error:
            return failures.from_exception(error, Cause.SETUP, "the function cannot be loaded: ")
        cause = Cause.ERROR if program.is_mixed else Cause.SETUP
        self._function = self._open_function(program.function, cause)
        if isinstance(self._function, Failure) and self._function.cause.spoils_runner:
            return self._function
        return None

    def initialize(self, job: int, program: Program) -> Failure | None:
        if not self._initialised:
            try:
                initializer, arguments = self._open(program.setup) if program.setup else (None, ())
                self._cap_torch()
                if initializer is not None:
                    with self.mirror.initializing() if self.mirror else contextlib.nullcontext():
                        self.base = replace(self.base, state=initializer(*arguments))
            except BaseException as error:
                return failures.from_exception(error, Cause.SETUP, "the initializer failed: ")
        self._initialised = True
        self._job = job
        self._used_by_function = {blob for blob, _ in getattr(program.function, "shared", ())}
        return None

    def run(self, index: int, attempt: int, payload: Payload) -> bytes | Packed | Failure:
        if isinstance(payload, bytes):
            function, directory = self._function, None
            if self._folder and payload.startswith(WITH_FOLDER):
                name, _, payload = payload[1:].partition(b"/")
                directory = f"{self._folder}/{name.decode()}"
            context.current = self.base, self._job, index, attempt, directory, self.reporter
        else:
            context.current = self.base, self._job, index, attempt, payload.directory, self.reporter
            function = self._function_for(payload)
        if isinstance(function, Failure):
            return function
        try:
            item = unpack(payload) if isinstance(payload, bytes) else self._open_item(payload)
        except Exception as error:
            return _as(SerializationError(f"item {index} cannot be unpickled: {error}"), error)
        try:
            result = function.call(item)
        except BaseException as error:
            return self._refusal(index, attempt) or _failure_of(error, function)
        if self.reporter.failures and (refusal := self._refusal(index, attempt)):
            return refusal
        try:
            return pack(result, to_cpu=True)
        except Exception as error:
            what = f"the result of item {index} ({type(result).__name__})"
            return _as(SerializationError(f"{what} cannot be pickled: {error}"), error)

    def follow_caller(self) -> None:
        if self.mirror:
            payload = self._job_payload
            parcel = payload if isinstance(payload, Parcel) else Parcel(payload)
            self.mirror.follow(parcel.snapshot, functools.partial(self._open_global, parcel))
            self._follow_item()

    def add_globals(self, parcel: Parcel) -> None:
        if self.mirror and parcel.snapshot:
            self.mirror.add(parcel.snapshot, functools.partial(self._open_global, parcel))

    def parcels_of_globals(self) -> list[Parcel]:
        """What `add_globals` needs to give another process the current task's."""
        payloads = self._job_payload, self._item_payload
        return [each._replace(body=b"") for each in payloads if isinstance(each, Parcel)]

    def _follow_item(self) -> None:
        if self._item_payload:
            self.add_globals(self._item_payload)

    def forget(self, blob: BlobId) -> None:
        if self.mirror:
            self.mirror.globals.forget(blob)
        self._shared.pop(blob, None)
        self._own_function = None
        if blob in self._used_by_function:
            self._function = _Function(_freed)

    def _refusal(self, index: int, attempt: int) -> Failure | None:
        """What `on_report` has raised for this attempt."""
        return self.reporter.failures.pop((self._job, index, attempt), None)

    def _function_for(self, item: Parcel) -> _Function | Failure:
        if item.function is None:
            return self._function
        if self._own_function is None or self._own_function[0] != item.function:
            opened = self._open_function(Parcel(item.function, item.shared), Cause.ERROR)
            self._own_function = item.function, opened
        return self._own_function[1]

    def _open_function(self, payload: Payload, cause: Cause) -> _Function | Failure:
        try:
            function, retry_on = self._open(payload)
        except BaseException as error:
            return failures.from_exception(error, cause, "the function cannot be loaded: ")
        if self._style != "item":
            function = functools.partial(_STYLES[self._style], function)
        return _Function(function, retry_on)

    def _open_item(self, item: Parcel) -> Any:
        if item.snapshot:
            self._item_payload = item
            self._follow_item()
        return self._open(item)

    def _open(self, payload: Payload) -> Any:
        if isinstance(payload, bytes):
            return unpack(payload)
        return unpack(_writable(payload.body), functools.partial(self._open_shared, payload))

    def _open_shared(self, parcel: Parcel, name: BlobId) -> Any:
        if name not in self._shared:
            data = dict(parcel.shared)[name]
            view = data.view(writable=False) if isinstance(data, Blob) else memoryview(data)
            newer = reducers.class_states()  # Its classes are as they were at `pool.put`.
            self._shared[name] = unpack(_present(view))
            reducers.restore_class_states(newer)
        return self._shared[name]

    def _open_global(self, parcel: Parcel, data: bytes | BlobId, used: set[BlobId]) -> Any:
        def open_shared(name: BlobId) -> Any:
            used.add(name)
            return self._open_shared(parcel, name)

        if isinstance(data, bytes):
            return unpack(data, open_shared)
        used.add(data)
        return unpack(_writable(dict(parcel.shared)[data]), open_shared)

    def _cap_torch(self) -> None:
        """Other frameworks take their cap from the environment."""
        torch = sys.modules.get("torch")
        if 0 < self._gpu_fraction < 1 and torch and torch.cuda.is_available():
            torch.cuda.set_per_process_memory_fraction(self._gpu_fraction)


def _writable(data: bytes | Blob) -> bytes | memoryview:
    return _present(data.view(writable=True) if isinstance(data, Blob) else data)


def _present(data: bytes | memoryview) -> bytes | memoryview:
    return data or _freed(None)


def _failure_of(error: BaseException, function: _Function) -> Failure:
    if isinstance(error, SystemExit):
        return _as(TaskCrashedError(f"the task called sys.exit({error.code!r})"), error)
    cause = Cause.RETRY_ON if isinstance(error, function.retry_on) else Cause.ERROR
    return failures.from_exception(error, cause)


def _as(error: GpuSchedError, cause: BaseException) -> Failure:
    error.__cause__ = cause
    return failures.from_exception(error)


def _freed(_: object) -> NoReturn:
    raise SerializationError(
        "its data has been freed: keep the handle from pool.put alive, and give it only to the "
        "pool that made it"
    )


_STYLES: dict[str, Callable[[Any, Any], Any]] = {
    "star": lambda function, item: function(*item),
    "apply": lambda function, item: function(*item[0], **item[1]),
    "pair": lambda _, item: item[0](item[1]),
}
