"""Hooks into Charm4py, which has no interface for plugins, by replacing its methods."""

import functools
import sys
import time
import types
from collections.abc import Callable
from typing import Any

from charm4py import charm

from ...base.program import script


def wrap(name: str, wrapper: Callable[..., Any], owner: object = charm) -> None:
    """Replace a method by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **keywords: Any) -> Any:
        return wrapper(original, *args, **keywords)

    setattr(owner, name, wrapped)


def _call_after(name: str, action: Callable[..., object], owner: object = charm) -> None:
    def call_both(original: Callable[..., object], *args: object) -> None:
        original(*args)
        action(*args)

    wrap(name, call_both, owner)


def has_started() -> bool:
    return bool(getattr(charm, "started", False))


def disarm() -> None:
    """Make Charm4py raise in a process where Charm++ is not running, where it would crash."""
    charm.started = True  # Otherwise it complains at exit.
    charm.lib = charm.thisProxy = charm.threadMgr = script.OnlyInPes("Charm4py")
    charm.pool = script.OnlyInPes("The pool")
    charm.sleep = time.sleep
    charm._myPe, charm._numPes = script.position


def skip_collections_at_start() -> None:
    """Spare the start Charm4py's three full garbage collections, during which other PEs spin."""
    vars(sys.modules["charm4py.charm"])["gc"] = types.SimpleNamespace(collect=lambda: None)


def on_pe_start(action: Callable[[], object]) -> None:
    """Call `action` on each PE once Charm++ is up, before `main()` starts on any."""
    _call_after("registerMainModule", action)


def before_main(action: Callable[[], None]) -> None:
    """Call `action` on PE 0 when Charm4py has made its own chares, just before `main()`."""
    _call_after("_createInternalChares", action)


def after_main(action: Callable[[], None]) -> None:
    """Call `action` when `main()` returns. A program that starts from a chare has no `main()`."""
    if charm.entry_func:
        _call_after("entry_func", lambda _: action())


def wrap_stock_pool(name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method of `charm.pool`, which does not exist until Charm4py has started."""
    from charm4py.pool import Pool

    wrap(name, wrapper, Pool)


def on_uncaught_error(handler: Callable[[BaseException], bool]) -> None:
    """Offer each uncaught exception to `handler`. If it returns False, Charm4py aborts."""

    def handle(original: Callable[[], None]) -> None:
        error = sys.exc_info()[1]
        if error is None or charm.interactive or not handler(error):
            original()

    wrap("handleGeneralError", handle)


def guarded(function: Callable[[], None]) -> Callable[[], None]:
    """Wrap a callback from C, whose exceptions ctypes would print and then ignore."""

    def call() -> None:
        try:
            function()
        except BaseException:
            charm.handleGeneralError()

    return call


def stock_exit(code: int) -> None:
    """End the program by Charm4py's own `exit`, which waits for every PE."""
    type(charm).exit(charm, code)
