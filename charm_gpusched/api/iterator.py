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
from .results import Arrived, FailedResult, Unpacked, size_of
from .waiting import Condition, TimeoutError
from .work import Work

T = TypeVar("T")

MOST_RESULTS_HELD = 10_000
MOST_BYTES_HELD = 1 << 30
"""How far it runs ahead of its reader."""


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


def _is_plain_sequence(items: object) -> bool:
    """Whether reading it runs none of the user's code, so that any thread may."""
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    return type(items) in (list, tuple, range, array)


class _Stream:
    def __init__(self, work: Work, items: Iterable[Any], ordered: bool) -> None:
        self._client = work.client
        self._ordered = ordered
        self._return_exceptions = work.options.return_exceptions
        self._source = work.with_requests(items)
        self._source_error: BaseException | None = None
        self._feeds_itself = _is_plain_sequence(items)
        self._feeding = threading.Lock()
        self._is_feeder_due = False
        self._readers = 0
        self._arrived: OrderedDict[int, Arrived] = OrderedDict()
        self._yielded = self._bytes_yielded = 0
        self._recent_size = 1
        self._is_closed = self._has_reported_abortion = False
        self._changed = Condition(work.client.connection)
        self._total = len(items) if isinstance(items, Sized) else None
        self._bar = notebook.bar_for(work, self._total)
        self.call = Call(work, self, self._total)
        with work.client.lock:
            if not self.call.is_over:
                work.client.unread[self.call.id] = self._feed_all
        self._feed(self.call.read_ahead)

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
        is_unattended = self._feeds_itself and not self._readers and not self._is_feeder_due
        if is_unattended and not self._feeding.locked() and self._room_for_a_batch(True):
            self._is_feeder_due = True
            self._client.feeder.submit(self._feed_unattended)

    def close(self) -> None:
        self._is_closed = True
        self.call.cancel()
        self._client.connection.flush()

    def next(self, timeout: float | None = None) -> Any:
        if self._is_closed:
            raise StopIteration
        deadline = None if timeout is None else time.monotonic() + timeout
        self._readers += 1
        try:
            self._client.connection.yield_to_loop()
            while (taken := self._take()) is None:
                if not self._wait_or_feed(deadline):
                    raise TimeoutError(f"No result after {timeout:g} s. The work goes on.")
        except KeyboardInterrupt:
            self.call.cancel()
            raise
        finally:
            self._readers -= 1
        if room := self._room_for_a_batch(self._feeds_itself):
            self._feed(room)
        result = self.call.results.unpack(*taken)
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
        return index, result

    def _wait_or_feed(self, deadline: float | None) -> bool:
        """False if the time ran out first."""

        def can_feed() -> int:
            return 0 if self._feeding.locked() else self._room(True)

        call = self.call
        left = None if deadline is None else deadline - time.monotonic()
        if not self._changed.wait_for(lambda: self._has_next() or call.is_over or can_feed(), left):
            return False
        if room := can_feed():
            self._feed(room)
        elif call.is_over and not self._has_next():
            self._finish()
        return True

    def _room(self, runs_ahead: bool) -> int:
        """How many items to read now. Unless it `runs_ahead`, only as many as have been yielded."""
        call = self.call
        if call.is_closed or not call.has_room:
            return 0
        wanted, unfinished = call.read_ahead, call.unfinished
        held = call.submitted - unfinished - self._yielded
        if not runs_ahead:
            return max(0, wanted - unfinished - held)
        free_bytes = MOST_BYTES_HELD - call.bytes_back + self._bytes_yielded
        if free_bytes <= 0 and held:
            return 0
        by_size = max(free_bytes // self._recent_size, 2 * self._client.workers)
        return max(0, min(wanted, max(MOST_RESULTS_HELD, wanted) - held, by_size) - unfinished)

    def _room_for_a_batch(self, runs_ahead: bool) -> int:
        """The room, if there is enough for a batch or the workers are about to run short."""
        call = self.call
        if 4 * call.unfinished > 3 * call.read_ahead:
            return 0
        room = self._room(runs_ahead)
        return (
            room if 4 * room >= call.read_ahead or call.unfinished < 2 * self._client.workers else 0
        )

    def _feed(self, most: int) -> None:
        if not self._feeding.acquire(blocking=False):
            return
        try:
            if not self.call.submit(self._source, most):
                self.call.close()
        except Exception as error:
            self._source_error = error  # Raised after the results of the items before it.
            self.call.close()
        finally:
            self._feeding.release()
            with self._client.lock:  # Results may have come meanwhile.
                self.on_progress()
        self._client.connection.flush()

    def _feed_all(self) -> None:
        call = self.call
        while not call.is_closed:
            self._changed.wait_for(
                lambda: call.is_closed or (call.has_room and not self._feeding.locked())
            )
            self._feed(call.read_ahead)

    def _feed_unattended(self) -> None:
        self._is_feeder_due = False
        try:
            if room := self._room(True):
                self._feed(room)
        except BaseException as error:  # Such as SystemExit, which is the reader's to meet.
            self._source_error = error
            self.call.close()

    def _report(self, failed: FailedResult) -> Any:
        is_abortion = failed is self.call.abortion and not self._has_reported_abortion
        if self._return_exceptions and (failed.is_cancellation or not is_abortion):
            return failed.error
        with self._client.lock:
            later = dict(self._arrived)
        if is_abortion:
            self._has_reported_abortion = True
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
        if self.call.abortion and not self._has_reported_abortion:
            self._has_reported_abortion = True
            raise self.call.abortion.error_with({})  # Unread items must not look like their end.
        raise StopIteration
