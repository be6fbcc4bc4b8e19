"""`map` and its kin: one call over items that are all known at the start."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

from ...base.model.attempts import Place
from ...scheduler.resources import Request
from . import notebook
from .call import Call
from .futures import Future, TaskFuture
from .results import Arrived, FailedResult
from .work import Work

_SLICE = 2000


class _Tasks:
    """Items with their requests. As columns, since a pair for each slows the garbage collector."""

    def __init__(self, work: Work, items: Iterable[Any]) -> None:
        alternating = list(chain.from_iterable(work.with_requests(items)))
        self._items, self._requests = alternating[::2], alternating[1::2]

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[tuple[Any, Request]]:
        return zip(self._items, self._requests, strict=True)


def run_map(work: Work, items: Iterable[Any]) -> list[Any]:
    """It packs large items as the workers get to them."""
    work.client.connection.waiter()  # Code that may not wait is refused before anything starts.
    return _MapFuture(work, items, is_blocking=True)._get_or_cancel()


def start_map(work: Work, items: Iterable[Any]) -> Future[list[Any]]:
    """It packs every item now, as the caller may go on to change them."""
    future = _MapFuture(work, items, is_blocking=False)
    future._run_if_debugging()
    return future


def start_tasks(work: Work, items: Iterable[Any]) -> list[TaskFuture[Any]]:
    """One call, with a future for each item."""
    futures = _TaskFutures(work, items).futures
    for future in futures:
        future._run_if_debugging()
    return futures


def _submit_all(
    work: Work,
    open_call: Callable[[], Call],
    tasks: _Tasks,
    wait_for_room: Callable[[], None] | None = None,
) -> None:
    client, source, call = work.client, iter(tasks), None
    try:
        with client.connection.uninterrupted:
            call = open_call()
        slices = chain([call.read_ahead], repeat(_SLICE))  # A small one first gets the GPUs going.
        while call.submit(source, next(slices), lazily=bool(wait_for_room)) and not call.is_closed:
            client.connection.flush()
            client.connection.yield_to_loop()
            if wait_for_room:
                wait_for_room()
        call.close()
    except BaseException:
        if call:
            call.cancel()
        raise
    finally:
        client.flush_unless_backlogged()
    client.connection.yield_to_loop()


class _MapFuture(Future[list[Any]]):
    def __init__(self, work: Work, items: Iterable[Any], is_blocking: bool) -> None:
        super().__init__(work.client)
        tasks = _Tasks(work, items)  # Every refusal comes before anything runs.
        self._total = len(tasks)
        self._return_exceptions = work.options.return_exceptions
        self._batches: deque[tuple[Sequence[int], Sequence[Arrived]]] = deque()
        self._unpacked: dict[int, Any] = {}
        self._bar = notebook.bar_for(work, len(tasks))

        def open_call() -> Call:
            self._call: Call = Call(work, self, len(tasks), prefetch=not is_blocking)
            return self._call

        _submit_all(work, open_call, tasks, self._wait_for_room if is_blocking else None)

    def on_results(self, indices: Sequence[int], results: Sequence[Arrived], _: object) -> None:
        self._batches.append((indices, results))
        if self._bar:
            self._bar.count(results)

    def on_progress(self) -> None:
        call = self._call
        if call.is_over:
            if self._bar:
                self._bar.end_call(self._total - call.submitted)
            self._end(call.abort_failure is not None and call.abort_failure.is_cancellation)
        else:
            self._changed.notify()

    def _wait_for_room(self) -> None:
        self._changed.wait_for(lambda: self._poll() or self._call.has_room or self._call.is_closed)

    def _poll(self) -> bool:
        """Unpacks what has come, while the GPUs work on the rest."""
        has_ended = self._has_ended
        with self._unpacking:
            while self._batches:
                indices, results = self._batches[0]
                values = self._call.results.unpack_all(indices, results)
                self._unpacked.update(zip(indices, values, strict=True))
                self._batches.popleft()  # Only now, so that an interrupt loses nothing.
        return has_ended

    def _unpack(self) -> list[Any] | FailedResult:
        abort_failure = self._call.abort_failure
        ordered = list(map(self._unpacked.get, range(self._total), repeat(abort_failure)))
        self._unpacked = {}
        failures = [result for result in ordered if type(result) is FailedResult]
        if not failures:
            return ordered
        # A function or initializer that cannot be loaded raises, even under return_exceptions.
        fatal = abort_failure if abort_failure and not abort_failure.is_cancellation else None
        if self._return_exceptions and not fatal:
            return [r.error if type(r) is FailedResult else r for r in ordered]
        first = fatal or min(failures, key=lambda failed: failed.is_cancellation)
        first.error_with(dict(enumerate(ordered)))
        return first

    def _send_cancel(self) -> None:
        self._call.cancel()


class _TaskFutures:
    def __init__(self, work: Work, items: Iterable[Any]) -> None:
        tasks = _Tasks(work, items)
        self.futures: list[TaskFuture[Any]] = []

        def open_call() -> Call:
            self._call: Call = Call(work, self, len(tasks))
            self.futures += [
                TaskFuture(work.client, self._call.results, index, work.options.return_exceptions)
                for index in range(len(tasks))
            ]
            return self._call

        _submit_all(work, open_call, tasks)

    def on_results(
        self, indices: Sequence[int], results: Sequence[Arrived], place: Place | None
    ) -> None:
        for index, result in zip(indices, results, strict=True):
            self.futures[index]._settle(result, place)

    def on_progress(self) -> None:
        call = self._call
        if call.is_over and call.abort_failure:
            for never_submitted in self.futures[call.submitted :]:
                never_submitted._settle(call.abort_failure, None)
