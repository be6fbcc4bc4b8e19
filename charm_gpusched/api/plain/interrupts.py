"""Keeps Ctrl-C out of the pool's own bookkeeping, which it would leave half done.

Python raises KeyboardInterrupt in the main thread between any two steps. Inside `with deferred`
it is raised at the block's end instead. The program's signal handler is replaced for that long
only, and only if it is Python's own.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds to each call.
import os
import threading
import time

_PATIENCE_SECONDS = 1
"""A second Ctrl-C this long after the first is raised wherever it lands."""


class _Deferred:
    def __init__(self) -> None:
        self._has_replaced: list[bool] = []
        """For each block that the main thread is in."""
        self._interrupted_at: float | None = None
        self._main = threading.main_thread().ident
        os.register_at_fork(after_in_child=lambda: setattr(self, "_main", threading.get_ident()))

    def __enter__(self) -> None:
        if threading.get_ident() == self._main:
            is_pythons = _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler
            if is_pythons:
                _signal.signal(_signal.SIGINT, self._note)
            self._has_replaced.append(is_pythons)

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() == self._main and self._has_replaced.pop():
            try:
                _signal.signal(_signal.SIGINT, _signal.default_int_handler)
            finally:
                interrupted_at, self._interrupted_at = self._interrupted_at, None
            if interrupted_at is not None:
                raise KeyboardInterrupt

    def _note(self, *_: object) -> None:
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
        elif time.monotonic() - self._interrupted_at > _PATIENCE_SECONDS:
            raise KeyboardInterrupt


deferred = _Deferred()


class DeferringLock:
    """A reentrant lock, whose holder is not interrupted."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        deferred.__enter__()
        try:
            self._lock.acquire()
        except BaseException:
            deferred.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        deferred.__exit__()
