"""Turns what arrives for a task into the value or the exception that the caller sees.

Unpickling runs the user's code, so a result stays pickled until one of the user's threads wants it.
"""

import contextlib
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...base import errors
from ...base.model.attempts import Cause, Failure
from ...base.notices import say
from ...base.program.user_code import PACKAGE_FOLDER
from ...base.text import counted, printable
from ...values.serialize import unpack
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
    """The `__cause__` of a task's exception. It tells where the task ran, and its traceback."""


class Unpacked(NamedTuple):
    """A result that is unpickled already, such as one from a checkpoint."""

    value: Any
    size: int


class FailedResult:
    """Stands in for the result of a failed task. An exception that a task returns is a value."""

    def __init__(self, subject: str, failure: Failure) -> None:
        self.is_cancellation = failure.cause is Cause.CANCELLED
        self.where = subject + (f" on {failure.place}" if failure.place else "")
        self._failure = failure
        self._error: BaseException | None = None

    @property
    def error(self) -> BaseException:
        if self._error is None:
            self._error = self._rebuild()
        return self._error

    def error_with(self, results: Mapping[int, Any]) -> BaseException:
        """Return the exception, with the successful `results` as its `partial_results`."""
        good = {i: result for i, result in results.items() if type(result) is not FailedResult}
        vars(self.error)["partial_results"] = good
        return self.error

    def _rebuild(self) -> BaseException:
        where, failure = self.where, self._failure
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
"""A pickled result, a group's list of them by rank, or what stands in for one."""


def size_of(result: Any) -> int:
    """Return the bytes that a result takes, even if it has yet to be fetched."""
    if type(result) in (bytes, bytearray, memoryview):
        return len(result)
    return sum(map(size_of, result)) if type(result) is list else getattr(result, "size", 0)


def outcome_of(result: Arrived) -> str:
    if not isinstance(result, FailedResult):
        return "done"
    return "cancelled" if result.is_cancellation else "failed"


class ResultDecoder:
    """Unpickles the results of one job, and prints its failures as they happen."""

    def __init__(
        self, job: int, name: str, is_quiet: bool, may_go_unseen: bool, run_id: str | None
    ) -> None:
        """With `may_go_unseen`, the user may never ask for a result, so all failures print."""
        self._job = job
        self._run_id = run_id
        self._name = name
        self._is_quiet = is_quiet
        self._may_go_unseen = may_go_unseen
        self._failures = 0

    def unpack(self, index: int, result: Any) -> Any:
        """Return the task's value, or a `FailedResult`."""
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
            return self.task_failed(index, failures.from_exception(error))

    def task_failed(self, index: int, failure: Failure) -> FailedResult:
        trial = failure.trial and f": {failure.trial}"
        subject = f"task {self._job}.{index} ({self._name}, item {index}{trial})"
        failed = FailedResult(subject, failure)
        if not self._is_quiet and not failed.is_cancellation:
            self._failures += 1
            if self._failures <= _FAILURES_SHOWN or self._may_go_unseen:
                say(printable(f"{failed.where} failed: {failure.message}"))
            elif self._failures == _FAILURES_SHOWN + 1:
                say(f"{printable(self._name)}: further failures are in `charm-gpusched report`.")
            if self._failures == 1 and failure.traceback:
                self._say_where_to_look(index, failure.traceback)
        return failed

    def job_failed(self, failure: Failure, tasks_out: int) -> FailedResult:
        failed = FailedResult(f"job {self._job} ({self._name})", failure)
        if (self._may_go_unseen and not failed.is_cancellation) or (self._failures and tasks_out):
            text = f"{failed.where} ends with {counted(tasks_out, 'task')} out: {failure.message}"
            say(printable(text.replace("\n", " ")))
        return failed

    def _say_where_to_look(self, index: int, traceback: str) -> None:
        """Print only a pointer. The traceback comes with the exception, and would show twice."""
        hints = []
        found = _FRAME.findall(traceback)
        if frames := [frame for frame in found if not frame[0].startswith(PACKAGE_FOLDER)]:
            # A traceback lists the innermost frame last, and a crash's or timeout's dump first.
            file, line = frames[0 if "(most recent call first)" in traceback else -1]
            hints.append(f"It was at {file}:{line}.")
        if self._run_id:
            command = f"charm-gpusched logs {self._job}.{index} --run {self._run_id}"
            hints.append(f"`{command}` shows its output and traceback.")
        if hints:
            say(printable(" ".join(hints)))
