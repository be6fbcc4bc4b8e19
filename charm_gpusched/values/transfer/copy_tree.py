"""Decides from whom each host copies a value, so that its owner sends it only once."""

from collections import deque
from collections.abc import Container

FAN_OUT = 2
"""The number of PEs to which each copy is passed on."""


class CopyTree:
    """Arranges the PEs that want one value in a tree. The first to ask copies from the owner.

    A source has always asked earlier than those that it serves, so none waits for itself.
    """

    def __init__(self) -> None:
        self._asked: set[int] = set()
        self._vacancies: deque[int] = deque()
        """Each PE once for every further copy that it may pass on, nearest to the owner first."""

    def source_for(self, pe: int, can_pass_on: bool, lost: Container[int]) -> int | None:
        """Return the PE from which `pe` is to copy, or None for the owner."""
        if pe in self._asked:
            return None  # Its source has failed, and any other could be below it.
        self._asked.add(pe)
        while self._vacancies and self._vacancies[0] in lost:
            self._vacancies.popleft()
        source = self._vacancies.popleft() if self._vacancies else None
        if can_pass_on:
            self._vacancies += [pe] * FAN_OUT
        return source
