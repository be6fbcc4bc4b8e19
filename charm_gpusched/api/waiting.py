"""Suspends only the calling coroutine, until something has happened."""

import contextlib
import time
from collections.abc import Callable, Iterator

from ..chares import runtime
from ..chares.inline import InlineRunner
from ..chares.node import Node
from ..core.errors import ConfigError


class Signal:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._waiting: list[object] = []

    def notify(self) -> None:
        while self._waiting:
            self._node.resume_soon(self._waiting.pop(0))

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """False if the time ran out first."""
        if condition():
            return True
        if not runtime.in_coroutine():
            raise ConfigError(
                "Only a coroutine can wait for the pool. Call it from main(), "
                "or from a method marked @coro, and not from another thread."
            )
        deadline = None
        if timeout is not None:
            deadline = time.monotonic() + timeout
            self._node.loop.call_later(timeout, self.notify)
        with lending_resources():
            while True:
                self._waiting.append(runtime.current_coroutine())
                runtime.pause()
                if condition() or (deadline is not None and time.monotonic() >= deadline):
                    break
        return bool(condition())


@contextlib.contextmanager
def lending_resources() -> Iterator[None]:
    """A task in a worker PE gives up its GPU while it waits, as what it waits for may need it."""
    task = InlineRunner.current()
    if task:
        task.suspend()
    yield
    if task:
        task.wait_for_resources()
