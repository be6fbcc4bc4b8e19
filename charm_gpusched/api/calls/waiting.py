"""Lets threads and coroutines alike wait for something to become true."""

import builtins
import multiprocessing
import time
from collections.abc import Callable

from ..connection import Connection, Waiter


class TimeoutError(builtins.TimeoutError, multiprocessing.TimeoutError):
    """A wait has run out. Scripts written for `multiprocessing` catch the one of that package."""


class Condition:
    """A condition without a lock. A waiter signs up before it looks, so it misses no change."""

    __slots__ = "_connection", "_waiters"

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._waiters: list[Waiter] = []

    def notify(self) -> None:
        for waiter in tuple(self._waiters):
            waiter.wake()

    def wait_for(self, predicate: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `predicate` is true. Return False if the time ran out first."""
        if predicate():
            return True
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._connection.waiter() as waiter:
            self._waiters.append(waiter)
            try:
                while not predicate():
                    left = None if deadline is None else max(0, deadline - time.monotonic())
                    waiter.sleep(left)  # Even without time left, so that polling gets somewhere.
                    if left == 0:
                        return bool(predicate())
                return True
            finally:
                self._waiters.remove(waiter)
