"""What a call brings along of its caller's state, as it was at the submission."""

import dataclasses
import datetime
import enum
import hashlib
import sys
import zlib
from collections.abc import Iterable
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..values.blobs import BlobId, Buffer
from ..values.origins import Origin

_CHUNK = 1 << 20
_PLAIN_SCALARS = (
    *(type(None), bool, int, float, complex, str, bytes, range),
    *(PurePath, datetime.date, datetime.time, datetime.timedelta),
)


class GlobalName(NamedTuple):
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
    """Of each by itself, which stay the same whatever it is pickled with."""
    data: bytes | BlobId
    """The one value, or a tuple of the several."""
    unless_equal: bool = False
    """The runner has imported values of its own, which stay if they have the same checksum."""


class LoggerState(NamedTuple):
    name: str
    level: int
    propagate: bool
    handlers: tuple[str, ...]
    """The names of their classes."""


class Surroundings(NamedTuple):
    """What is None or empty stays as the runner has it."""

    directory: str | None = None
    path: tuple[str, ...] | None = None
    argv: tuple[str, ...] | None = None
    script: str = ""
    variables: tuple[tuple[str, str | None], ...] = ()
    """None is for one that was removed."""
    switches: tuple[tuple[str, Any], ...] = ()
    """By library: see switches.py."""
    loggers: tuple[LoggerState, ...] = ()
    disabled_level: int = 0


class Snapshot(NamedTuple):
    values: tuple[GlobalValues, ...] = ()
    left: tuple[tuple[GlobalName, bytes | None], ...] = ()
    """The globals for which runners use their own, each with the caller's `plain_checksum`."""
    surroundings: Surroundings = Surroundings()
    is_strict: bool = False
    """Whether a value that cannot be loaded is an error, as the runner has none of its own."""
    caches: tuple[tuple[GlobalName, bytes], ...] = ()
    """The functions under `functools.cache`, each with a checksum of the globals that it reads."""
    assigned: frozenset[GlobalName] = frozenset()
    """The globals that the code assigns."""


def checksum(parts: Iterable[Buffer]) -> bytes:
    """To notice changes, at every call. CRC-32 is the fastest that the standard library has."""
    digest = hashlib.sha256()
    for part in parts:
        if len(part) < 4096:
            digest.update(part)
            continue
        view = memoryview(part)
        for at in range(0, len(view), _CHUNK):
            digest.update(b"%d," % zlib.crc32(view[at : at + _CHUNK]))
    return digest.digest()[:16]


def plain_checksum(value: object) -> bytes | None:
    """The same in every process for equal plain data, and None for anything else."""
    try:
        return checksum([_as_text(value).encode(errors="surrogatepass")])
    except (TypeError, ValueError, AttributeError, RuntimeError):
        return None


def _as_text(value: Any) -> str:
    if isinstance(value, _PLAIN_SCALARS):
        return repr(value)
    if isinstance(value, enum.Enum):
        return str(value.name)
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_text, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(_as_text, value)))}}}"
    if isinstance(value, dict):
        return f"{{{','.join(sorted(map(_as_text, value.items())))}}}"
    argparse = sys.modules.get("argparse")
    if isinstance(value, SimpleNamespace) or (argparse and isinstance(value, argparse.Namespace)):
        return _as_text(vars(value))
    if dataclasses.is_dataclass(type(value)):
        return _as_text([getattr(value, field.name) for field in dataclasses.fields(value)])
    numpy = sys.modules.get("numpy")
    is_array = numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic))
    if is_array and value.dtype.kind in "biufcSUmM" and not is_mapped_read_only(value):
        return f"{value.dtype}{value.shape}{checksum([memoryview(value.ravel().view('u1'))])!r}"
    raise TypeError("it is not plain data")


def is_mapped_read_only(value: Any) -> bool:
    """Whether it is an array over a file, which may be far too large to read through."""
    numpy = sys.modules.get("numpy")
    while numpy and isinstance(value, numpy.ndarray):
        if isinstance(value, numpy.memmap):
            return bool(value.mode == "r")
        value = value.base
    return False
