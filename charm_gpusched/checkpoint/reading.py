"""Defines `read_checkpoint`, which gives saved results to any process, without a pool."""

import os
from collections.abc import Callable, Iterable
from typing import Any, overload

Directory = str | os.PathLike[str]
Function = Callable[..., Any] | str | None
Label = str | int | None


@overload
def read_checkpoint(
    directory: Directory, items: None = None, function: Function = None, *, version: Label = None
) -> list[Any]: ...
@overload
def read_checkpoint(
    directory: Directory, items: Iterable[Any], function: Function = None, *, version: Label = None
) -> dict[int, Any]: ...
def read_checkpoint(
    directory: Directory,
    items: Iterable[Any] | None = None,
    function: Function = None,
    *,
    version: Label = None,
) -> list[Any] | dict[int, Any]:
    """Return the results saved so far: a list, or with `items` a dict from index to result.

    Where the directory holds several calls, `function` (or its name) and `version` choose one.
    """
    from .saved import saved_results  # Late, as runners import this module for `import *`.

    results = dict(saved_results(directory, items, function, version))
    return list(results.values()) if items is None else results
