"""The client behind `pool`, of which a process has one."""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..base.errors import ConfigError
from ..base.program import script

if TYPE_CHECKING:
    from .calls.client import Client

_provider: Callable[[], Client] | None = None
_provided_in = 0
_choosing = threading.Lock()

latest: Client | None = None
"""None until `pool` has been used."""


def provide(provider: Callable[[], Client]) -> None:
    """The plugin calls this in each PE."""
    global _provider, _provided_in
    _provider, _provided_in = provider, os.getpid()


def client() -> Client:
    global latest
    if _provider is not None:
        if os.getpid() != _provided_in:
            raise ConfigError("A forked child cannot use the pool. Call it from the parent.")
        if latest is None:
            with _choosing:
                latest = latest or _debugging_client() or _provider()
        return latest
    if script.in_task_process():
        script.OnlyInPes("The pool").refuse()
    if "charm4py" in sys.modules:
        raise ConfigError(
            "In a Charm4py program the pool works inside the main(args) that you give to "
            "charm.start. If this program does not call charm.start, make a Pool() of its own."
        )
    latest = _plain_provider()()
    return latest


@functools.cache
def _plain_provider() -> Callable[[], Client]:
    from .plain.pool import default_client

    return default_client


def _debugging_client() -> Client | None:
    """In a PE, if the setting `debug` is on. Runners import this file, and need none of these."""
    from ..base.settings.loading import load_settings, settle_settings
    from . import debugging
    from .calls.client import Client

    try:
        if not load_settings()[0].debug:
            return None
    except ConfigError:
        return None  # The settings that count are PE 0's, and the scheduler reports their faults.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Charm++ has taken Ctrl-C.
    return Client(functools.partial(debugging.connect, settle_settings()))
