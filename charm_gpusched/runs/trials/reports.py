"""Checks and sends what a task gives to `context().report`, and gets `on_report`'s answer."""

import contextlib
import math
import numbers
import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, cast

from ...base.errors import ConfigError, GpuSchedError
from ...base.model.attempts import Cause, Failure, Point
from ...base.model.metrics import MOST_METRICS
from ...values.serialize import unpack

_LONGEST_TEXT = 200


@dataclass(frozen=True)
class Report:
    """One report of a task, as `on_report` receives it."""

    task_id: str
    index: int
    item: Any
    """The item as it was given to the pool; for `apply` and an executor, the arguments."""
    attempt: int
    step: float | None
    metrics: dict[str, Any]
    rank: int = 0


class TaskReport(NamedTuple):
    """A report, as it leaves the task."""

    job: int
    task: int
    attempt: int
    point: Point
    question: int | None
    """The number of the `CallbackAnswer` that the task waits for, if it waits."""


class Question(NamedTuple):
    """Asks the caller to pass a report to `on_report`. It is the content of a `FromTask`."""

    runner: int
    rank: int
    progress: TaskReport


class CallbackAnswer(NamedTuple):
    """Tells a waiting task what `on_report` has made of its report."""

    question: int
    outcome: bytes | Failure
    """What `on_report` has returned, packed, or why the task is to fail."""


class Reporter:
    """Sends the reports of one runner's tasks. Any thread of a task may use it."""

    def __init__(self, send: Callable[[TaskReport], CallbackAnswer | None]) -> None:
        """`send` sends a report. If that is a question, it waits for the answer and returns it."""
        self.asks_caller = False
        self.failures: dict[tuple[int, int, int], Failure] = {}
        """What `on_report` has raised, by job, index and attempt. No task can catch these."""
        self._send = send
        self._questions = count()
        self._pid = os.getpid()

    def report(self, attempt: tuple[int, int, int], step: object, metrics: dict[str, Any]) -> Any:
        """Send a report for this job, index and attempt, and return the answer, if any."""
        if os.getpid() != self._pid:
            raise GpuSchedError("report() is for the task's own process, and this is a fork of it.")
        if len(metrics) > MOST_METRICS:
            raise ConfigError(f"A report takes {MOST_METRICS} metrics, not {len(metrics):,}.")
        plain = {name: _as_scalar(value, name) for name, value in metrics.items()}
        point = Point(time.time(), _as_step(step), plain)
        if attempt not in self.failures:
            question = next(self._questions) if self.asks_caller else None
            if (answer := self._send(TaskReport(*attempt, point, question))) is None:
                return None
            if isinstance(answer.outcome, bytes):
                return unpack(bytearray(answer.outcome))
            self.failures[attempt] = answer.outcome
        raise GpuSchedError(f"The task is to end: {self.failures[attempt].message}")


class AnswerQueue:
    """Hands `on_report`'s answers to a task that runs in the process which receives them."""

    def __init__(self) -> None:
        self._asking = threading.RLock()
        self._last_asked: TaskReport | None = None
        self._arrived: queue.SimpleQueue[CallbackAnswer | None] = queue.SimpleQueue()

    def put(self, answer: CallbackAnswer) -> None:
        self._arrived.put(answer)

    def cancel(self, indices: Collection[int]) -> None:
        """End the wait of a cancelled task. It cannot be killed, and may never get an answer."""
        if (asked := self._last_asked) and asked.task in indices:
            self.put(_cancellation(asked))

    def close(self) -> None:
        """End the present wait and all later ones, as no more answers will come."""
        self._arrived.put(None)

    def ask(self, report: TaskReport, send: Callable[[TaskReport], None]) -> CallbackAnswer | None:
        """Send a report, and if it is a question, wait for the answer."""
        if report.question is None:
            send(report)
            return None
        with self._asking:
            self._last_asked = report
            send(report)
            while answer := self._arrived.get():
                if answer.question == report.question:  # An earlier wait may have been cut off.
                    return answer
        self.close()
        return _cancellation(report)


def _cancellation(asked: TaskReport) -> CallbackAnswer:
    return CallbackAnswer(asked.question or 0, Failure(Cause.CANCELLED, "the task was cancelled"))


def _as_scalar(value: Any, name: str) -> Any:
    """Return a metric as a built-in type, so that neither scheduler nor caller needs a GPU."""
    if len(name) > _LONGEST_TEXT:
        raise ConfigError(f"The name of the metric {name[:40]!r}... is too long: shorten it.")
    plain = value
    if hasattr(value, "item") or hasattr(value, "numpy"):
        with contextlib.suppress(Exception):  # Each framework has its own for "not one element".
            plain = (value if hasattr(value, "item") else value.numpy()).item()
    if plain is None or isinstance(plain, bool):
        return plain
    if isinstance(plain, str):
        return "".join(plain[:_LONGEST_TEXT])  # Not a subclass, which the caller might lack.
    if isinstance(plain, numbers.Integral) and abs(int(plain)) < 2**63:
        return int(plain)
    if isinstance(plain, numbers.Real):
        return float(plain)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise ConfigError(
        f"{name} is a {type(value).__name__}{shape}, and report() takes single numbers and short "
        "texts. Report its mean, or each element under a name of its own."
    )


def _as_step(value: object) -> float | None:
    if isinstance(value, Mapping):  # Other trackers take their metrics in this way.
        raise ConfigError("report() takes metrics as keywords: write report(**metrics).")
    step = _as_scalar(value, "step")
    if step is None or (type(step) in (int, float) and math.isfinite(step)):
        return cast(float | None, step)
    raise ConfigError(f"step={step!r} cannot be: give a number, such as the epoch.")
