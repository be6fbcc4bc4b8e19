"""Checks the values of options and settings.

A check takes a value and its name. It returns the value in its proper type, or raises ConfigError.
"""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ..errors import ConfigError

T = TypeVar("T")
Check = Callable[[object, str], T]

_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True)
_FLAGS |= dict.fromkeys(("false", "no", "off", "0"), False)


def declare(default: T, check: Check[Any], from_text: Callable[[str], object] = str) -> T:
    """Make the dataclass field of an option or a setting.

    `from_text` converts the text of a file or a variable. It returns text that it cannot read
    as it is, for the check to refuse.
    """
    return dataclasses.field(default=default, metadata={"check": check, "from_text": from_text})


def number_from_text(text: str, units: Mapping[str, int] | None = None) -> object:
    word = text.strip().lower()
    if word in ("none", "unlimited", "auto"):
        return None
    match = re.fullmatch(r"([-+]?(?:\d+\.?\d*|\.\d+))\s*(\D*)", word)
    scale = {"": 1, **(units or {})}.get(match[2]) if match else None
    return float(match[1]) * scale if match and scale else text


def seconds_from_text(text: str) -> object:
    return number_from_text(text, {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600})


def flag_from_text(text: str) -> object:
    return _FLAGS.get(text.strip().lower(), text)


def number(value: object, name: str) -> float:
    """Accept a finite number, zero or more."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ConfigError(f"{name}={value!r} is not a number.")
    is_huge = isinstance(value, int) and value.bit_length() > 1000  # float() would raise.
    if is_huge or not 0 <= float(value) < math.inf:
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


def priority(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or abs(int(value)) > 1e18:
        raise ConfigError(
            f"{name}={value!r:.80} cannot be: give a whole number, such as 1 or -1, of up to 18 "
            "digits. Higher goes first."
        )
    return int(value)


def positive_count(value: object, name: str) -> int:
    positive(value, name)
    return count(value, name)


def flag(value: object, name: str) -> bool:
    if value not in (True, False):
        raise ConfigError(f"{name}={value!r} cannot be: give true or false.")
    return bool(value)


def directory(value: object, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise ConfigError(f"{name}={value!r} cannot be: give a directory's path.")
    return Path(value)


def optional(check: Check[T]) -> Check[T | None]:
    return lambda value, name: None if value is None else check(value, name)
