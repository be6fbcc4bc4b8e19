"""Submits the items of a map, or the single tasks of `apply_async` and the executor."""

import contextlib
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from ...scheduler.resources import Request
from .call import MOST_BYTES_PACKED, Call
from .futures import MapFuture, TaskFuture
from .items import ItemPacker, PackedItem, Packing, is_in_memory
from .stream import ResultStream
from .work import Work

_JOBS_KEPT_OPEN = 8
_MOST_IN_A_MESSAGE = 4096
_BURST_GAP_SECONDS = 0.0002
"""Each submission lengthens a burst by one task, and each pause of this long shortens it by one."""
_LONGEST_BURST = 150


@contextlib.contextmanager
def open_call(
    work: Work,
    results: ResultStream,
    total: int | None,
    prefetch: bool = True,
    packing: Packing | None = None,
) -> Iterator[Call]:
    """Open a call, and cancel it if the block raises or is interrupted."""
    call = None
    try:
        with work.client.connection.uninterrupted:
            call = Call(work, results, total, prefetch, packing)
        yield call
    except BaseException:
        if call:
            call.cancel()
        elif packing:
            packing.parcels.free_all()
        raise


def run_map(work: Work, items: Iterable[Any]) -> list[Any]:
    """Run a map and return its results. Large items are pickled as the workers get to them."""
    work.client.connection.waiter()  # Code that may not wait is refused before anything starts.
    return start_map(work, items, is_blocking=True)._get_or_cancel()


def start_map(work: Work, items: Iterable[Any], is_blocking: bool = False) -> MapFuture:
    """Start a map. Unless `is_blocking`, all items are pickled now, as they may change later."""
    packing = Packing.of(work)
    source, total = _read_ahead(work, packing, items, is_blocking)
    results = ResultStream(work.progress_bar(total), total)
    with open_call(work, results, total, not is_blocking, packing) as call:
        future = MapFuture(call, total, work.options)
        with future._keeping_results():
            _send_all(call, source, future if is_blocking else None)
            future._run_if_debugging()
    return future


def start_tasks(work: Work, items: Iterable[Any]) -> list[TaskFuture[Any]]:
    """Start one call, and return a future for each of its items."""
    packing = Packing.of(work)
    source, total = _read_ahead(work, packing, items, is_bounded=False)
    with open_call(work, ResultStream(None, total), total, packing=packing) as call:
        futures: list[TaskFuture[Any]] = [
            TaskFuture(call, index, work.options) for index in range(total or 0)
        ]
        _send_all(call, source)
        for future in futures:
            future._run_if_debugging()
    return futures


def _read_ahead(
    work: Work, packing: Packing, items: Iterable[Any], is_bounded: bool
) -> tuple[Iterator[PackedItem], int | None]:
    """Read the items, so that every refusal comes before anything runs, and count them.

    A generator may change an item once it has yielded it, so its items are pickled as they are
    drawn. With `is_bounded`, that stops at a bound on their size, and their number stays unknown.
    """
    packer = ItemPacker(work, packing.parcels, packing.checkpoint)
    try:
        tasks = work.with_requests(items)
        if is_in_memory(items):
            return packer.pack_each(listed := list(tasks), 0), len(listed)
        work.state.expect_late_items()
        source, drawn, size = packer.pack_each(tasks, 0), [], 0
        for item in source:
            drawn.append(item)
            size += item.size
            if is_bounded and size > MOST_BYTES_PACKED:
                return chain(drawn, source), None
    except BaseException:
        packing.parcels.free_all()
        raise
    return iter(drawn), len(drawn)


def _send_all(call: Call, source: Iterator[PackedItem], blocking: MapFuture | None = None) -> None:
    connection, has_more = call.client.connection, True
    while has_more:
        if blocking:
            blocking._wait_for_room()
        if not (has_more := call.add(source, _MOST_IN_A_MESSAGE)):
            call.close()
        call.send()
        connection.flush()
        connection.yield_to_loop()


class TaskLimit:
    """Caps how many tasks run at once, across jobs, by sending the others only as those end."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._sent: set[TaskFuture[Any]] = set()
        self._unsent: OrderedDict[TaskFuture[Any], Call] = OrderedDict()

    def send_in_turn(self, future: TaskFuture[Any], call: Call) -> None:
        with call.client.lock:
            self._unsent[future] = call
            future._when_ended(partial(self._on_ended, future))
            self._send_more()

    def _on_ended(self, future: TaskFuture[Any]) -> None:
        self._sent.discard(future)
        self._unsent.pop(future, None)
        self._send_more()

    def _send_more(self) -> None:
        while self._unsent and len(self._sent) < self._most:
            future, call = self._unsent.popitem(last=False)
            self._sent.add(future)
            call.send(1)


class TaskSubmitter:
    """Submits single tasks. Those with the same function, options and globals join one open job.

    So short tasks are batched, and a thousand of them get the same share of the GPUs as one map.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._jobs: dict[object, Call] = {}
        """The open jobs, with the one that was used last at the end."""
        self._most_jobs = _JOBS_KEPT_OPEN
        self._occurrences: defaultdict[object, dict[bytes, int]] = defaultdict(dict)
        """How often each item was submitted, which a checkpoint counts across jobs."""
        self._burst, self._last_ended = 0.0, 0.0
        """How many tasks were submitted in quick succession, and when the last of them was."""

    def submit(
        self, work: Work, request: Request, item: object, limit: TaskLimit | None = None
    ) -> TaskFuture[Any]:
        """Pickle the item now, and return the future of its task."""
        future = None
        try:
            with self._lock, work.client.connection.uninterrupted:
                future = self._submit(work, request, item, limit)
        except KeyboardInterrupt:
            if future:
                future._send_cancel()  # Nobody could get its result.
            raise
        return future

    def yield_to_loop(self, work: Work) -> None:
        """Let the caller's event loop run after a submission, which is no pause in a burst."""
        work.client.connection.yield_to_loop()
        self._last_ended = time.monotonic()

    def close(self) -> None:
        """Let every job end with its last task, also one that another thread is opening now."""
        with self._lock:
            self._most_jobs = 0
            self._close_oldest()

    def _submit(
        self, work: Work, request: Request, item: object, limit: TaskLimit | None
    ) -> TaskFuture[Any]:
        reports, nesting = work.options.on_report is not None, work.client.connection.nesting()
        has_label = work.options.label is not None
        key = work.identity, work.carried.snapshot, reports, has_label, nesting, limit
        future = self._join(self._jobs.pop(key, None), work)
        self._jobs[key] = call = future._call
        try:
            (packed,) = call.pack_each(work, [(item, request)])
            future._item_size = packed.size
            call.enqueue([packed])
        except BaseException:
            call.close()
            raise
        connection, workers = work.client.connection, work.client.workers
        pauses = max(work.began - self._last_ended, 0) / _BURST_GAP_SECONDS
        self._burst = min(max(self._burst - pauses, 0) + 1, _LONGEST_BURST)
        if limit:
            limit.send_in_turn(future, call)
            connection.flush()
        elif min(self._burst, call.added) > 2 * workers.tasks_at_once(request):
            # A message for each would take most of the scheduler's and the workers' time.
            call.send_within(self._burst * _BURST_GAP_SECONDS)
        else:
            call.send()
            connection.flush()
        self._close_oldest()
        self._last_ended = time.monotonic()
        if bar := work.progress_bar(1):
            future._when_ended(lambda: bar.end_task(future._outcome_name))
        return future

    def _join(self, call: Call | None, work: Work) -> TaskFuture[Any]:
        """Return the future of the next task of `call`, or if that is closed, of a new call."""
        with work.client.lock:  # The job must not end between the check and the joining.
            if call and not call.is_closed:
                return TaskFuture(call, call.added, work.options)
        occurrences = self._occurrences[work.identity] if work.options.checkpoint else None
        call = Call(work, ResultStream(None, None), packing=Packing.of(work, occurrences))
        with work.client.lock:
            future: TaskFuture[Any] = TaskFuture(call, 0, work.options)
            if not work.is_small:
                call.results.watch(partial(_close_if_idle, call))
        return future

    def _close_oldest(self) -> None:
        while len(self._jobs) > self._most_jobs:
            self._jobs.pop(next(iter(self._jobs))).close()


def _close_if_idle(call: Call) -> None:
    """Close a job that has no tasks, which frees the copy of its function's large data."""
    if not call.is_closed and not call.results.has_subscribers:
        call.close()
