"""Reduces an item or a result to plain values for the record, which is read without unpickling."""

import dataclasses
import math
from collections import ChainMap, UserDict
from collections.abc import Iterable
from enum import Enum
from pathlib import PurePath
from types import FunctionType, MappingProxyType
from typing import Any

from ...base.model.call_style import CallStyle
from .labels import brief, cut_to_label, users_item

Summary = Any
"""A number, a text, a boolean, or a flat dict of these with keys such as "optimizer.lr".

A number that is not finite is a list such as ["nan"], as JSON has none. None stands for nothing.
"""

DESCRIBED_TASKS = 100_000
"""The record has the parameters and results of so many tasks of a call."""
HUGE = 1 << 256
"""Integers from this size on are not written out."""

_MOST_FIELDS = 500
_MOST_FIELDS_IN_CALL = 2_000_000
_LONGEST_SEQUENCE = 20
_DEEPEST = 6


class Summarizer:
    """Summarises the items of one call, or its results, at a bounded cost for the whole call."""

    def __init__(self, is_wanted: bool) -> None:
        self._below = DESCRIBED_TASKS if is_wanted else 0
        self._fields_left = _MOST_FIELDS_IN_CALL

    def of(self, index: int, value: Any, is_small: bool) -> Summary:
        """Return a value's summary, and never raise. `is_small` says that its pickle is."""
        if index >= self._below or value is None:
            return None
        if type(value) in (int, float) and -HUGE < value < HUGE:
            return value
        if self._fields_left <= 0:
            return "<left out>"
        fields: dict[str, Summary] = {}
        _add_fields(fields, "", value, is_small, 0)
        self._fields_left -= len(fields)
        return fields.get("", fields) if len(fields) == 1 else fields


def named_arguments(value: Any, style: CallStyle, function: object) -> Any:
    """Return a task's item or its only argument, or else its arguments by name or position."""
    if style == "item" or style == "pair":
        return users_item(value, style)
    args, keywords = value if style == "apply" else (value, {})
    if not isinstance(args, tuple | list) or len(args) > _LONGEST_SEQUENCE:
        return args
    if len(args) == 1 and not keywords:
        return args[0]
    names: tuple[object, ...] = ()
    if type(function) is FunctionType:  # inspect.signature would take as long as a short task.
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
    names += tuple(range(len(names), len(args)))
    return {**dict(zip(names, args, strict=False)), **keywords} or None


def _add_fields(
    fields: dict[str, Summary], name: str, value: Any, is_small: bool, depth: int
) -> None:
    try:
        if type(value) in (int, float, str, bool) or not (members := _members(value, depth)):
            fields[name] = _plain(value, is_small)
            return
        for key, member in members:
            if len(fields) >= _MOST_FIELDS:
                return
            text = cut_to_label(key if type(key) is str else brief(key, is_small))
            _add_fields(fields, f"{name}.{text}" if name else text, member, is_small, depth + 1)
    except Exception:  # Its class is the user's, and may raise anything.
        fields[name] = f"<{type(value).__name__}>"


def _members(value: Any, depth: int) -> Iterable[tuple[object, object]] | None:
    """Return the named parts of a value that looks like a configuration or a set of scores."""
    kind = type(value)
    if depth >= _DEEPEST:
        return None
    # Not every Mapping, since some read their values from files.
    if isinstance(value, dict | UserDict | ChainMap | MappingProxyType):
        return list(value.items()) if len(value) <= _MOST_FIELDS else None
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return list(zip(kind._fields, value, strict=True))
    if kind is tuple or kind is list:  # Further down, one such as [64, 64] reads best as a text.
        return list(enumerate(value)) if not depth and len(value) <= _LONGEST_SEQUENCE else None
    if dataclasses.is_dataclass(kind):
        return [(f.name, getattr(value, f.name)) for f in dataclasses.fields(kind) if f.repr]
    if hasattr(kind, "items_ex"):  # Hydra's. Resolving its ${...} would run code, or read secrets.
        return list(value.items_ex(resolve=False))
    if hasattr(kind, "model_fields"):  # Pydantic's.
        return list(value.__repr_args__())
    has_repr = kind.__repr__ is not object.__repr__  # type: ignore[comparison-overlap]
    if kind.__name__.endswith("Namespace") or not (has_repr or callable(value)):
        return [pair for pair in getattr(value, "__dict__", {}).items() if pair[0][0] != "_"]
    return None


def _plain(value: Any, is_small: bool) -> Summary:
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and math.prod(shape) == 1 and hasattr(value, "item"):
        value = value.item()
    elif isinstance(value, PurePath | Enum):
        value = str(value.name if isinstance(value, Enum) else value)
    kind = type(value)
    if kind is float:
        return value if math.isfinite(value) else [str(value)]
    if value is None or kind is bool or (kind is int and -HUGE < value < HUGE):
        return value
    return cut_to_label(value if kind is str else brief(value, is_small))
