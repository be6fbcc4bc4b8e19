"""The client behind `pool`, of which a process has one."""

from __future__ import annotations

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
    raise ConfigError(
        "The pool works inside a Charm4py program: import charm_gpusched at the top of the "
        "script, and call the pool from the main(args) that you give to charm.start."
    )
