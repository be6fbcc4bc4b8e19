"""`apply_async`. Calls of the same code, with the same options and globals, join one job.

So short tasks are batched, and a thousand of them together get the same share of the GPUs as one
map. The job's function is shipped once; a partial or closure that differs goes with its item.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..core.messages import Place
from ..core.resources import Request
from ..runner.serialize import Packed, parts_of
from .call import Call
from .futures import TaskFuture
from .options import code_of
from .results import Arrived
from .work import Work, fingerprint

_JOBS_KEPT_OPEN = 8


class Applier:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._jobs: dict[object, _OpenJob] = {}
        self._occurrences: dict[object, dict[bytes, int]] = {}
        """How often each item has come, for checkpoints. It outlives the jobs."""

    def apply(self, work: Work, request: Request, item: object) -> TaskFuture[Any]:
        of_each_task: dict[str, Any] = dict.fromkeys(("resources", "label", "on_report"))
        options = replace(work.options, initializer=None, initargs=(), **of_each_task)
        function = code_of(work.function) if work.may_share_job else fingerprint(work.packed)
        nesting = work.client.connection.nesting()
        asks = work.options.on_report is not None
        key = function, work.setup_key, repr(options), nesting, work.carried.snapshot, asks
        job = self._jobs.pop(key, None)
        future = job.reserve(work) if job else None
        while job is None or future is None:
            if job:
                job.call.close()
            occurrences = self._occurrences.setdefault(key[:3], {}) if options.checkpoint else None
            job = _OpenJob(work, occurrences)
            future = job.reserve(work)
        self._jobs[key] = job
        if len(self._jobs) > _JOBS_KEPT_OPEN:
            self._jobs.pop(next(iter(self._jobs))).call.close()
        job.submit(work, request, item)
        work.client.flush_unless_backlogged(job.call.unfinished)
        return future

    def close(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].call.close()


class _OpenJob:
    def __init__(self, work: Work, occurrences: dict[bytes, int] | None) -> None:
        self._lock = work.client.lock
        self._futures: dict[int, TaskFuture[Any]] = {}
        self._function = _as_bytes(work) if work.may_share_job else None
        self._closes_when_idle = not work.is_small  # An open job keeps its function's data alive.
        self.call = Call(work, self, occurrences=occurrences)

    def reserve(self, work: Work) -> TaskFuture[Any] | None:
        """The future of the next task, or None if that had better go into a new job."""
        call = self.call
        with self._lock:
            if call.is_closed or (self._own_function(work) and not self._futures):
                return None
            future: TaskFuture[Any] = TaskFuture(
                work.client, call.results, call.submitted, work.options.return_exceptions
            )
            self._futures[call.submitted] = future
        return future

    def submit(self, work: Work, request: Request, item: object) -> None:
        index, self.call.options = self.call.submitted, work.options
        try:
            self.call.submit(iter([(item, request)]), 1, function=self._own_function(work))
        except BaseException:
            with self._lock:
                if self.call.submitted == index:
                    self._futures.pop(index, None)
            raise

    def on_results(
        self, indices: Sequence[int], results: Sequence[Arrived], place: Place | None
    ) -> None:
        for index, result in zip(indices, results, strict=True):
            self._futures.pop(index)._settle(result, place)

    def on_progress(self) -> None:
        call = self.call
        if call.abort_failure and (reserved := self._futures.pop(call.submitted, None)):
            reserved._settle(call.abort_failure, None)
        if self._closes_when_idle and not self._futures:
            call.close()

    def _own_function(self, work: Work) -> bytes | Packed | None:
        return None if self._function is None or self._function == _as_bytes(work) else work.packed


def _as_bytes(work: Work) -> bytes:
    return b"".join(parts_of(work.packed))
