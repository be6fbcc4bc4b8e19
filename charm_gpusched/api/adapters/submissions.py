"""An executor's submissions, from being held back to their futures' results."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

from ...scheduler.messages import ControlRequest
from ...scheduler.resources import Request
from ..calls.call import Call
from ..calls.notebook import ProgressBar
from ..calls.results import Arrived, FailedResult
from ..calls.work import Work

Item = tuple[tuple[Any, ...], dict[str, Any]]

_QUICK_SECONDS = 0.2
_AHEAD_SECONDS = 0.05
"""Quick tasks are handed over this far ahead, so that the pool can batch them."""


@dataclass(eq=False, slots=True)
class Submission:
    future: concurrent.futures.Future[Any]
    work: Work
    item: Item | None
    bar: ProgressBar | None
    batch: SubmissionBatch = field(init=False)
    index: int = field(init=False)
    """In its batch's call."""
    result: Arrived = field(init=False)

    def begin(self) -> bool:
        """It is no longer held. False if it has been cancelled."""
        is_wanted = self.future.set_running_or_notify_cancel()
        if self.bar and not is_wanted:
            self.bar.end_call(1)
        return is_wanted

    def fail(self, error: BaseException) -> None:
        """It could not be handed over."""
        if self.bar:
            self.bar.end_call(1)
        self.future.set_exception(error)

    def cancel_task(self) -> None:
        task = f"{self.batch.call.id}.{self.index}"
        self.work.client.connection.send(ControlRequest(None, "cancel", task))

    def finish(self) -> None:
        """Once its result has come. This runs the user's code."""
        try:
            outcome = self.batch.call.results.unpack(self.index, self.result)
            del self.result
            is_returned = isinstance(outcome, FailedResult) and self.work.options.return_exceptions
            set_outcome(self.future, outcome.error if is_returned else outcome)
        except BaseException as error:  # A sys.exit must not end the thread that others need.
            with contextlib.suppress(BaseException):  # If a callback has raised, it is done.
                self.future.set_exception(error)

    def _settle(self, result: Arrived, place: object) -> None:
        self.result = result
        if self.bar:
            self.bar.count([result])
            self.bar.end_call()
        self.batch.on_ended(self)


@dataclass(eq=False)
class Backlog:
    """The submissions with one request. Each request has its own, so none waits for another."""

    request: Request
    tasks_at_once: int
    held: OrderedDict[concurrent.futures.Future[Any], Submission] = field(
        default_factory=OrderedDict
    )
    out: int = 0

    def take_alike(self, most: int) -> list[Submission]:
        """The first, and those behind it that have the same `Work`."""
        _, alike = next(groupby(self.held.values(), attrgetter("work")))
        return [self.held.pop(submission.future) for submission in list(islice(alike, most))]


@dataclass(eq=False)
class SubmissionBatch:
    """What the submissions that were handed over together have in common."""

    backlog: Backlog
    call: Call
    code: object
    handed_over: float
    on_ended: Callable[[Submission], None]


class Pace:
    """How many quick tasks of each function have just ended."""

    def __init__(self) -> None:
        self._ends: deque[tuple[float, object, int]] = deque()
        self._counts: Counter[object] = Counter()

    def note_ends(self, batch: SubmissionBatch, tasks: int) -> None:
        now = time.monotonic()
        if now - batch.handed_over < _QUICK_SECONDS:
            self._ends.append((now, batch.code, tasks))
            self._counts[batch.code] += tasks
        self._forget_old()

    def ahead(self, backlog: Backlog) -> int:
        """How many more than fit may be out, going by the function that is next."""
        self._forget_old()
        return self._counts[next(iter(backlog.held.values())).work.code]

    def total(self) -> int:
        self._forget_old()
        return self._counts.total()

    def _forget_old(self) -> None:
        since = time.monotonic() - _AHEAD_SECONDS
        while self._ends and self._ends[0][0] < since:
            _, code, tasks = self._ends.popleft()
            self._counts[code] -= tasks


def set_outcome(future: concurrent.futures.Future[Any], outcome: object) -> None:
    if isinstance(outcome, FailedResult):
        future.set_exception(outcome.error)
    else:
        future.set_result(outcome)
