"""Keeps Ctrl-C out of the pool's own bookkeeping, which it would leave half done.

Python raises KeyboardInterrupt in the main thread between any two steps. Inside `with deferred`
it is raised at the block's end instead. The program's signal handler is replaced for that long
only, and only if it is Python's own.
"""

# `signal` itself tries to make an enum of each handler, which takes ten times as long.
import _signal as signal  # type: ignore[import-not-found]
import os
import threading
import time

_PATIENCE_SECONDS = 1
"""A second Ctrl-C this long after the first is raised wherever it lands."""


class _DeferredInterrupts:
    """A reentrant context. It does nothing on threads other than the main one."""

    def __init__(self) -> None:
        self._has_replaced: list[bool] = []
        """For each block that the main thread is in, whether that block replaced the handler."""
        self._interrupted_at: float | None = None
        self._main = threading.main_thread().ident
        os.register_at_fork(after_in_child=lambda: setattr(self, "_main", threading.get_ident()))

    def __enter__(self) -> None:
        if threading.get_ident() == self._main:
            must_replace = (
                not self._has_replaced
                and signal.getsignal(signal.SIGINT) is signal.default_int_handler
            )
            if must_replace:
                signal.signal(signal.SIGINT, self._on_interrupt)
            self._has_replaced.append(must_replace)

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() == self._main and self._has_replaced.pop():
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            finally:
                interrupted_at, self._interrupted_at = self._interrupted_at, None
            if interrupted_at is not None:
                raise KeyboardInterrupt

    def _on_interrupt(self, *_: object) -> None:
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
        elif time.monotonic() - self._interrupted_at > _PATIENCE_SECONDS:
            raise KeyboardInterrupt


deferred = _DeferredInterrupts()


class DeferringLock:
    """A reentrant lock that defers Ctrl-C while it is held."""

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
