"""Results that are still to come."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from ..chares import runtime
from ..chares.node import Node
from ..core.errors import ConfigError, TaskCancelledError
from ..core.messages import Place
from .raising import Failed
from .waiting import Signal

T = TypeVar("T")
F = TypeVar("F", bound="Future[Any]")


class Future(Generic[T]):
    """The result of `map_async` or `apply_async`."""

    def __init__(self, node: Node, request_cancel: Callable[[], None]) -> None:
        self._node = node
        self._request_cancel: Callable[[], None] | None = request_cancel
        self._ended = Signal(node)
        self._outcome: T | Failed
        self._callbacks: list[Callable[[Any], None]] = []
        self._was_cancelled = False

    def get(self, timeout: float | None = None) -> T:
        """The result, or the task's exception. After `timeout` seconds, TimeoutError."""
        if not self._ended.wait_until(self._has_ended, timeout):
            raise TimeoutError(f"No result after {timeout:g} s. The work goes on.")
        if isinstance(self._outcome, Failed):
            raise self._outcome.error
        return self._outcome

    def ready(self) -> bool:
        if not self._has_ended():
            self._node.breathe()  # Or a loop that only polls would never see a result.
        return self._has_ended()

    def cancel(self) -> bool:
        """End the work, killing it if it runs. False if it had ended by itself."""
        if self._request_cancel is None:
            return self._was_cancelled
        self._request_cancel()
        self._node.flush()
        if not runtime.in_coroutine():
            return True
        self._ended.wait_until(self._has_ended)
        return self._was_cancelled

    def _has_ended(self) -> bool:
        return self._request_cancel is None

    def _settle(self, outcome: Any, was_cancelled: bool = False) -> None:
        self._outcome, self._request_cancel = outcome, None
        self._was_cancelled = was_cancelled
        self._ended.notify()
        while self._callbacks:
            self._callbacks.pop(0)(self)

    def _when_ended(self, callback: Callable[[Any], None]) -> None:
        if self._has_ended():
            callback(self)
        else:
            self._callbacks.append(callback)

    def __reduce__(self) -> Any:
        raise TypeError("a future stays on the PE that made it: pass on the result of its get()")


class TaskFuture(Future[T]):
    """The result of one task. `host` and `gpu_ids` are None until it has ended."""

    def __init__(self, node: Node, task_id: str, request_cancel: Callable[[str], None]) -> None:
        super().__init__(node, lambda: request_cancel(task_id))
        self.task_id = task_id
        self.host: str | None = None
        self.gpu_ids: list[int] | None = None

    def _settle_task(self, outcome: Any, place: Place | None, return_exceptions: bool) -> None:
        if place:
            self.host, self.gpu_ids = place.host, list(place.gpu_ids)
        failed = isinstance(outcome, Failed)
        was_cancelled = failed and isinstance(outcome.error, TaskCancelledError)
        self._settle(outcome.error if failed and return_exceptions else outcome, was_cancelled)


class as_completed(Generic[F]):
    """Yields each future as it ends. `add` gives it more, also while iterating."""

    def __init__(self, futures: Iterable[F] = (), timeout: float | None = None) -> None:
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._pending: set[F] = set()
        self._ended: deque[F] = deque()
        self._signal: Signal | None = None
        for future in futures:
            self.add(future)

    def add(self, future: F) -> None:
        if not isinstance(future, Future):
            raise ConfigError(f"as_completed takes the pool's futures, not {future!r:.80}.")
        self._signal = self._signal or Signal(future._node)
        if future not in self._pending:
            self._pending.add(future)
            future._when_ended(self._on_ended)

    def __len__(self) -> int:
        """The futures that it has yet to yield."""
        return len(self._pending)

    def __iter__(self) -> as_completed[F]:
        return self

    def __next__(self) -> F:
        if not self._pending or self._signal is None:
            raise StopIteration
        if self._ended:
            self._ended[0]._node.breathe()
        left = None if self._deadline is None else self._deadline - time.monotonic()
        if not self._signal.wait_until(lambda: self._ended, left):
            raise TimeoutError(f"{len(self._pending)} futures have not ended. The work goes on.")
        self._pending.remove(self._ended[0])
        return self._ended.popleft()

    def _on_ended(self, future: F) -> None:
        assert self._signal is not None
        self._ended.append(future)
        self._signal.notify()
