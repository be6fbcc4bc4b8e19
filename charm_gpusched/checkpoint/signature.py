"""Identifies a call by everything, apart from the item, that decides a result."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import CellType, FunctionType, MethodType
from typing import Any

from ..base.errors import CheckpointError
from ..base.program.callables import cell_contents, innermost
from ..base.text import printable
from ..values.identity.definitions import class_parts
from ..values.identity.fields import fields_of_local, parameter_of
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
    """The signatures that the call may have in a directory of format 1."""

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        initializer: Callable[..., Any] | None,
        initargs: Sequence[object],
        label: object,
        star: bool,
        is_format_1: bool,
    ) -> "Signature":
        inner = innermost(function)
        name = printable(str(getattr(inner, "__name__", type(inner).__name__)))
        label = None if label is None else str(label)

        def signatures(narrow: _Narrower) -> Iterator[Signature]:
            source, bound, cells = _take_apart(function, narrow)
            values = {
                SOURCE: source,
                BOUND: bound,
                "initializer": initializer,
                "initargs": tuple(narrow.arguments(initializer, enumerate(initargs)).values()),
                WAY_OF_CALLING: bool(star),
            }
            digests = {}
            for part, value in (values | narrow.fields).items():
                try:
                    ignored = cells if part == SOURCE else ()
                    digests[part] = code_digests(value, ignored, is_format_1=not narrow.is_on)
                except CheckpointError as error:
                    if label is None and narrow.is_on:
                        raise CheckpointError(
                            f"{error} Or vouch for the {part} of {name} yourself, with a label "
                            'such as checkpoint_version="1".'
                        ) from error
            # A part with only one digest has had it in every release.
            for release in range(max(map(len, digests.values()))):
                parts = {part: each[min(release, len(each) - 1)] for part, each in digests.items()}
                yield cls(name, parts, label)

        current = next(signatures(_Narrower(is_on=True)))
        return replace(current, former=[*signatures(_Narrower(False))]) if is_format_1 else current

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.parts).hex()[:16]

    @property
    def version(self) -> str:
        return self.fingerprint if self.label is None else self.label


class _Narrower:
    """Replaces an object that is bound to a function by the fields that the function reads."""

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self.fields: dict[str, object] = {}
        """Those fields once more, each under the words for it, so that an error can name one."""

    def variable(self, function: object, name: str | None, value: object) -> object:
        if not (self.is_on and name and type(function) is FunctionType):
            return value
        if (fields := fields_of_local(value, name, function)) is None:
            return value
        self.fields |= {f"field {name}{field}": each for field, each in fields.items()}
        return "fields", fields

    def arguments(self, function: Any, given: Iterable[tuple[Any, object]]) -> dict[Any, object]:
        """Narrow the arguments of a call, each given with its position or keyword."""
        return {
            key: self.variable(function, parameter_of(function, key), value) for key, value in given
        }


def _take_apart(function: Any, narrow: _Narrower) -> tuple[list[Any], list[Any], list[CellType]]:
    """Return a callable's code, the values bound to it, and the closure cells that hold those."""
    source: list[object] = []
    bound: list[object] = []
    while type(function) in (functools.partial, MethodType):
        if isinstance(function, MethodType):
            source.append(class_parts(type(function.__self__)))
            bound.append(function.__self__)
            function = function.__func__
        else:
            args = narrow.arguments(function.func, enumerate(function.args))
            keywords = narrow.arguments(function.func, function.keywords.items())
            bound.append((tuple(args.values()), keywords))
            function = function.func
    if not isinstance(innermost(function), FunctionType | type):
        # An object that is called. Its methods count even if it comes from an installed package.
        return [*source, class_parts(type(function))], [*bound, function], []
    cells = []
    for number, cell in enumerate(getattr(function, "__closure__", None) or ()):
        if not any(map(callable, held := cell_contents(cell))):
            name = function.__code__.co_freevars[number]
            bound.append(tuple(narrow.variable(function, name, value) for value in held))
            cells.append(cell)
    return [*source, function], bound, cells
