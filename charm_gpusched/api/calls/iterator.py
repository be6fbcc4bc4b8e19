"""The iterator that `imap` returns, which reads its items only a bounded way ahead."""

import sys
import threading
import time
import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, Generic, NoReturn, TypeVar, cast

from ...scheduler import messages as m
from ..connection import Condition
from .call import Call
from .futures import TimeoutError
from .items import is_in_memory
from .on_report import refuse_to_wait_in_on_report
from .results import Arrived, FailedResult, Unpacked, size_of
from .stream import ResultStream
from .submitting import open_call
from .work import Work

T = TypeVar("T")

MOST_RESULTS_HELD = 10_000
MOST_BYTES_HELD = 1 << 30
_WORTHWHILE_BATCH = 1000
_reader: "ContextVar[_Feeder | None]" = ContextVar("reader", default=None)
"""The feeder that is reading its items just now. An `imap` that is read meanwhile feeds it."""


class ResultIterator(Generic[T]):
    """Yields a call's results, and can be read on after an exception. Dropping it cancels."""

    def __init__(self, work: Work, items: Iterable[Any], ordered: bool) -> None:
        work.state.expect_late_items()
        tasks, total = work.with_requests(items), _length(items)
        with open_call(work, ResultStream(work.progress_bar(total), total), total) as call:
            # The call refers to the feeder, so only this object can notice being dropped.
            weakref.finalize(self, call.cancel).atexit = False
            self._feeder = _Feeder(call, work, tasks, total, ordered, is_in_memory(items))
            if isinstance(items, ResultIterator) and items._call.client is call.client:
                self._feeder.follow(items._feeder, is_piped=True)
            self._feeder.read_ahead()
        self._call: Call = call
        self._ordered = ordered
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
        if (reader := _reader.get()) and not reader.upstream:
            reader.follow(self._feeder)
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
        return self._feeder.count_arrived(1) > 0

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
        if not results.is_over:  # The next stage may be about to restore all that it has read.
            feeder.start_stages()
        if not feeder.changed.wait_for(
            lambda: self._has_next() or results.is_over or feeder.next_to_read(), left
        ):
            return False
        if results.is_over and not self._has_next():
            self._finish()
        if stage := feeder.next_to_read():
            stage.read(stage.wanted(is_waiting=True))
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


def _length(items: Any) -> int | None:
    try:
        return len(items)
    except TypeError:  # A DataLoader has the method even if its dataset has no length.
        return None


class _Feeder:
    """Feeds a call with items, while keeping its unread results within the bounds.

    Only the reader's thread pickles items, since it may change them between two results. A list is
    pickled far ahead, and each arriving result sends more of it, even while the reader is away.
    """

    def __init__(
        self,
        call: Call,
        work: Work,
        tasks: Iterable[Any],
        total: int | None,
        ordered: bool,
        is_in_memory: bool,
    ) -> None:
        self.changed = Condition(call.client.connection)
        self.yielded = self._bytes_yielded = 0
        self.source_error: Exception | None = None
        """What reading the items has raised. It is raised after the results before it."""
        self.upstream: _Feeder | None = None
        """The feeder of the `imap` whose results become the items, perhaps through a generator."""
        self._is_piped = False
        """True if no generator is between, so that reading an item need never wait."""
        self._ordered = ordered
        self._total, self._guess = total, 0
        self._call = call
        self._source = call.pack_each(work, tasks)
        self._is_in_memory = is_in_memory
        self._is_bounded = True
        self._reading = threading.Lock()
        connection, options = call.client.connection, work.options
        self._is_held = bool(options.initializer and options.isolate and not connection.is_debug)
        if self._is_held:
            request = None if work.has_request_per_item else work.request_for(None)
            connection.send(m.StageOpened(call.id, request))
        with call.client.lock:
            call.results.watch(self._on_progress)
            if not call.results.is_over:
                call.client.lazy_jobs[call.id] = self._submit_all

    def follow(self, upstream: "_Feeder", is_piped: bool = False) -> None:
        """Note that the items come from another `imap`, unless that is fed by this one."""
        if self not in upstream._stages():
            self.upstream, self._is_piped = upstream, is_piped
            if is_piped:
                self.changed = upstream.changed
            self._send_guess()

    def start_stages(self) -> None:
        """Let this call and those that feed it start their runners, which `StageOpened` delays."""
        for stage in self._stages():
            if stage._is_held:
                stage._is_held = False
                stage._call.client.connection.send(m.StageAwaited())

    def next_to_read(self) -> "_Feeder | None":
        """Return the feeder that has items to read for a waiting reader: this, or one before it."""
        if self.wanted(is_waiting=True):
            return self
        return self.upstream.next_to_read() if self.upstream and self._is_piped else None

    def count_arrived(self, most: int) -> int:
        """Return how many results can be yielded without a wait, up to `most`."""
        arrived = self._call.results.arrived
        if not self._ordered:
            return min(most, len(arrived))
        count = 0
        while count < most and self.yielded + count in arrived:
            count += 1
        return count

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
        if not call.has_room or self._free_bytes() <= 0 or self._reading.locked():
            return 0
        if not self.upstream or self.upstream._call.results.is_over:
            return count
        # To wait for its next result would hold back this call's. But a generator may have more.
        return self.upstream.count_arrived(count) or int(is_waiting and not self._is_piped)

    def read_ahead(self) -> None:
        while self.read(self.wanted()) and self._is_in_memory:
            self._call.client.connection.yield_to_loop()

    def read(self, most: int) -> bool:
        """Pickle up to `most` items. Return False if another thread or coroutine is doing that."""
        if not most or not self._reading.acquire(blocking=False):
            return False
        outer = _reader.set(self)
        try:
            if not self._call.add(self._source, most):
                self._call.close()
            self._send_guess()
        except Exception as error:
            self.source_error = error
            self._call.close()
        finally:
            _reader.reset(outer)
            self._reading.release()
            with self._call.client.lock:
                self._on_progress()
        self._call.client.connection.flush()
        return True

    def _stages(self) -> list["_Feeder"]:
        return [self, *self.upstream._stages()] if self.upstream else [self]

    def _expected_total(self) -> int:
        if self._total is not None:
            return self._total
        if self._call.is_closed:
            return self._call.added
        if (upstream := self.upstream) and (total := upstream._expected_total()) > upstream.yielded:
            # A generator between the two may drop results, or join them.
            return total * (self._call.added + 1) // (upstream.yielded + 1)
        return 2 * self._call.added  # Without a length, the best guess is that half is done.

    def _send_guess(self) -> None:
        """Tell the scheduler how many tasks to expect, by which it divides GPUs between models."""
        if self._total is None and not self._call.is_closed:
            guess = self._expected_total()
            if abs(guess - self._guess) > self._guess / 20:
                self._guess = guess
                self._call.client.connection.send(m.TasksExpected(self._call.id, guess))

    def _is_worth_sending(self, count: int, unfinished: int) -> bool:
        # A small batch is worth its messages only when the workers are about to run short.
        is_large = count >= min(self._call.read_ahead // 4, _WORTHWHILE_BATCH)
        return count > 0 and (is_large or unfinished < 2 * self._call.client.workers.planned)

    def _free_bytes(self) -> int:
        held = self._call.bytes_received - self._bytes_yielded
        return MOST_BYTES_HELD - held if self._is_bounded else sys.maxsize

    def _on_progress(self) -> None:
        """Send as many tasks as the workers need and the bounds allow."""
        call, free_bytes = self._call, self._free_bytes()
        if call.results.is_over:
            self._source = iter(())  # It may hold handles from pool.put.
        # Thousands of tasks may have been sent while results were still small.
        next_few = 2 * call.client.workers.planned
        call.throttle(self.yielded + next_few if free_bytes <= 0 else None)
        mean_size = call.bytes_received // max(call.added - call.unsent - call.unfinished, 1)
        window = min(call.read_ahead, max(free_bytes // max(mean_size, 1), next_few))
        if self._is_worth_sending(window - call.unfinished, call.unfinished):
            call.send(window - call.unfinished)
        self.changed.notify()

    def _submit_all(self) -> None:
        """Read all remaining items regardless of the bounds, for a pool that is being joined."""
        call = self._call
        self.start_stages()
        with call.client.lock:
            self._is_bounded = False
            self._on_progress()
        while not call.is_closed:
            self.changed.wait_for(
                lambda: call.is_closed or (call.has_room and not self._reading.locked())
            )
            self.read(call.read_ahead)
