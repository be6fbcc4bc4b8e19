"""`apply_async`. Calls of the same code, with the same options and globals, join one job.

So short tasks are batched, and a thousand of them together get the same share of the GPUs as one
map. The job's function is shipped once; a partial or closure that differs goes with its item.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, Protocol, TypeVar

from ...base.model.attempts import Place
from ...scheduler.resources import Request
from ...values.serialize import Packed, parts_of
from .call import Call
from .results import Arrived
from .work import Work

_JOBS_KEPT_OPEN = 8


class Recipient(Protocol):
    """Waits for one task."""

    def _settle(self, result: Arrived, place: Place | None) -> None:
        """Under the client's lock, on any thread."""


R = TypeVar("R", bound=Recipient)
Recipients = Callable[[Call], list[R]]
"""Gives one for each item, when it is known which call's next tasks those will be."""


class Applier:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._jobs: dict[object, _OpenJob] = {}
        self._occurrences: dict[object, dict[bytes, int]] = {}
        """How often each item has come, for checkpoints. It outlives the jobs."""

    def apply(
        self, work: Work, request: Request, items: list[Any], recipients: Recipients[R]
    ) -> list[R]:
        """It empties `items`. After an exception, the one at fault and all after it are left."""
        nesting, asks = work.client.connection.nesting(), work.options.on_report is not None
        key = work.identity, nesting, work.carried.snapshot, asks
        job = self._jobs.pop(key, None)
        waiting = job.reserve(work, recipients) if job else None
        while job is None or waiting is None:
            if job:
                job.call.close()
            is_saved = work.options.checkpoint
            occurrences = self._occurrences.setdefault(work.identity, {}) if is_saved else None
            job = _OpenJob(work, occurrences)
            waiting = job.reserve(work, recipients)
        self._jobs[key] = job
        if len(self._jobs) > _JOBS_KEPT_OPEN:
            self._jobs.pop(next(iter(self._jobs))).call.close()
        job.submit(work, request, items)
        work.client.flush_unless_backlogged(job.call.unfinished)
        return waiting

    def close(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].call.close()


class _OpenJob:
    def __init__(self, work: Work, occurrences: dict[bytes, int] | None) -> None:
        self._lock = work.client.lock
        self._waiting: dict[int, Recipient] = {}
        self._function = _as_bytes(work) if work.may_share_job else None
        self._closes_when_idle = not work.is_small  # An open job keeps its function's data alive.
        self.call = Call(work, self, occurrences=occurrences)

    def reserve(self, work: Work, recipients: Recipients[R]) -> list[R] | None:
        """Those of the next tasks, or None if these had better go into a new job."""
        call = self.call
        with self._lock:
            if call.is_closed or (not self._waiting and self._own_function(work)):
                return None
            waiting = recipients(call)
            self._waiting.update(enumerate(waiting, call.submitted))
        return waiting

    def submit(self, work: Work, request: Request, items: list[Any]) -> None:
        call, source, function = self.call, zip(items, repeat(request)), self._own_function(work)
        end, call.options = call.submitted + len(items), work.options
        try:
            while call.submitted < end and not call.is_closed:
                call.submit(source, end - call.submitted, lazily=False, function=function)
        except BaseException:
            with self._lock:
                del items[: len(items) - len(self._take_unsubmitted())]
            raise
        items.clear()

    def on_results(
        self, indices: Sequence[int], results: Sequence[Arrived], place: Place | None
    ) -> None:
        for index, result in zip(indices, results, strict=True):
            self._waiting.pop(index)._settle(result, place)

    def on_progress(self) -> None:
        call = self.call
        if call.abort_failure:
            for recipient in self._take_unsubmitted():
                recipient._settle(call.abort_failure, None)
        if self._closes_when_idle and not self._waiting:
            call.close()

    def _take_unsubmitted(self) -> list[Recipient]:
        indices = [index for index in self._waiting if index >= self.call.submitted]
        return list(map(self._waiting.pop, indices))

    def _own_function(self, work: Work) -> bytes | Packed | None:
        return None if self._function is None or self._function == _as_bytes(work) else work.packed


def _as_bytes(work: Work) -> bytes:
    return b"".join(parts_of(work.packed))
