"""`imap`: one call whose items are read as its results are."""

import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Sequence, Sized
from typing import Any, Generic, NoReturn, TypeVar, cast

from . import notebook
from .call import Call
from .on_report import refuse_to_wait
from .results import Arrived, FailedResult, Unpacked, size_of
from .waiting import Condition, TimeoutError
from .work import Work

T = TypeVar("T")

MOST_RESULTS_HELD = 10_000
MOST_BYTES_HELD = 1 << 30
"""How far it runs ahead of its reader."""
_LARGE_BATCH = 4000


class ResultIterator(Generic[T]):
    """After a task's exception it can be read further. Dropping it cancels the rest."""

    def __init__(self, work: Work, items: Iterable[Any], ordered: bool) -> None:
        # The call holds on to the stream, so only this wrapper can notice being dropped.
        self._stream = stream = _Stream(work, items, ordered)
        weakref.finalize(self, stream.call.cancel).atexit = False

    def __iter__(self) -> "ResultIterator[T]":
        return self

    def __next__(self) -> T:
        return self.next()

    def next(self, timeout: float | None = None) -> T:
        """The next result. After `timeout` seconds, TimeoutError."""
        return cast(T, self._stream.next(timeout))

    def close(self) -> None:
        self._stream.close()


def _is_in_memory(items: object) -> bool:
    """Whether reading it early changes nothing, as it might for a generator or a dataset."""
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    return type(items) in (list, tuple, range, array)


class _Stream:
    """Only the reader packs items, since it may change them between two results.

    From a list it packs far ahead. Each arrival then sends more of those, also while it is away.
    """

    def __init__(self, work: Work, items: Iterable[Any], ordered: bool) -> None:
        self._client = work.client
        self._ordered = ordered
        self._return_exceptions = work.options.return_exceptions
        self._source = work.with_requests(items)
        self._source_error: Exception | None = None
        self._packs_ahead = _is_in_memory(items)
        self._reading = threading.Lock()
        """Held while the source is being read."""
        self._is_sending = self._is_throttled = False
        self._is_bounded = True
        self._arrived: OrderedDict[int, Arrived] = OrderedDict()
        self._yielded = self._bytes_yielded = 0
        self._recent_size = 1
        self._is_closed = self._has_reported_abort = False
        self._changed = Condition(work.client.connection)
        self._total = len(items) if isinstance(items, Sized) else None
        self._bar = notebook.bar_for(work, self._total)
        call = None
        try:
            with work.client.connection.uninterrupted:
                self.call = call = Call(work, self, self._total)
            with work.client.lock:
                if not call.is_over:
                    work.client.unread[call.id] = self._submit_all
            self._read(call.read_ahead)
            self._read_ahead()
        except BaseException:
            if call:
                call.cancel()
            raise

    def on_results(self, indices: Sequence[int], results: Sequence[Arrived], _: object) -> None:
        self._arrived.update(zip(indices, results, strict=True))
        if self._bar:
            self._bar.count(results)
        if results:
            self._recent_size = max(1, size_of(results[-1]))

    def on_progress(self) -> None:
        if self._bar and self.call.is_over:
            bar, self._bar = self._bar, None
            bar.end_call(max(0, (self._total or 0) - self.call.submitted))
        self._changed.notify()
        if self.call.is_over:
            self._source = iter(())  # It may hold handles from pool.put.
        self._throttle()
        self._send_packed()

    def close(self) -> None:
        self._is_closed = True
        self.call.cancel()
        self._client.connection.flush()

    def next(self, timeout: float | None = None) -> Any:
        if self._is_closed:
            raise StopIteration
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            self._client.connection.yield_to_loop()
            while (taken := self._take()) is None:
                if not self._wait_or_read(deadline):
                    raise TimeoutError(f"No result after {timeout:g} s. The work goes on.")
            self._read_ahead()
            result = self.call.results.unpack(*taken)
        except KeyboardInterrupt:
            self.call.cancel()
            raise
        return self._report(result) if type(result) is FailedResult else result

    def _has_next(self) -> bool:
        return self._yielded in self._arrived if self._ordered else bool(self._arrived)

    def _take(self) -> tuple[int, Arrived] | None:
        with self._client.lock:
            if not self._has_next():
                return None
            index = self._yielded if self._ordered else next(iter(self._arrived))
            result = self._arrived.pop(index)
            self._yielded += 1
            self._bytes_yielded += len(result) if type(result) is bytes else size_of(result)
            if self._is_throttled:
                self._throttle()
        return index, result

    def _wait_or_read(self, deadline: float | None) -> bool:
        """False if the time ran out first."""
        refuse_to_wait()
        call = self.call

        def wanted() -> int:
            can_read = call.has_room and not self._reading.locked()
            return self._room() if can_read and call.packed == call.submitted else 0

        left = None if deadline is None else deadline - time.monotonic()
        if not self._changed.wait_for(lambda: self._has_next() or call.is_over or wanted(), left):
            return False
        if count := wanted():
            self._read(count)
        elif call.is_over and not self._has_next():
            self._finish()
        return True

    def _room(self) -> int:
        """How many more tasks the workers want, within the bounds on what may be held."""
        call = self.call
        wanted, unfinished = call.read_ahead, call.unfinished
        held = call.submitted - unfinished - self._yielded
        free_bytes = MOST_BYTES_HELD - call.bytes_back + self._bytes_yielded
        if free_bytes <= 0 and held:
            return 0
        by_size = max(free_bytes // self._recent_size, 2 * self._client.workers)
        return max(0, min(wanted, max(MOST_RESULTS_HELD, wanted) - held, by_size) - unfinished)

    def _throttle(self) -> None:
        """Under the client's lock. Thousands may have been sent while results were still small."""
        held = self.call.bytes_back - self._bytes_yielded
        limit = MOST_BYTES_HELD * (0.75 if self._is_throttled else 1)
        self._is_throttled = self._is_bounded and held >= limit
        next_few = self._yielded + 2 * self._client.workers
        self.call.throttle(next_few if self._is_throttled else None)

    def _is_a_batch(self, count: int) -> bool:
        """Small ones are worth their messages only when the workers are about to run short."""
        is_short = self.call.unfinished < 2 * self._client.workers
        return count > 0 and (4 * count >= min(self.call.read_ahead, _LARGE_BATCH) or is_short)

    def _read_ahead(self) -> None:
        call = self.call
        while True:
            lead = max(call.read_ahead, MOST_RESULTS_HELD if self._packs_ahead else 0)
            count = lead - (call.packed - self._yielded)
            if not (self._is_a_batch(count) and call.has_room and self._read(count)):
                break
            if not self._packs_ahead:
                break
            self._client.connection.yield_to_loop()
        if call.packed > call.submitted and not call.unfinished:
            with self._client.lock:  # No result is on its way whose arrival would send them.
                self._send_packed()
            self._client.connection.flush()

    def _read(self, most: int) -> bool:
        """False if another thread or coroutine is at it."""
        if not self._reading.acquire(blocking=False):
            return False
        try:
            if not self.call.pack(self._source, most):
                self.call.close()
        except Exception as error:
            self._source_error = error  # Raised after the results of the items before it.
            self.call.close()
        finally:
            self._reading.release()
            with self._client.lock:
                self.on_progress()
        self._client.connection.flush()
        return True

    def _submit_all(self) -> None:
        """Beyond the bounds on what is held, for a pool that is being joined."""
        call = self.call
        with self._client.lock:
            self._is_bounded = False
            self._throttle()
        while not call.is_closed:
            call.send(call.packed)
            self._changed.wait_for(
                lambda: call.is_closed or (call.has_room and not self._reading.locked())
            )
            self._read(call.read_ahead)

    def _send_packed(self) -> None:
        """Under the client's lock."""
        call = self.call
        if self._is_sending:  # Sending reports progress, which would call this again.
            return
        self._is_sending = True
        try:
            while call.packed > call.submitted and not call.is_closed:
                if not self._is_a_batch(room := self._room()):
                    break
                call.send(room)
        finally:
            self._is_sending = False

    def _report(self, failed: FailedResult) -> Any:
        is_abort = failed is self.call.abort_failure and not self._has_reported_abort
        if self._return_exceptions and (failed.is_cancellation or not is_abort):
            return failed.error
        with self._client.lock:
            later = dict(self._arrived)
        if is_abort:
            self._has_reported_abort = True
            if failed.is_cancellation:  # The failure that caused it may be of a later item.
                others = [result for result in later.values() if type(result) is FailedResult]
                failed = min([failed, *others], key=lambda other: other.is_cancellation)
        if isinstance(failed.error, StopIteration):  # It would end the caller's loop in silence.
            raise RuntimeError("a task raised StopIteration") from failed.error
        raise failed.error_with({index: self._peek(index, later[index]) for index in later})

    def _peek(self, index: int, result: Arrived) -> Any:
        """Unpack a result ahead of its turn, and only once however many tasks fail before it."""
        value = self.call.results.unpack(index, result)
        with self._client.lock:
            if index in self._arrived:
                is_failure = type(value) is FailedResult
                self._arrived[index] = value if is_failure else Unpacked(value, size_of(result))
        return value

    def _finish(self) -> NoReturn:
        error, self._source_error = self._source_error, None
        if error:
            raise error
        if self.call.abort_failure and not self._has_reported_abort:
            self._has_reported_abort = True
            raise self.call.abort_failure.error_with({})  # Or the loop would seem to have had all.
        raise StopIteration
