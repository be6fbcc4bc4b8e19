"""Tells without pickling that a function, and all that it names, is still what it was.

That works for code that reaches only a little plain data. Each place where a value can be replaced
is noted, and is unchanged for as long as it holds the very same object.
"""

import sys
from collections.abc import Collection, Iterable
from itertools import chain, repeat
from operator import is_
from types import BuiltinFunctionType, FunctionType, GenericAlias, ModuleType, UnionType
from typing import Any

from ...caller_state import references
from ...scheduler.resources import PlacementGroup, Resources
from ...values import origins, reducers

_MOST_VALUES = 200
"""Beyond that, pickling is about as quick."""
_IMMUTABLE = {type(None), bool, int, float, complex, str, bytes, range, Resources, PlacementGroup}
_OF_A_FUNCTION = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__", "__dict__"),
)
_OF_A_MODULE = "__name__", "__file__", "__package__", "__loader__"
_ABSENT = object()


class NotCheckableError(Exception):
    """Only its pickle would show a change."""


class IdentityCheck:
    def __init__(self, value: object) -> None:
        # Columns, so that `passes` runs no Python code for each place.
        self._owners: list[object] = []
        self._names: list[str] = []
        self._attributes: list[object] = []
        self._dicts: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._entries: list[object] = []
        self._collections: list[Collection[object]] = []
        self._lengths: list[int] = []
        self._elements: list[object] = []
        self._seen: set[object] = set()
        self._values = 0
        self._add([value], ())

    def passes(self) -> bool:
        attributes = map(getattr, self._owners, self._names, repeat(_ABSENT))
        entries = map(dict.get, self._dicts, self._keys, repeat(_ABSENT))
        try:
            return (
                all(map(is_, attributes, self._attributes))
                and all(map(is_, entries, self._entries))
                and list(map(len, self._collections)) == self._lengths
                and all(map(is_, chain.from_iterable(self._collections), self._elements))
            )
        except ValueError:  # A closure's variable has been deleted.
            return False

    def _add(self, values: Iterable[Any], words: tuple[str, ...]) -> None:
        """`words` are all that the code at hand can look up in a module."""
        for value in values:
            kind = type(value)
            if value is _ABSENT or kind in _IMMUTABLE:
                continue
            if (seen := (id(value), words if kind is ModuleType else ())) in self._seen:
                continue
            self._seen.add(seen)
            self._count(len(value) if kind in (tuple, list, dict) else 1)
            if kind is tuple:
                self._add(value, words)
            elif kind is list:
                self._add(self._elements_of(value), words)
            elif kind is dict:
                self._add(self._elements_of(value), words)
                self._add(self._elements_of(value.values()), words)
            elif kind is FunctionType:
                self._add_function(value)
            elif kind is ModuleType:
                self._add_module(value, words)
            elif kind is GenericAlias or kind is UnionType:  # As in annotations.
                self._add([getattr(value, "__origin__", None), value.__args__], words)
            elif not _is_installed(value):
                raise NotCheckableError

    def _add_function(self, function: FunctionType) -> None:
        namespace, names = function.__globals__, references.names_in(function.__code__)
        path = function.__qualname__
        if "." in path and "<locals>" not in path:
            raise NotCheckableError  # Whether it has its own name depends on a class.
        self._attribute(function, "__code__")
        held = [self._attribute(function, name) for name in _OF_A_FUNCTION]
        held += [self._attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
        home = getattr(self._entry(sys.modules, function.__module__), "__dict__", {})
        self._entry(home, path)
        if origins.is_users(namespace):
            self._note_origin(namespace)
            held += [self._entry(namespace, name) for name in names.globals]
            held += [self._entry(sys.modules, name) for name in references.imports_of(function)]
        elif home is not namespace or not reducers.has_own_name(function):
            raise NotCheckableError  # It travels with copies of its library's globals.
        self._add(held, names.words)

    def _add_module(self, module: ModuleType, words: tuple[str, ...]) -> None:
        namespace = vars(module)
        self._note_origin(namespace)
        if sys.modules.get(module.__name__) is not module:
            raise NotCheckableError  # It may travel with all that is in it.
        if origins.is_users(namespace):
            self._add([self._entry(namespace, word) for word in words], words)
        if self._entry(namespace, "__path__") is not _ABSENT:
            paths = [f"{module.__name__}.{word}" for word in words]
            self._add([self._entry(sys.modules, path) for path in paths], words)

    def _note_origin(self, namespace: origins.Namespace) -> None:
        for name in _OF_A_MODULE:
            self._entry(namespace, name)
        self._entry(sys.modules, namespace["__name__"])

    def _attribute(self, owner: object, name: str) -> Any:
        self._owners.append(owner)
        self._names.append(name)
        self._attributes.append(value := getattr(owner, name, _ABSENT))
        return value

    def _entry(self, holder: dict[str, Any], key: str) -> Any:
        if (id(holder), key) in self._seen:
            return holder.get(key, _ABSENT)
        self._seen.add((id(holder), key))
        self._dicts.append(holder)
        self._keys.append(key)
        self._entries.append(value := holder.get(key, _ABSENT))
        return value

    def _elements_of(self, collection: Collection[object]) -> list[object]:
        elements = list(collection)
        self._collections.append(collection)
        self._lengths.append(len(elements))
        self._elements += elements
        return elements

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > _MOST_VALUES:
            raise NotCheckableError


def _is_installed(value: Any) -> bool:
    """Whether it is a class or a native function that is pickled as a library's name for it."""
    if isinstance(value, type):
        is_users = origins.is_users(origins.namespace_of_class(value))
        return not is_users and (value is type(None) or reducers.has_own_name(value))
    return type(value) is BuiltinFunctionType and type(value.__self__) is ModuleType
