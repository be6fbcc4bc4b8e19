"""Results that are still to come."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from ..core.errors import ConfigError
from ..core.messages import Control, Place
from .client import Client
from .results import Arrived, FailedResult, Results
from .waiting import Condition

T = TypeVar("T")
F = TypeVar("F", bound="Future[Any]")


class Future(Generic[T]):
    """The result of `map_async` or `apply_async`. Any thread may wait for it."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._changed = Condition(client.connection)
        self._has_ended = self._was_cancelled = False
        self._callbacks: list[Callable[[], None]] = []
        self._unpacking = threading.RLock()
        self._outcome: tuple[T | FailedResult] | None = None

    def get(self, timeout: float | None = None) -> T:
        """The result, or the task's exception. After `timeout` seconds, TimeoutError."""
        if not self._changed.wait_for(self._poll, timeout):
            raise TimeoutError(f"No result after {timeout:g} s. The work goes on.")
        with self._unpacking:
            self._outcome = self._outcome or (self._unpack(),)
        (outcome,) = self._outcome
        if isinstance(outcome, FailedResult):
            raise outcome.error
        return outcome

    def ready(self) -> bool:
        if not self._has_ended:
            self._client.connection.yield_to_loop()
        return self._has_ended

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
        while self._callbacks:
            self._callbacks.pop(0)()

    def _when_ended(self, callback: Callable[[], None]) -> None:
        """It is called under the client's lock, on any thread."""
        with self._client.lock:
            if self._has_ended:
                callback()
            else:
                self._callbacks.append(callback)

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

    def _settle(self, result: Arrived, place: Place | None) -> None:
        if place:
            self.host, self.gpu_ids = place.host, list(place.gpu_ids)
        self._arrived = result
        self._end(isinstance(result, FailedResult) and result.is_cancellation)

    def _unpack(self) -> Any:
        outcome = self._results.unpack(self._index, self._arrived)
        del self._arrived
        is_returned = self._return_exceptions and isinstance(outcome, FailedResult)
        return outcome.error if is_returned else outcome

    def _send_cancel(self) -> None:
        self._client.connection.send(Control(None, "cancel", self.task_id))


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
