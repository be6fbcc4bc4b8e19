"""An index that groups values by a key, with every operation in constant time."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V", bound=Hashable)


class MultiMap(OrderedDict[K, OrderedDict[V, None]]):
    """Keys and values stay in the order of their arrival, which keeps decisions reproducible.

    A key is removed with its last value. OrderedDict finds its first entry at once, where a dict
    walks past all that were deleted.
    """

    def __missing__(self, key: K) -> OrderedDict[V, None]:
        return OrderedDict()

    def add(self, key: K, value: V) -> None:
        self.setdefault(key, OrderedDict())[value] = None

    def discard(self, key: K, value: V) -> None:
        group = self.get(key)
        if group and value in group:
            del group[value]
            if not group:
                del self[key]

    def first(self, key: K) -> V:
        return next(iter(self[key]))
