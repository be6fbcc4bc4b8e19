"""Calls the option `on_report`, one report at a time, and sends its answers back to the tasks."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ...base.background import Background
from ...base.errors import ConfigError, SerializationError
from ...base.model.attempts import Cause, Failure
from ...runs.trials.reports import CallbackAnswer, Question, Report
from ...scheduler.messages import AnswerReport, ToldToStop
from ...values.serialize import pack, parts_of
from ...worker import failures

_THREAD = "gpusched-reports"


class ReportHandler(NamedTuple):
    """The `on_report` of one task, with the item to show it."""

    on_report: Callable[[Report], object]
    item: Any


def is_in_on_report() -> bool:
    return threading.current_thread().name == _THREAD


def refuse_to_wait_in_on_report() -> None:
    if is_in_on_report():
        raise ConfigError(
            "on_report cannot wait for tasks, as those that report wait for it on their GPUs. "
            "Return first, and wait in the code that made the call."
        )


class ReportCallbacks:
    """Runs the `on_report` callbacks of one client's jobs, on a thread of their own."""

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._thread = Background(_THREAD)
        self._jobs: dict[int, tuple[Callable[[int], ReportHandler | None], set[object]]] = {}
        """For each job, a function from a task's index to its handler, and the attempts that
        have been told to stop."""

    def watch(self, job: int, handler_of: Callable[[int], ReportHandler | None]) -> None:
        self._thread.start()  # Once the program is exiting, Python starts no more threads.
        self._jobs[job] = handler_of, set()

    def forget(self, job: int) -> None:
        self._jobs.pop(job, None)

    def take(self, question: Question) -> None:
        def answer() -> None:
            number = question.progress.question or 0
            self._send(AnswerReport(question.runner, CallbackAnswer(number, self._call(question))))

        self._thread.submit(answer)

    def _call(self, question: Question) -> bytes | Failure:
        job, index, attempt, point, _ = question.progress
        handler_of, told_to_stop = self._jobs.get(job, (None, set()))
        if (handler := handler_of(index) if handler_of else None) is None:
            return Failure(Cause.CANCELLED, "the task has ended for its caller")
        # The record's copy of the metrics may be the same object, and the callback may change this.
        what = point.step, dict(point.metrics), question.rank
        report = Report(f"{job}.{index}", index, handler.item, attempt, *what)
        try:
            answer = handler.on_report(report)
            if _is_true(answer) and (index, attempt) not in told_to_stop:
                told_to_stop.add((index, attempt))
                self._send(ToldToStop(job, index, attempt, point.step))
            return _packed(answer)
        except BaseException as error:
            failure = failures.from_exception(error, doing="on_report has raised ")
            return replace(failure, cause=Cause.ON_REPORT)  # Whatever it says, no GPU is at fault.


def _is_true(answer: object) -> bool:
    """Recognise Python's True and NumPy's. Any other answer may be data, such as a new rate."""
    return type(answer).__name__ in ("bool", "bool_") and bool(answer)


def _packed(answer: object) -> bytes:
    try:
        packed = pack(answer, to_cpu=True)
        if getattr(packed, "shared", None):
            raise SerializationError("it holds a handle from pool.put")
        return b"".join(parts_of(packed))
    except Exception as error:
        kind = type(answer).__name__
        raise SerializationError(f"its answer ({kind}) cannot be pickled: {error}") from error
