"""Finds the values that must be pickled together."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def connected(members: Iterable[T], pairs: Iterable[tuple[T, T]]) -> list[list[T]]:
    """Split the members into the smallest lists that keep each pair together, in their order."""
    sets = {each: {each} for each in members}
    for pair in pairs:
        smaller, larger = sorted((sets[each] for each in pair), key=len)
        if smaller is not larger:
            larger |= smaller
            sets |= dict.fromkeys(smaller, larger)
    lists: dict[int, list[T]] = {}
    for each, joined in sets.items():
        lists.setdefault(id(joined), []).append(each)
    return list(lists.values())
