"""Refuses a writable memmap on NFS, where tasks on several hosts would undo each other's writes."""

import functools
import os
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from ..base.errors import SerializationError
from ..base.text import printable

Mount = tuple[str, str]
"""A mount point and the type of its file system."""


def refuse_if_on_nfs(memmaps: Iterable[Any]) -> None:
    """Raise if one of these memmaps, which tasks on several nodes may get, is writable on NFS."""
    for array in memmaps:
        if array.flags.writeable and _is_on_nfs(path := os.fspath(array.filename)):
            raise SerializationError(
                f"Tasks can reach a writable memmap of {printable(path)}, which is on NFS, and "
                "this pool may run them on several hosts. NFS writes whole pages, so they would "
                'overwrite each other\'s rows. If tasks only read it, open it with mode="r". '
                "Otherwise return the rows, and write them in the caller."
            )


def lies_on_nfs(path: str, mounts: Iterable[Mount]) -> bool:
    """Go by the deepest mount that holds the path. Of several at one point, the last is on top."""
    kinds = {PurePath(point): kind for point, kind in mounts}
    holders = (kinds[each] for each in (PurePath(path), *PurePath(path).parents) if each in kinds)
    return next(holders, None) in ("nfs", "nfs4")


@functools.lru_cache(1024)  # Each of a map's items may be a slice of the same file.
def _is_on_nfs(path: str) -> bool:
    import psutil  # Most programs never get here, and would start later.

    mounts = [(each.mountpoint, each.fstype) for each in psutil.disk_partitions(all=True)]
    return lies_on_nfs(os.path.realpath(path), mounts)
