"""Finds the objects that a function or an item shares with the globals of its call."""

import functools
from collections.abc import Container, Mapping
from typing import Any

from ...values.checksum import checksum
from .groups import groups_of
from .pickling import GlobalsPickler, Link
from .probing import lacks
from .search import Search

_MOST_PROBES = 4
"""For a call with more items, one list of all objects costs less than a probe for each."""


class GlobalObjects:
    """The objects in one snapshot's globals, by id. Most calls share none, and pay for no more."""

    def __init__(self, search: Search, sent: frozenset[bytes]) -> None:
        """`sent` holds the keys of the snapshot's groups."""
        self._search, self._sent = search, sent
        self._states: dict[int, bytes] = {}
        self._lookups = 0

    def links_to(self, objects: Mapping[int, object], may_have_changed: bool) -> dict[int, Link]:
        """Return a link for each of these objects that is in the globals.

        If the caller has changed one since the snapshot, return none: a copy then has its value.
        """
        self._lookups += 1
        search, is_early = self._search, self._lookups <= _MOST_PROBES
        if is_early and lacks(search.pickler, search.stream_size, objects.values()):
            return {}
        if not (shared := objects.keys() & self._met.keys()):
            return {}
        if may_have_changed and not self._states:
            vars(self).pop("_places", None)
            self._states = {identity: self._state_of(identity) for identity in self._places}
        shared &= self._places.keys()
        if self._states and any(self._state_of(each) != self._states[each] for each in shared):
            return {}
        return {identity: self._places[identity][0] for identity in shared}

    @functools.cached_property
    def _met(self) -> dict[int, Any]:
        return dict(self._search.pickler.memo.copy())

    @functools.cached_property
    def _places(self) -> dict[int, tuple[Link, Any]]:
        """The link to each object in the globals, if its group is still as it was sent."""
        return {
            identity: ((each.group.key, place), value)
            for each in groups_of(self._search.references)
            if each.group.key in self._sent
            for identity, (place, value) in each.pickled.objects.items()
        }

    def _state_of(self, identity: int) -> bytes:
        """Return a checksum of one object, without the others inside it."""
        pickler = _ShallowPickler()
        pickler.own, pickler.others = identity, self._places
        stream, buffers = pickler.dump_apart(self._places[identity][1])
        return checksum([*stream, *(each.raw() for each in buffers)])


class _ShallowPickler(GlobalsPickler):
    own: int
    others: Container[int]

    def persistent_id(self, value: object) -> str | None:
        return str(id(value)) if id(value) != self.own and id(value) in self.others else None
