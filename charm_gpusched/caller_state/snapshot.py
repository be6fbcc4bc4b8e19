"""Defines what a call brings along of its caller's state, as that was at the submission."""

from typing import NamedTuple

from ..values.blobs import BlobId
from ..values.origins import Origin


class GlobalName(NamedTuple):
    """Names a global, or an attribute of a global class, in any process."""

    origin: Origin
    path: str
    """A global's name, or that of a class and its attribute, with a dot between."""

    def __str__(self) -> str:
        module = self.origin.module
        return self.path if module == "__main__" else f"{module}.{self.path}"


class GlobalValues(NamedTuple):
    """One global, or several that hold the same objects and so must be pickled together."""

    names: tuple[GlobalName, ...]
    checksum: bytes
    own_checksums: tuple[bytes, ...]
    """The checksum of each global pickled alone, which does not depend on its group."""
    data: bytes | BlobId
    """The packed value, or tuple of values if there are several."""
    unless_equal: bool = False
    """True if the runner keeps its own imported value when that has the same checksum."""


class Snapshot(NamedTuple):
    """All that a runner needs to look like the caller, for one job or one item."""

    values: tuple[GlobalValues, ...] = ()
    runner_keeps_own: tuple[tuple[GlobalName, bytes | None], ...] = ()
    """The globals for which runners use their own, each with the caller's `plain_digest`."""
    surroundings: bytes | None = None
    is_strict: bool = False
    """True if a value that cannot be loaded is an error, as the runner has none of its own."""
    caches: tuple[tuple[GlobalName, bytes], ...] = ()
    """The functions under `functools.cache`, each with a checksum of the globals that it reads."""
    assigned: frozenset[GlobalName] = frozenset()
    """The globals that the code assigns."""
