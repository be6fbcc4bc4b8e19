"""Identifies a call by everything, apart from the item, that decides a result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any

from ..base.errors import CheckpointError
from ..base.program.callables import cell_contents, innermost
from ..base.text import printable
from ..values.identity.definitions import class_parts
from ..values.identity.fingerprint import code_digests, digest

SOURCE = "source"
BOUND = "bound arguments"
WAY_OF_CALLING = "way of taking items (map or starmap)"


@dataclass(frozen=True)
class Signature:
    """A call's function name, and the digests or the label that choose its folder."""

    name: str
    parts: dict[str, str]
    """A digest of each thing that may change, keyed by the words that a message uses for it."""
    label: str | None
    """The user's `checkpoint_version`, which stands in for the digests."""
    former: Sequence["Signature"] = ()
    """The signatures that earlier releases gave the call, if it holds any of our own code."""

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        initializer: Callable[..., Any] | None,
        initargs: Sequence[object],
        label: object,
        star: bool,
    ) -> "Signature":
        inner = innermost(function)
        name = printable(str(getattr(inner, "__name__", type(inner).__name__)))
        label = None if label is None else str(label)
        source, bound, cells = _take_apart(function)
        values = {
            SOURCE: source,
            BOUND: bound,
            "initializer": initializer,
            "initargs": tuple(initargs),
            WAY_OF_CALLING: bool(star),
        }
        digests = {}
        for part, value in values.items():
            try:
                digests[part] = code_digests(value, cells if part == SOURCE else ())
            except CheckpointError as error:
                if label is None:
                    raise CheckpointError(
                        f"{error} Or vouch for the {part} of {name} yourself, with a label such "
                        'as checkpoint_version="1".'
                    ) from error
        # A part with only one digest has had it in every release.
        current, *former = (
            {part: each[release if len(each) > 1 else 0] for part, each in digests.items()}
            for release in range(max(map(len, digests.values())))
        )
        return cls(name, current, label, [cls(name, parts, label) for parts in former])

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.parts).hex()[:16]

    @property
    def version(self) -> str:
        return self.fingerprint if self.label is None else self.label


def _take_apart(function: Any) -> tuple[list[object], list[object], list[CellType]]:
    """Return a callable's code, the values bound to it, and the closure cells that hold those."""
    source: list[object] = []
    bound: list[object] = []
    while type(function) in (functools.partial, MethodType):
        if isinstance(function, MethodType):
            source.append(class_parts(type(function.__self__)))
            bound.append(function.__self__)
            function = function.__func__
        else:
            bound.append((function.args, function.keywords))
            function = function.func
    if not isinstance(innermost(function), FunctionType | type):
        # An object that is called. Its methods count even if it comes from an installed package.
        return [*source, class_parts(type(function))], [*bound, function], []
    closure = getattr(function, "__closure__", None) or ()
    cells = [cell for cell in closure if not any(map(callable, cell_contents(cell)))]
    return [*source, function], [*bound, *map(cell_contents, cells)], cells
