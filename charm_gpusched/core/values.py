"""Checks for the values of options and settings. Each takes a value and its name."""

import math
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from .errors import ConfigError

T = TypeVar("T")
Check = Callable[[object, str], T]


def number(value: object, name: str) -> float:
    """A finite number, zero or more."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ConfigError(f"{name}={value!r} is not a number.")
    if not 0 <= float(value) < math.inf:
        raise ConfigError(f"{name}={value!r} cannot be: give a finite number, zero or more.")
    return float(value)


def positive(value: object, name: str) -> float:
    if not (amount := number(value, name)):
        raise ConfigError(f"{name}={value!r} cannot be: give a number above zero.")
    return amount


def count(value: object, name: str) -> int:
    if not (amount := number(value, name)).is_integer():
        raise ConfigError(f"{name}={value!r} cannot be: give a whole number.")
    return int(amount)


def positive_count(value: object, name: str) -> int:
    positive(value, name)
    return count(value, name)


def flag(value: object, name: str) -> bool:
    if value not in (True, False):
        raise ConfigError(f"{name}={value!r} cannot be: give true or false.")
    return bool(value)


def directory(value: object, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ConfigError(f"{name}={value!r} cannot be: give a directory's path.")
    return Path(value)


def optional(check: Check[T]) -> Check[T | None]:
    return lambda value, name: None if value is None else check(value, name)
