"""Defines `pool`, the one pool of a process that needs no constructing.

In a PE of a Charm4py program, the plugin provides its client. In a plain program it stands for a
`Pool()` that starts at its first use. Runners import this file too, so heavy imports are lazy.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..base.errors import ConfigError
from ..base.processes.forks import refuse_forked_child
from ..base.program import script
from .pool import BasePool

if TYPE_CHECKING:
    from .calls.client import Client
    from .plain.pool import Pool

_provider: Callable[[], Client] | None = None
_provider_pid = 0
_plain_pools: dict[int, Pool] = {}
"""The `Pool` behind `pool` by process id, since a forked child gets its own."""
_starting = threading.Lock()
_latest: Client | None = None


def provide(provider: Callable[[], Client]) -> None:
    """Set the function that connects this PE to the scheduler."""
    global _provider, _provider_pid
    _provider, _provider_pid = provider, os.getpid()


def client() -> Client:
    """Return the client behind `pool`, and start it if need be."""
    global _latest
    if _provider is not None:
        refuse_forked_child(_provider_pid)
        if _latest is None:
            with _starting:
                _latest = _latest or _debugging_client() or _provider()
        return _latest
    if script.in_task_process():
        script.OnlyInPes("The pool").refuse()
    if "charm4py" in sys.modules:
        raise ConfigError(
            "In a Charm4py program the pool works inside the main(args) that you give to "
            "charm.start. If this program does not call charm.start, make a Pool() of its own."
        )
    _latest = _plain_client()
    return _latest


def _plain_client() -> Client:
    """Return the client of this process's `Pool()`, and replace a pool that has died."""
    with _starting:
        current = _plain_pools.get(os.getpid())
        if current is None or current._client().ending:
            from .plain.pool import Pool

            current = _plain_pools[os.getpid()] = Pool()
        return current._client()


def _debugging_client() -> Client | None:
    """Return a client that runs tasks in this PE, if the setting `debug` is on."""
    from ..base.settings.loading import load_settings, settle_settings
    from .calls.client import Client

    try:
        if not load_settings()[0].debug:
            return None
    except ConfigError:
        return None  # The settings that count are PE 0's, and the scheduler reports their faults.
    from .debugging import DebugConnection

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Charm++ has taken Ctrl-C.
    return Client(functools.partial(DebugConnection, settle_settings()))


class DefaultPool(BasePool):
    """The class of `pool`. It is pickled by name, so that a task in a PE gets that PE's."""

    def __reduce__(self) -> str:
        return "pool"

    def _running_client(self) -> Client | None:
        return super()._running_client() if _latest and not _latest.ending else None


pool = DefaultPool(client)
