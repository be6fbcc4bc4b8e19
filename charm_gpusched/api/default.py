"""The client behind `pool`, of which a process has one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..core.errors import ConfigError
from ..runner import script

if TYPE_CHECKING:
    from .client import Client

_provider: Callable[[], Client] | None = None


def provide(provider: Callable[[], Client]) -> None:
    """The plugin calls this in each PE."""
    global _provider
    _provider = provider


def client() -> Client:
    if _provider is not None:
        return _provider()
    if script.in_task_process():
        script.OnlyInPes("The pool").refuse()
    if "charm4py" in sys.modules:
        raise ConfigError(
            "In a Charm4py program the pool works inside the main(args) that you give to "
            "charm.start. If this program does not call charm.start, make a Pool() of its own."
        )
    from ..plain.pool import default_client  # It is built on this folder.

    return default_client()
