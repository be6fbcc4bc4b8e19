"""Recognises values that can be compared between processes, and those that cannot change."""

import dataclasses
import datetime
import enum
import sys
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

from ..base.errors import CheckpointError
from ..values.identity.fingerprint import digest

_IMMUTABLE = type(None), bool, int, float, complex, str, bytes
_PLAIN_SCALARS = (
    *(*_IMMUTABLE, range, enum.Enum, PurePath),
    *(datetime.date, datetime.time, datetime.timedelta),
)


def plain_digest(value: object) -> bytes | None:
    """Return the digest of plain data, or None for anything else."""
    try:
        return digest(value) if is_plain(value) else None
    except CheckpointError:
        return None


def is_plain(value: object) -> bool:
    """Return whether the value is only numbers, text, paths and arrays in ordinary containers."""
    try:
        return _is_plain(value)
    except (AttributeError, RuntimeError):  # A field is unset, or a container holds itself.
        return False


def _is_plain(value: Any) -> bool:
    if isinstance(value, _PLAIN_SCALARS):
        return True
    if isinstance(value, list | tuple | set | frozenset | dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    argparse = sys.modules.get("argparse")
    if isinstance(value, SimpleNamespace) or (argparse and isinstance(value, argparse.Namespace)):
        return _is_plain(vars(value))
    if dataclasses.is_dataclass(type(value)):
        return all(_is_plain(getattr(value, field.name)) for field in dataclasses.fields(value))
    numpy = sys.modules.get("numpy")
    is_array = numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic))
    return bool(is_array) and value.dtype.kind in "biufcSUmM" and not _is_mapped_read_only(value)


def is_constant(value: Any) -> bool:
    """Return whether the value's pickle cannot change, so that it need not be read at each call."""
    if type(value) in _IMMUTABLE or isinstance(value, ModuleType):
        return True
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    if not isinstance(value, array) or value.flags.writeable or value.dtype.hasobject:
        return False
    return value.base is None or _is_mapped_read_only(value)


def _is_mapped_read_only(value: Any) -> bool:
    """Return whether it is an array over a file, which may be far too large to read through."""
    numpy = sys.modules["numpy"]
    while isinstance(value, numpy.ndarray):
        if isinstance(value, numpy.memmap):
            return bool(value.mode == "r")
        value = value.base
    return False
