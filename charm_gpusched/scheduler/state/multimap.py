"""An index that groups values by a key, with every operation in constant time."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V", bound=Hashable)


class MultiMap(Generic[K, V]):
    """Keys and values stay in the order of their arrival, which keeps decisions reproducible.

    A key is removed with its last value. OrderedDict finds its first entry at once, where a dict
    walks past all that were deleted.
    """

    def __init__(self) -> None:
        self._groups: OrderedDict[K, OrderedDict[V, None]] = OrderedDict()

    def __getitem__(self, key: K) -> dict[V, None]:
        return self._groups.get(key) or {}

    def __iter__(self) -> Iterator[K]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def add(self, key: K, value: V) -> None:
        if key not in self._groups:
            self._groups[key] = OrderedDict()
        self._groups[key][value] = None

    def discard(self, key: K, value: V) -> None:
        group = self._groups.get(key)
        if group and value in group:
            del group[value]
            if not group:
                del self._groups[key]

    def first(self, key: K) -> V:
        return next(iter(self._groups[key]))

    def move_to_end(self, key: K) -> None:
        if key in self._groups:
            self._groups.move_to_end(key)
