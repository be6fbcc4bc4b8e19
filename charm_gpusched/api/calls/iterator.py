"""The iterator that `imap` returns, which reads its items only a bounded way ahead."""

import sys
import threading
import time
import weakref
from collections.abc import Iterable, Sized
from typing import Any, Generic, NoReturn, TypeVar, cast

from ..connection import Condition
from .call import Call
from .futures import TimeoutError
from .on_report import refuse_to_wait_in_on_report
from .results import Arrived, FailedResult, Unpacked, size_of
from .stream import ResultStream
from .submitting import open_call
from .work import Work

T = TypeVar("T")

MOST_RESULTS_HELD = 10_000
MOST_BYTES_HELD = 1 << 30
_WORTHWHILE_BATCH = 1000


class ResultIterator(Generic[T]):
    """Yields a call's results, and can be read on after an exception. Dropping it cancels."""

    def __init__(self, work: Work, items: Iterable[Any], ordered: bool) -> None:
        work.state.has_late_items = True
        tasks, total = work.with_requests(items), len(items) if isinstance(items, Sized) else None
        with open_call(work, ResultStream(work.progress_bar(total), total), total) as call:
            # The call refers to the feeder, so only this object can notice being dropped.
            weakref.finalize(self, call.cancel).atexit = False
            self._feeder = _Feeder(call, work, tasks, _is_in_memory(items))
            self._feeder.read_ahead()
        self._call, self._ordered = call, ordered
        self._return_exceptions = work.options.return_exceptions
        self._is_closed = self._has_raised_abort = False

    def __iter__(self) -> "ResultIterator[T]":
        return self

    def __next__(self) -> T:
        return self.next()

    def next(self, timeout: float | None = None) -> T:
        """Return the next result. After `timeout` seconds, raise TimeoutError."""
        if self._is_closed:
            raise StopIteration
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            self._call.client.connection.yield_to_loop()
            while not (self._has_next() and (taken := self._take())):
                if not self._wait(deadline):
                    raise TimeoutError(f"No result after {timeout:g} s. The work goes on.")
            self._feeder.read_ahead()
            result = self._call.decoder.unpack(*taken)
        except KeyboardInterrupt:
            self._call.cancel()
            raise
        return cast(T, self._raise_or_return(result) if type(result) is FailedResult else result)

    def close(self) -> None:
        """Cancel the remaining tasks, and end the iteration."""
        self._is_closed = True
        self._call.cancel()
        self._call.client.connection.flush()

    def _has_next(self) -> bool:
        arrived = self._call.results.arrived
        return self._feeder.yielded in arrived if self._ordered else bool(arrived)

    def _take(self) -> tuple[int, Arrived] | None:
        arrived = self._call.results.arrived
        with self._call.client.lock:
            if not self._has_next():
                return None  # Another thread has taken it.
            index = self._feeder.yielded if self._ordered else next(iter(arrived))
            result = arrived.pop(index)
            self._feeder.note_yielded(size_of(result))
        return index, result

    def _wait(self, deadline: float | None) -> bool:
        """Wait for a result, or read items that the workers need. Return False on a timeout."""
        refuse_to_wait_in_on_report()
        feeder, results = self._feeder, self._call.results
        left = None if deadline is None else deadline - time.monotonic()
        if not feeder.changed.wait_for(
            lambda: self._has_next() or results.is_over or feeder.wanted(is_waiting=True), left
        ):
            return False
        if results.is_over and not self._has_next():
            self._finish()
        feeder.read(feeder.wanted(is_waiting=True))
        return True

    def _raise_or_return(self, failed: FailedResult) -> BaseException:
        is_abort = failed is self._call.abort_failure and not self._has_raised_abort
        if self._return_exceptions and (failed.is_cancellation or not is_abort):
            return failed.error
        with self._call.client.lock:
            later = dict(self._call.results.arrived)
        if is_abort:
            self._has_raised_abort = True
            if failed.is_cancellation:  # The failure that caused it may be of a later item.
                others = [result for result in later.values() if type(result) is FailedResult]
                failed = min([failed, *others], key=lambda other: other.is_cancellation)
        if isinstance(failed.error, StopIteration):  # It would end the caller's loop in silence.
            raise RuntimeError("a task raised StopIteration") from failed.error
        raise failed.error_with({index: self._peek(index, later[index]) for index in later})

    def _peek(self, index: int, result: Arrived) -> Any:
        """Unpickle a result ahead of its turn, and only once however many tasks fail before it."""
        value, arrived = self._call.decoder.unpack(index, result), self._call.results.arrived
        with self._call.client.lock:
            if index in arrived:
                is_failure = type(value) is FailedResult
                arrived[index] = value if is_failure else Unpacked(value, size_of(result))
        return value

    def _finish(self) -> NoReturn:
        error, self._feeder.source_error = self._feeder.source_error, None
        if error:
            raise error
        if self._call.abort_failure and not self._has_raised_abort:
            self._has_raised_abort = True
            raise self._call.abort_failure.error_with({})  # The loop must not seem complete.
        raise StopIteration


def _is_in_memory(items: object) -> bool:
    """Return True if reading early has no side effects, as it may for a generator or a dataset."""
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    return type(items) in (list, tuple, range, array)


class _Feeder:
    """Feeds a call with items, while keeping its unread results within the bounds.

    Only the reader's thread pickles items, since it may change them between two results. A list is
    pickled far ahead, and each arriving result sends more of it, even while the reader is away.
    """

    def __init__(self, call: Call, work: Work, tasks: Iterable[Any], is_in_memory: bool) -> None:
        self.changed = Condition(call.client.connection)
        self.yielded = self._bytes_yielded = 0
        self.source_error: Exception | None = None
        """What reading the items has raised. It is raised after the results before it."""
        self._call = call
        self._source = call.pack_each(work, tasks)
        self._is_in_memory = is_in_memory
        self._is_bounded = True
        self._reading = threading.Lock()
        with call.client.lock:
            call.results.watch(self._on_progress)
            if not call.results.is_over:
                call.client.lazy_jobs[call.id] = self._submit_all

    def note_yielded(self, size: int) -> None:
        was_full = self._free_bytes() <= 0
        self.yielded += 1
        self._bytes_yielded += size
        if was_full:
            self._on_progress()

    def wanted(self, is_waiting: bool = False) -> int:
        """Return how many items to read now. `is_waiting` means that the reader has no result."""
        call = self._call
        ahead, unfinished = call.added - self.yielded, call.unsent + call.unfinished
        count = max(MOST_RESULTS_HELD, call.read_ahead) - ahead
        if not self._is_in_memory:
            count = min(count, call.read_ahead - (unfinished if is_waiting else ahead))
        if not self._is_worth_sending(count, unfinished):
            return 0
        can_read = call.has_room and self._free_bytes() > 0 and not self._reading.locked()
        return count if can_read else 0

    def read_ahead(self) -> None:
        while self.read(self.wanted()) and self._is_in_memory:
            self._call.client.connection.yield_to_loop()

    def read(self, most: int) -> bool:
        """Pickle up to `most` items. Return False if another thread or coroutine is doing that."""
        if not most or not self._reading.acquire(blocking=False):
            return False
        try:
            if not self._call.add(self._source, most):
                self._call.close()
        except Exception as error:
            self.source_error = error
            self._call.close()
        finally:
            self._reading.release()
            with self._call.client.lock:
                self._on_progress()
        self._call.client.connection.flush()
        return True

    def _is_worth_sending(self, count: int, unfinished: int) -> bool:
        # A small batch is worth its messages only when the workers are about to run short.
        is_large = count >= min(self._call.read_ahead // 4, _WORTHWHILE_BATCH)
        return count > 0 and (is_large or unfinished < 2 * self._call.client.workers)

    def _free_bytes(self) -> int:
        held = self._call.bytes_received - self._bytes_yielded
        return MOST_BYTES_HELD - held if self._is_bounded else sys.maxsize

    def _on_progress(self) -> None:
        """Send as many tasks as the workers need and the bounds allow."""
        call, free_bytes = self._call, self._free_bytes()
        if call.results.is_over:
            self._source = iter(())  # It may hold handles from pool.put.
        # Thousands of tasks may have been sent while results were still small.
        next_few = 2 * call.client.workers
        call.throttle(self.yielded + next_few if free_bytes <= 0 else None)
        mean_size = call.bytes_received // max(call.added - call.unsent - call.unfinished, 1)
        window = min(call.read_ahead, max(free_bytes // max(mean_size, 1), next_few))
        if self._is_worth_sending(window - call.unfinished, call.unfinished):
            call.send(window - call.unfinished)
        self.changed.notify()

    def _submit_all(self) -> None:
        """Read all remaining items regardless of the bounds, for a pool that is being joined."""
        call = self._call
        with call.client.lock:
            self._is_bounded = False
            self._on_progress()
        while not call.is_closed:
            self.changed.wait_for(
                lambda: call.is_closed or (call.has_room and not self._reading.locked())
            )
            self.read(call.read_ahead)
