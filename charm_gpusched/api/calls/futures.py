"""The futures that `map_async` and `apply_async` return, and `as_completed`.

Their methods that begin with an underscore are for the rest of this package, and not for users.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import multiprocessing
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from ...base.errors import ConfigError
from ...base.model.attempts import Place
from ...base.notices import say
from ...scheduler.messages import ControlRequest
from ..connection import Condition
from .call import Call
from .on_report import refuse_to_wait_in_on_report
from .options import Options
from .results import Arrived, FailedResult, outcome_of

T = TypeVar("T")
F = TypeVar("F", bound="Future[Any]")
Callback = Callable[[Any], object] | None


class TimeoutError(builtins.TimeoutError, multiprocessing.TimeoutError):
    """A wait has run out. Scripts written for `multiprocessing` catch the one of that package."""


class Future(Generic[T]):
    """The result of `map_async` or `apply_async`. Any thread may wait for it."""

    def __init__(self, call: Call, options: Options) -> None:
        self._call = call
        self._return_exceptions = options.return_exceptions
        self._client = call.client
        self._changed = Condition(call.client.connection)
        self._has_ended = self._was_cancelled = False
        self._has_callback_due = False
        self._listeners: list[Callable[[], None]] = []
        self._unpacking = threading.RLock()
        self._unpacked: tuple[T | FailedResult] | None = None

    def get(self, timeout: float | None = None) -> T:
        """Return the result or raise the task's exception. After `timeout`, raise TimeoutError."""
        self.wait(timeout)
        if not self._is_ready():
            raise TimeoutError(f"No result after {timeout:g} s. The work goes on.")
        result = self._result()
        if isinstance(result, FailedResult):
            raise result.error
        return result

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the future is ready, or for `timeout` seconds."""
        if not self._has_ended:
            refuse_to_wait_in_on_report()
        self._changed.wait_for(self._is_ready, timeout)

    def ready(self) -> bool:
        """Return True if the work has ended and its callback has run."""
        if not self._is_ready():
            self._client.connection.yield_to_loop()
        return self._is_ready()

    def successful(self) -> bool:
        """Return True if `get` returns rather than raises. Raise ValueError until it is ready."""
        if not self.ready():
            raise ValueError("The future is not ready. Call wait() before successful().")
        return not isinstance(self._result(), FailedResult)

    def cancel(self) -> bool:
        """End the work, killing it if it runs. Return False if it had ended by itself."""
        if not self._has_ended:
            self._send_cancel()
            self._client.connection.flush()
            if not self._client.can_wait:
                return True
            self._changed.wait_for(lambda: self._has_ended)
        return self._was_cancelled

    def _get_or_cancel(self) -> T:
        """Wait for the result on behalf of a blocking call. An interrupt cancels the work."""
        try:
            return self.get()
        finally:
            if not self._has_ended:
                self._send_cancel()

    def _run_if_debugging(self) -> bool:
        """Under `debug`, run the work now and return True. There only a wait runs tasks."""
        if not self._client.connection.is_debug:
            return False
        try:
            return self._changed.wait_for(lambda: self._has_ended)
        finally:
            if not self._has_ended:
                self._send_cancel()

    def _result(self) -> T | FailedResult:
        """Unpickle the result, only the first time. The work must have ended."""
        with self._unpacking:
            self._unpacked = self._unpacked or (self._unpack(),)
        return self._unpacked[0]

    def _is_ready(self) -> bool:
        # A callback does not wait for other callbacks, which would never have their turn.
        is_held = self._has_callback_due and not self._client.callbacks.is_current_thread
        return self._has_ended and not is_held

    def _when_ended(self, listener: Callable[[], None]) -> None:
        """Call `listener` when the future is ready, under the client's lock and on any thread."""
        with self._client.lock:
            if self._is_ready():
                listener()
            else:
                self._listeners.append(listener)

    def _set_callbacks(self, callback: Callback, error_callback: Callback) -> None:
        """Register the user's callbacks. Call this before returning the future to the user."""
        if callback or error_callback:
            thread = self._client.callbacks
            thread.start()  # Once the program is exiting, Python starts no more threads.
            with self._client.lock:
                self._callbacks, self._has_callback_due = (callback, error_callback), True
                self._client.count_busy(1)
                if self._has_ended:
                    thread.submit(self._run_callback)

    def _run_callback(self) -> None:
        callback, error_callback = self._callbacks
        try:
            result = self._result()
            if isinstance(result, FailedResult):
                if error_callback:
                    error_callback(result.error)
            elif callback:
                callback(result)
        except BaseException:
            say(f"A callback has failed, and the pool goes on.\n{traceback.format_exc().rstrip()}")
        finally:
            with self._client.lock:
                self._callbacks, self._has_callback_due = (None, None), False
                self._end(self._was_cancelled)
                self._client.count_busy(-1)

    def _end(self, was_cancelled: bool) -> None:
        """Note that the work has ended. Call this under the client's lock."""
        self._was_cancelled, self._has_ended = was_cancelled, True
        self._changed.notify()
        if self._has_callback_due:
            self._client.callbacks.submit(self._run_callback)
            return
        while self._listeners:
            self._listeners.pop(0)()

    def _unpack(self) -> T | FailedResult:
        raise NotImplementedError

    def _send_cancel(self) -> None:
        raise NotImplementedError

    def __reduce__(self) -> Any:
        raise TypeError("a future stays on the PE that made it: pass on the result of its get()")


class TaskFuture(Future[T]):
    """The result of one task. `host` and `gpu_ids` are None until it has ended."""

    def __init__(self, call: Call, index: int, options: Options) -> None:
        super().__init__(call, options)
        self.task_id = f"{call.id}.{index}"
        self.host: str | None = None
        self.gpu_ids: list[int] | None = None
        self._index, self._item_size = index, 0
        with call.client.lock:
            if call.abort_failure:
                self._on_result(call.abort_failure, None)
            else:
                call.results.subscribe(index, self._on_result)

    def _on_result(self, result: Arrived, place: Place | None) -> None:
        if place:
            self.host, self.gpu_ids = place.host, list(place.gpu_ids)
        self._arrived, self._outcome_name = result, outcome_of(result)
        self._end(self._outcome_name == "cancelled")

    def _unpack(self) -> Any:
        result = self._call.decoder.unpack(self._index, self._arrived)
        del self._arrived
        is_returned = self._return_exceptions and isinstance(result, FailedResult)
        return result.error if is_returned else result

    def _send_cancel(self) -> None:
        if not self._call.drop_if_unsent(self._index):
            self._client.connection.send(ControlRequest(None, "cancel", self.task_id))


class MapFuture(Future[list[Any]]):
    """The results of all the tasks of one call, as a list in input order."""

    def __init__(self, call: Call, total: int | None, options: Options) -> None:
        super().__init__(call, options)
        self._total = total
        self._values: list[Any] = []
        with call.client.lock:
            call.results.watch(self._on_progress)

    def get(self, timeout: float | None = None) -> list[Any]:
        with self._keeping_results():
            return super().get(timeout)

    @contextlib.contextmanager
    def _keeping_results(self) -> Iterator[None]:
        """Give a Ctrl-C within the block the results so far, as its `partial_results`."""
        try:
            yield
        except KeyboardInterrupt as interrupt:
            with self._client.lock:
                arrived = sorted(self._call.results.arrived.items())
            results = dict(enumerate(self._values))
            results |= {index: self._call.decoder.unpack(index, each) for index, each in arrived}
            good = {
                index: each for index, each in results.items() if type(each) is not FailedResult
            }
            vars(interrupt)["partial_results"] = good
            raise

    def _on_progress(self) -> None:
        if self._call.results.is_over:
            failure = self._call.abort_failure
            self._end(failure is not None and failure.is_cancellation)
        else:
            self._changed.notify()

    def _wait_for_room(self) -> None:
        self._changed.wait_for(lambda: self._call.has_room or self._call.is_closed)

    def _unpack(self) -> list[Any] | FailedResult:
        arrived, aborted = self._call.results.arrived, self._call.abort_failure
        # Without a total, one more result stands for the items that an abort has left unread.
        values, total = self._values, self._total
        for index in range(
            len(values), self._call.added + bool(aborted) if total is None else total
        ):
            values.append(self._call.decoder.unpack(index, arrived.get(index, aborted)))
            arrived.pop(index, None)  # Only now, so that an interrupt loses nothing.
        failures = [value for value in values if type(value) is FailedResult]
        if not failures:
            return values
        # A function or initializer that cannot be loaded raises, even under return_exceptions.
        fatal = aborted if aborted and not aborted.is_cancellation else None
        if self._return_exceptions and not fatal:
            return [value.error if type(value) is FailedResult else value for value in values]
        first = fatal or min(failures, key=lambda failed: failed.is_cancellation)
        first.error_with(dict(enumerate(values)))
        return first

    def _send_cancel(self) -> None:
        self._call.cancel()


class as_completed(Generic[F]):
    """Yields each future as it ends. `add` gives it more futures, also while it is iterated."""

    def __init__(self, futures: Iterable[F] = (), timeout: float | None = None) -> None:
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._pending: set[F] = set()
        self._ended: deque[F] = deque()
        self._changed: Condition | None = None
        for future in futures:
            self.add(future)

    def add(self, future: F) -> None:
        if not isinstance(future, Future):
            raise ConfigError(f"as_completed takes the pool's futures, not {future!r:.80}.")
        self._changed = self._changed or Condition(future._client.connection)
        if future not in self._pending:
            self._pending.add(future)
            future._when_ended(functools.partial(self._on_ended, future))

    def __len__(self) -> int:
        """Return the number of futures that have yet to be yielded."""
        return len(self._pending)

    def __iter__(self) -> as_completed[F]:
        return self

    def __next__(self) -> F:
        while self._pending and self._changed:
            refuse_to_wait_in_on_report()
            left = None if self._deadline is None else self._deadline - time.monotonic()
            if not self._changed.wait_for(lambda: self._ended or not self._pending, left):
                raise TimeoutError(f"{len(self)} futures have not ended. The work goes on.")
            try:
                future = self._ended.popleft()
            except IndexError:
                continue  # Another thread has taken it.
            self._pending.remove(future)
            self._changed.notify()
            future._client.connection.yield_to_loop()
            return future
        raise StopIteration

    def _on_ended(self, future: F) -> None:
        assert self._changed is not None
        self._ended.append(future)
        self._changed.notify()
