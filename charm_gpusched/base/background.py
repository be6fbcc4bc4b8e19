"""A thread for work that must delay neither the scheduler nor the caller."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
_Queue = queue.SimpleQueue[Callable[[], object] | None]


def on_thread(function: Callable[[], T]) -> Future[T]:
    """Call a function that may never return. An executor's thread would be waited for at exit."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


class Background:
    """Runs functions on one thread, in order. They must not raise.

    The thread starts with the first function, and ends when this object is garbage. Unlike
    ThreadPoolExecutor, it still takes work once the interpreter begins to exit.
    """

    def __init__(self, name: str) -> None:
        self._queue: _Queue = queue.SimpleQueue()
        self._thread = threading.Thread(target=_run, args=[self._queue], name=name, daemon=True)
        self._started = threading.Lock()
        weakref.finalize(self, self._queue.put, None).atexit = False

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def start(self) -> None:
        if self._started.acquire(blocking=False):
            self._thread.start()

    def submit(self, function: Callable[[], object]) -> None:
        self._queue.put(function)
        self.start()

    def wait(self) -> None:
        """Wait until every function that was submitted has run."""
        if self._started.locked() and not self.is_current_thread:
            # Not an Event, which Ctrl-C can leave locked.
            done: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._queue.put(lambda: done.put(None))
            done.get()


def _run(functions: _Queue) -> None:
    while function := functions.get():
        function()
        del function  # The last one must not keep its owner alive.
