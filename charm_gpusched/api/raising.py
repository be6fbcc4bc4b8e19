"""Turns a task's `Failure` back into the exception that its caller sees."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..core import errors
from ..core.messages import Cause, Failure
from ..runner.serialize import unpack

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


def whereabouts(subject: str, failure: Failure) -> str:
    return subject + (f" on {failure.place}" if failure.place else "")


def rebuild(subject: str, failure: Failure) -> Failed:
    where = whereabouts(subject, failure)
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
