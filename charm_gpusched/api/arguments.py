"""Lets the pool's methods take arguments as `multiprocessing.Pool` names and orders them."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from ..base.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])

_OUR_NAMES = {"func": "fn", "iterable": "items"}


def with_multiprocessing_names(method: F) -> F:
    """Let a method take `func=` for `fn=`, and `iterable=` for `items=`."""

    @functools.wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        for theirs in _OUR_NAMES.keys() & keywords.keys():
            if _OUR_NAMES[theirs] in keywords:
                raise TypeError(f"{theirs} is another name for {_OUR_NAMES[theirs]}. Give one.")
            keywords[_OUR_NAMES[theirs]] = keywords.pop(theirs)
        return method(*args, **keywords)

    return cast(F, call)


def ncores_and_callback(fourth: Any, callback: Any) -> tuple[Any, Any]:
    """Sort out the fourth argument of `map_async`, which in `multiprocessing` is the callback."""
    if not callable(fourth):
        return fourth, callback
    if callback is not None:
        raise TypeError("callback was given twice, by position and by name.")
    return -1, fourth


def check_callbacks(callback: object, error_callback: object) -> None:
    for name, value in ("callback", callback), ("error_callback", error_callback):
        if value is not None and not callable(value):
            raise ConfigError(
                f"{name}={value!r:.80} cannot be: give a function, without calling it."
            )


def call_item(
    args: Iterable[Any], kwds: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the item of an "apply" call."""
    if isinstance(args, str | bytes | Mapping) or not isinstance(args, Iterable):
        raise ConfigError("args must be a tuple. For one argument write args=(value,).")
    return tuple(args), dict(kwds or {})
