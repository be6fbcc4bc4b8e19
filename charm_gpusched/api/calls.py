"""What the pool and the plugin have in common: from a call's arguments to its job."""

from collections.abc import Iterable, Mapping
from typing import Any

from charm4py import charm

from ..chares.services import Services
from ..core.errors import ConfigError
from ..runner.execution import CallStyle
from . import mapping, options
from .applying import applier_of
from .client import Client, client_of
from .futures import Future, TaskFuture
from .sharing import put
from .work import Work

__all__ = ["apply_async", "connected", "imap", "map_async", "prepare", "put"]

Keywords = Mapping[str, Any]


def client() -> Client:
    if Services.here is None:
        raise ConfigError(
            "The pool works inside a Charm4py program: import charm_gpusched at the top of the "
            "script, and call the pool from the main(args) that you give to charm.start."
        )
    if charm.options.profiling:
        raise ConfigError(
            "The pool cannot run under charm.options.profiling, which expects all work to happen "
            "in entry methods. Turn it off, and see `charm-gpusched report` for a timeline."
        )
    return client_of(Services.here)


def connected() -> Client:
    """Starts the pool if this is its first use."""
    _ = client().welcome
    return client()


def prepare(
    function: Any, style: CallStyle, keywords: Keywords, others: Iterable[Any] = ()
) -> Work:
    """`others` are further functions that the items will bring along."""
    checked = options.check_keywords(keywords)
    settings = client().welcome.settings
    return Work.of(function, style, options.resolve(checked, [function, *others], settings))


def map_async(
    function: Any, items: Iterable[Any], style: CallStyle, keywords: Keywords, blocking: bool
) -> Future[list[Any]]:
    work = prepare(function, style, keywords)
    if style == "star":
        items = [tuple(item) for item in items]
    return mapping.start_map(client(), work, items, blocking)


def imap(
    function: Any, items: Iterable[Any], keywords: Keywords, ordered: bool
) -> mapping.ResultIterator:
    return mapping.ResultIterator(client(), prepare(function, "item", keywords), items, ordered)


def apply_async(
    function: Any, args: Iterable[Any], kwds: Keywords, keywords: Keywords
) -> TaskFuture[Any]:
    if isinstance(args, str | bytes | Mapping) or not isinstance(args, Iterable):
        raise ConfigError("args must be a tuple. For one argument write args=(value,).")
    return applier_of(client()).apply(prepare(function, "apply", keywords), tuple(args), kwds)
