"""Results that are still to come."""

from __future__ import annotations

import functools
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from ...base.background import Background
from ...base.errors import ConfigError
from ...base.model.attempts import Place
from ...base.notices import say
from ...scheduler.messages import ControlRequest
from .. import debugging
from .client import Client
from .notebook import ProgressBar
from .on_report import refuse_to_wait
from .results import Arrived, FailedResult, Results
from .waiting import Condition, TimeoutError

T = TypeVar("T")
F = TypeVar("F", bound="Future[Any]")
Callback = Callable[[Any], object] | None


class Future(Generic[T]):
    """The result of `map_async` or `apply_async`. Any thread may wait for it."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._changed = Condition(client.connection)
        self._has_ended = self._was_cancelled = False
        self._listeners: list[Callable[[], None]] = []
        self._owed: tuple[Background, Callback, Callback] | None = None
        """The user's callbacks with their thread, until one of them has run."""
        self._unpacking = threading.RLock()
        self._outcome: tuple[T | FailedResult] | None = None

    def get(self, timeout: float | None = None) -> T:
        """The result, or the task's exception. After `timeout` seconds, TimeoutError."""
        self.wait(timeout)
        if not self._is_ready():
            raise TimeoutError(f"No result after {timeout:g} s. The work goes on.")
        outcome = self._result()
        if isinstance(outcome, FailedResult):
            raise outcome.error
        return outcome

    def wait(self, timeout: float | None = None) -> None:
        """Until it is ready, or for `timeout` seconds."""
        if not self._has_ended:
            refuse_to_wait()
        self._changed.wait_for(lambda: self._poll() and self._is_ready(), timeout)

    def ready(self) -> bool:
        """Whether the work has ended, and its callback has run."""
        if not self._is_ready():
            self._client.connection.yield_to_loop()
        return self._is_ready()

    def successful(self) -> bool:
        """Whether `get` returns rather than raises. ValueError until it is ready."""
        if not self.ready():
            raise ValueError("The future is not ready. Call wait() before successful().")
        return not isinstance(self._result(), FailedResult)

    def cancel(self) -> bool:
        """End the work, killing it if it runs. False if it had ended by itself."""
        if not self._has_ended:
            self._send_cancel()
            self._client.connection.flush()
            if not self._client.can_wait:
                return True
            self._changed.wait_for(lambda: self._has_ended)
        return self._was_cancelled

    def _get_or_cancel(self) -> T:
        """For a call that hands out no future: after an interrupt, nobody could get its result."""
        try:
            return self.get()
        finally:
            if not self._has_ended:
                self._send_cancel()

    def _is_ready(self) -> bool:
        """A callback does not wait for callbacks: they would never have their turn."""
        owed = self._owed
        return self._has_ended and (owed is None or owed[0].is_current_thread)

    def _result(self) -> T | FailedResult:
        """Once the work has ended."""
        with self._unpacking:
            self._poll()
            self._outcome = self._outcome or (self._unpack(),)
        return self._outcome[0]

    def _run_if_debugging(self) -> bool:
        """Under `debug` only a wait runs tasks, and the caller may never wait through the pool."""
        if not debugging.is_on(self._client):
            return False
        try:
            return self._changed.wait_for(lambda: self._has_ended)
        finally:
            if not self._has_ended:
                self._send_cancel()

    def _call_back(self, thread: Background, callback: Callback, error_callback: Callback) -> None:
        """Before the future is handed out."""
        if callback or error_callback:
            thread.start()  # Once the program is exiting, Python starts no more threads.
            with self._client.lock:
                self._owed = thread, callback, error_callback
                self._client.count_busy(1)
                if self._has_ended:
                    self._end(self._was_cancelled)

    def _run_callback(self) -> None:
        assert self._owed is not None
        _, callback, error_callback = self._owed
        try:
            outcome = self._result()
            if isinstance(outcome, FailedResult):
                if error_callback:
                    error_callback(outcome.error)
            elif callback:
                callback(outcome)
        except BaseException:
            say(f"A callback has failed, and the pool goes on.\n{traceback.format_exc().rstrip()}")
        finally:
            with self._client.lock:
                self._owed = None
                self._end(self._was_cancelled)
                self._client.count_busy(-1)

    def _poll(self) -> bool:
        """What `get` does each time that it wakes. True once the work has ended."""
        return self._has_ended

    def _unpack(self) -> T | FailedResult:
        raise NotImplementedError

    def _send_cancel(self) -> None:
        raise NotImplementedError

    def _end(self, was_cancelled: bool) -> None:
        """Under the client's lock."""
        self._was_cancelled, self._has_ended = was_cancelled, True
        self._changed.notify()
        if self._owed:
            self._owed[0].submit(self._run_callback)
            return
        while self._listeners:
            self._listeners.pop(0)()

    def _when_ended(self, callback: Callable[[], None]) -> None:
        """It is called under the client's lock, on any thread."""
        with self._client.lock:
            if self._is_ready():
                callback()
            else:
                self._listeners.append(callback)

    def __reduce__(self) -> Any:
        raise TypeError("a future stays on the PE that made it: pass on the result of its get()")


class TaskFuture(Future[T]):
    """The result of one task. `host` and `gpu_ids` are None until it has ended."""

    def __init__(
        self, client: Client, results: Results, index: int, return_exceptions: bool
    ) -> None:
        super().__init__(client)
        self.task_id = f"{results.job}.{index}"
        self.host: str | None = None
        self.gpu_ids: list[int] | None = None
        self._results = results
        self._index = index
        self._return_exceptions = return_exceptions
        self._bar: ProgressBar | None = None

    def _show_in(self, bar: ProgressBar | None) -> None:
        """Before the future is handed out."""
        if bar:
            with self._client.lock:
                self._bar = bar
                if self._has_ended:
                    self._count()

    def _count(self) -> None:
        if self._bar:
            self._bar.count([self._arrived])
            self._bar.end_call()

    def _settle(self, result: Arrived, place: Place | None) -> None:
        if place:
            self.host, self.gpu_ids = place.host, list(place.gpu_ids)
        self._arrived: Arrived = result
        self._count()
        self._end(isinstance(result, FailedResult) and result.is_cancellation)

    def _unpack(self) -> Any:
        outcome = self._results.unpack(self._index, self._arrived)
        del self._arrived
        is_returned = self._return_exceptions and isinstance(outcome, FailedResult)
        return outcome.error if is_returned else outcome

    def _send_cancel(self) -> None:
        self._client.connection.send(ControlRequest(None, "cancel", self.task_id))


class as_completed(Generic[F]):
    """Yields each future as it ends. `add` gives it more, also while iterating."""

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
        """The futures that it has yet to yield."""
        return len(self._pending)

    def __iter__(self) -> as_completed[F]:
        return self

    def __next__(self) -> F:
        while self._pending and self._changed:
            refuse_to_wait()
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
