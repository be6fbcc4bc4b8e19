"""Starts, pauses and resumes Charm4py's coroutines, which all run on the main thread."""

import contextvars
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from charm4py import charm, entry_method
from charm4py.threads import LocalFuture
from greenlet import getcurrent, greenlet

from . import libcharm


def current() -> Any:
    return getcurrent()


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def in_coroutine() -> bool:
    return hasattr(getcurrent(), "obj") and on_main_thread()


def spawn(function: Callable[[], object]) -> None:
    """Run a function as a coroutine, now, until it first waits."""
    coroutine = greenlet(function)
    # Charm4py takes a coroutine for a chare's, and looks at these parts of that chare.
    coroutine.obj, coroutine.notify = SimpleNamespace(_numthreads=1, _cond_next=None), False
    coroutine.switch()


def inherit_context() -> None:
    """Start Charm4py's coroutines with the context variables of the script's top level.

    Otherwise `main()`, and so its tasks, would lose `numpy.seterr` and `decimal`'s context.
    """

    def start(function: Callable[..., object]) -> Any:
        coroutine = greenlet(function)
        coroutine.gr_context = top_level.copy()
        return coroutine

    top_level = contextvars.copy_context()
    entry_method.greenlet = start


def pause() -> None:
    """Pause until `resume`. Futures that become ready meanwhile are kept for `iwait`."""
    while (ready := charm.threadMgr.pauseThread()) is not None:
        _owed_to_iwait().append(ready)


def resume(coroutine: Any) -> None:
    chare = coroutine.obj
    charm.threadMgr.resumeThread(coroutine, None)
    if charm.options.auto_flush_wait_queues and chare._cond_next is not None:
        chare.__flush_wait_queues__()  # The coroutine may have met a `@when` condition.


def notify_when_ready(awaited: Any) -> None:
    """Have `next_ready` return this future or channel of Charm4py's, once it is ready."""
    awaited.waitReady(LocalFuture())


def next_ready() -> Any:
    """Wait for the next future or channel that `notify_when_ready` was called for."""
    owed = _owed_to_iwait()
    return owed.pop(0) if owed else charm.threadMgr.pauseThread()


def park_for_ever() -> NoReturn:
    """Never return to the caller, but keep the PE working, as `charm.exit` does."""
    while True:
        pause() if in_coroutine() else libcharm.schedule_for_ever()


def _owed_to_iwait() -> list[object]:
    return vars(getcurrent()).setdefault("owed_to_iwait", [])  # type: ignore[no-any-return]
