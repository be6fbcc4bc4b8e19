"""A thread for work that must delay neither the scheduler nor the caller."""

import queue
import threading
from collections.abc import Callable


class Background:
    """Runs functions in order. They must not raise. The thread starts with the first.

    ThreadPoolExecutor would do, but that it refuses work once the interpreter begins to exit.
    """

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._started = threading.Lock()

    def submit(self, function: Callable[[], object]) -> None:
        self._queue.put(function)
        if self._started.acquire(blocking=False):
            self._thread.start()

    def wait(self) -> None:
        """Until all that was submitted has run."""
        if self._started.locked():
            done = threading.Event()
            self._queue.put(done.set)
            done.wait()

    def _run(self) -> None:
        while True:
            self._queue.get()()
