"""`concurrent.futures.Future`s that Ctrl-C cannot break.

Their `threading.Condition` is written in Python. An interrupt inside it can leave the lock held,
which stops the executor's thread for good, or come out as a RuntimeError.
"""

import _thread
import concurrent.futures
import threading
from typing import Any

from ..connection import ThreadWaiter


def new_future() -> concurrent.futures.Future[Any]:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future._condition = _Condition()  # type: ignore[assignment]
    return future


class _Condition(_thread.RLock):  # type: ignore[misc]
    """As much of a condition as a future uses. `with` takes the native lock in one step."""

    _waiters: tuple[ThreadWaiter, ...] = ()

    def wait(self, timeout: float | None) -> None:
        waiter, held_once = ThreadWaiter(), (1, threading.get_ident())
        self._waiters += (waiter,)
        try:
            self.release()
            waiter.sleep(timeout)
        finally:
            # Unlike `acquire`, this cannot be interrupted.
            self._acquire_restore(held_once)  # type: ignore[attr-defined]
            self._waiters = tuple(other for other in self._waiters if other is not waiter)

    def notify_all(self) -> None:
        for waiter in self._waiters:
            waiter.wake()
