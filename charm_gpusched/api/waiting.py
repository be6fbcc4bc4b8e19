"""Suspends only the calling coroutine, until something has happened."""

import time
from collections.abc import Callable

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
        task = InlineRunner.current()
        if task:
            task.suspend()
        while True:
            self._waiting.append(runtime.current_coroutine())
            runtime.pause()
            if condition() or (deadline is not None and time.monotonic() >= deadline):
                break
        if task:
            task.wait_for_resources()
        return bool(condition())
