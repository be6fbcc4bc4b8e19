"""From what arrives to what the caller sees.

Unpickling runs the user's code, so a result stays packed until a caller's own thread asks for it.
"""

import contextlib
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...base import errors
from ...base.model.attempts import Cause, Failure
from ...base.notices import say
from ...base.text import counted, printable
from ...values.serialize import unpack, unpack_each
from ...worker import failures

_FAILURES_SHOWN = 20
_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)
_OWN_ERRORS = {
    Cause.CRASH: errors.TaskCrashedError,
    Cause.TIMEOUT: errors.TaskTimeoutError,
    Cause.CANCELLED: errors.TaskCancelledError,
    Cause.UNSCHEDULABLE: errors.UnschedulableError,
}


class RemoteTraceback(Exception):
    """The cause of a task's exception: where it ran, and the traceback there."""


class Unpacked(NamedTuple):
    """A result that has been unpickled already, as one from a checkpoint has."""

    value: Any
    size: int


class FailedResult:
    """Stands in a result's place. An exception that a task returns is just a value."""

    def __init__(self, subject: str, failure: Failure) -> None:
        self.is_cancellation = failure.cause is Cause.CANCELLED
        self._where = _whereabouts(subject, failure)
        self._failure = failure
        self._error: BaseException | None = None

    @property
    def error(self) -> BaseException:
        if self._error is None:
            self._error = self._rebuild()
        return self._error

    def error_with(self, results: Mapping[int, Any]) -> BaseException:
        """The exception, carrying what the call did achieve."""
        good = {i: result for i, result in results.items() if type(result) is not FailedResult}
        vars(self.error)["partial_results"] = good
        return self.error

    def _rebuild(self) -> BaseException:
        where, failure = self._where, self._failure
        error: BaseException | None = None
        if failure.error:
            with contextlib.suppress(Exception):  # Its class may be missing on this host.
                error = unpack(failure.error)
        if error is None:
            kind = _OWN_ERRORS.get(failure.cause, errors.GpuSchedError)
            error = kind(f"{where}: {failure.message}")
            vars(error)["reason"] = failure.message
        elif sys.version_info >= (3, 11) and failure.place:
            vars(error).setdefault("__notes__", []).append(f"Raised by {where}.")
        if failure.traceback:
            cause = RemoteTraceback(f"{where}: {failure.message}\n\n{failure.traceback.rstrip()}")
            BaseException.__cause__.__set__(error, cause)  # type: ignore[union-attr]
        return error


Arrived = bytes | bytearray | memoryview | list[Any] | Unpacked | FailedResult
"""A packed result, a group's by rank, or what stands in its place."""


def size_of(result: Any) -> int:
    """Also of one that has yet to be fetched."""
    if isinstance(result, bytes | bytearray | memoryview):
        return len(result)
    return sum(map(size_of, result)) if type(result) is list else getattr(result, "size", 0)


class Results:
    """Unpacks one job's results, and prints its failures as they happen."""

    def __init__(
        self, job: int, name: str, is_quiet: bool, may_go_unseen: bool, run: str | None
    ) -> None:
        """`may_go_unseen`: nobody need ever ask for the results, so every failure is printed.

        `run` is the id of the run's record, if it has one.
        """
        self.job = job
        self._run = run
        self._name = name
        self._is_quiet = is_quiet
        self._may_go_unseen = may_go_unseen
        self._failures = 0

    def unpack(self, index: int, result: Any) -> Any:
        """The value, or a `FailedResult`."""
        kind = type(result)
        if kind is FailedResult:
            return result
        if kind is Unpacked:
            return result.value
        try:
            return list(map(unpack, result)) if kind is list else unpack(result)
        except Exception as cause:
            text = f"the result of item {index} cannot be unpickled: {cause}"
            error = errors.SerializationError(text)
            error.__cause__ = cause
            return self.failed(index, failures.from_exception(error))

    def unpack_all(self, indices: Sequence[int], results: Sequence[Arrived]) -> list[Any]:
        if set(map(type, results)) == {bytes}:
            with contextlib.suppress(Exception):  # The long way finds out which one it was.
                return unpack_each(results)  # type: ignore[arg-type]
        return list(map(self.unpack, indices, results))

    def failed(self, index: int, failure: Failure) -> FailedResult:
        trial = failure.trial and f": {failure.trial}"
        subject = f"task {self.job}.{index} ({self._name}, item {index}{trial})"
        if not self._is_quiet and failure.cause is not Cause.CANCELLED:
            self._failures += 1
            if self._failures <= _FAILURES_SHOWN or self._may_go_unseen:
                say(printable(f"{_whereabouts(subject, failure)} failed: {failure.message}"))
            elif self._failures == _FAILURES_SHOWN + 1:
                say(f"{printable(self._name)}: further failures are in `charm-gpusched report`.")
            if self._failures == 1 and failure.traceback:
                # The traceback itself comes with the exception, which may go uncaught.
                self._say_where_to_look(index, failure.traceback)
        return FailedResult(subject, failure)

    def aborted(self, failure: Failure, tasks_out: int) -> FailedResult:
        subject = f"job {self.job} ({self._name})"
        is_unseen = self._may_go_unseen and failure.cause is not Cause.CANCELLED
        if is_unseen or (self._failures and tasks_out):
            where, left = _whereabouts(subject, failure), counted(tasks_out, "task")
            say(printable(f"{where} ends with {left} out: {failure.message}".replace("\n", " ")))
        return FailedResult(subject, failure)

    def _say_where_to_look(self, index: int, traceback: str) -> None:
        hints = []
        if frames := _FRAME.findall(traceback):
            # A traceback lists the innermost frame last, and a crash's or timeout's dump first.
            file, line = frames[0 if "(most recent call first)" in traceback else -1]
            hints.append(f"It was at {file}:{line}.")
        if self._run:
            command = f"charm-gpusched logs {self.job}.{index} --run {self._run}"
            hints.append(f"`{command}` shows its output and traceback.")
        if hints:
            say(printable(" ".join(hints)))


def _whereabouts(subject: str, failure: Failure) -> str:
    return subject + (f" on {failure.place}" if failure.place else "")
