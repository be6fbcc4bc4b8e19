"""Turns a task's `Failure` back into the exception that its caller sees."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..chares.node import say
from ..core import errors
from ..core.messages import Cause, Failure
from ..core.text import counted, printable
from ..runner.serialize import unpack
from .options import name_of
from .work import Work

_FAILURES_SHOWN = 20
_OWN_ERRORS = {
    Cause.CRASH: errors.TaskCrashedError,
    Cause.TIMEOUT: errors.TaskTimeoutError,
    Cause.CANCELLED: errors.TaskCancelledError,
    Cause.UNSCHEDULABLE: errors.UnschedulableError,
}


class RemoteTraceback(Exception):
    """The cause of a task's exception: where it ran, and the traceback there."""


class Failed(NamedTuple):
    """Stands in a result's place. An exception that a task returns is just a value."""

    error: BaseException


class Reporter:
    """Prints one job's failures as they happen, and rebuilds them."""

    def __init__(self, job: int, work: Work) -> None:
        self._job = job
        self._name = name_of(work.function)
        self._is_quiet = work.options.return_exceptions
        self._may_go_unseen = work.style == "apply"  # Nobody need ever ask for such a result.
        self._failures = 0

    def failed(self, index: int, failure: Failure) -> Failed:
        subject = f"task {self._job}.{index} ({self._name}, item {index})"
        if not self._is_quiet and failure.cause is not Cause.CANCELLED:
            self._failures += 1
            if self._failures <= _FAILURES_SHOWN or self._may_go_unseen:
                say(printable(f"{_whereabouts(subject, failure)} failed: {failure.message}"))
            elif self._failures == _FAILURES_SHOWN + 1:
                say(f"{printable(self._name)}: further failures are in `charm-gpusched report`.")
            if self._failures == 1 and failure.traceback:
                lines = map(printable, failure.traceback.splitlines())
                say("\n  ".join(["Where it failed:", *lines]))
        return _rebuild(subject, failure)

    def aborted(self, failure: Failure, tasks_out: int) -> Failed:
        subject = f"job {self._job} ({self._name})"
        if self._failures or (self._may_go_unseen and failure.cause is not Cause.CANCELLED):
            where, left = _whereabouts(subject, failure), counted(tasks_out, "task")
            say(printable(f"{where} ends with {left} out: {failure.message}"))
        return _rebuild(subject, failure)


def _whereabouts(subject: str, failure: Failure) -> str:
    return subject + (f" on {failure.place}" if failure.place else "")


def _rebuild(subject: str, failure: Failure) -> Failed:
    where = _whereabouts(subject, failure)
    error = None
    if failure.error:
        with contextlib.suppress(Exception):  # Its class may be missing on this host.
            error = unpack(failure.error)
    if error is None:
        error = _OWN_ERRORS.get(failure.cause, errors.GpuSchedError)(f"{where}: {failure.message}")
    elif sys.version_info >= (3, 11) and failure.place:
        vars(error).setdefault("__notes__", []).append(f"Raised by {where}.")
    if failure.traceback:
        cause = RemoteTraceback(f"{where}: {failure.message}\n\n{failure.traceback.rstrip()}")
        BaseException.__cause__.__set__(error, cause)  # type: ignore[union-attr]
    return Failed(error)


def with_results(failed: Failed, results: Mapping[int, Any]) -> BaseException:
    """The exception, carrying what the call did achieve."""
    good = {index: result for index, result in results.items() if type(result) is not Failed}
    vars(failed.error)["partial_results"] = good
    return failed.error
