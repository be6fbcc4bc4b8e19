"""`read_checkpoint`, which needs no pool."""

import os
from collections.abc import Callable, Iterable
from typing import Any, overload

from ..base.errors import CheckpointError
from ..base.notices import say
from ..base.text import printable
from ..values.serialize import unpack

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
    """The results saved so far: a list, or with `items` a dict from an item's index to its result.

    Where the directory holds several calls, `function` (or its name) and `version` choose one.
    """
    # A runner imports this file with any script that says `import *`.
    from ..base.settings.loading import load_settings
    from .saved import saved_results

    trusted, results = load_settings()[0].trusted_folders, {}
    for index, packed in saved_results(directory, items, function, version, trusted, say):
        try:
            results[index] = unpack(packed)
        except Exception as error:
            raise CheckpointError(
                printable(f"A result in {os.fspath(directory)} cannot be loaded: {error!r}. ")
                + "Its classes must be found here under the names that they had. Import those of "
                "the run's script into this one, as in `from app import Result`."
            ) from error
    return list(results.values()) if items is None else results
