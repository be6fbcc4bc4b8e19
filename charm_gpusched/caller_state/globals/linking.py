"""Finds the objects that a function or an item shares with what its call has pickled before."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Set
from typing import Any

from ...values.checksum import checksum
from ...values.serialize import Packed, parts_of
from .groups import groups_of
from .pickling import FUNCTION, CallPickler, GlobalsPickler, Link, LinkingPickler
from .probing import lacks
from .search import Search

_MOST_PROBES = 4
"""For a call with more items, one list of all objects costs less than a probe for each."""

_Places = dict[int, tuple[Link, Any]]
"""Objects by their ids, each with the link to it."""


class _SentObjects(ABC):
    """The objects in some pickles. Most calls share none of them, and pay for no more."""

    def __init__(self) -> None:
        self._places: _Places | None = None
        self._states: dict[int, bytes] | None = None

    def links_to(
        self, objects: Mapping[int, object], may_have_changed: bool
    ) -> dict[int, Link] | None:
        """Return a link for each of these objects that was sent, or None if one has changed."""
        if not (shared := self._among(objects)):
            return {}
        is_first_check = may_have_changed and self._states is None
        if self._places is None or is_first_check:
            self._places = self._unchanged()
        places = self._places
        if is_first_check:
            self._states = {each: _state_of(each, places) for each in places}
        if (states := self._states) is not None and any(
            each not in states or _state_of(each, places) != states[each] for each in shared
        ):
            return None
        return {each: places[each][0] for each in shared & places.keys()}

    @abstractmethod
    def _among(self, objects: Mapping[int, object]) -> Set[int]:
        """Return the ids of those of the objects that the pickles may hold."""

    @abstractmethod
    def _unchanged(self) -> _Places:
        """Return the objects of those pickles that would still come out as they were sent."""


class GlobalObjects(_SentObjects):
    """The objects in one snapshot's globals."""

    def __init__(self, search: Search, sent: frozenset[bytes]) -> None:
        """`sent` holds the keys of the snapshot's groups."""
        super().__init__()
        self._search, self._sent = search, sent
        self._lookups = 0
        self._met: dict[CallPickler, dict[int, Any]] = {}

    def _among(self, objects: Mapping[int, object]) -> Set[int]:
        self._lookups += 1
        shared, is_early = set[int](), self._lookups <= _MOST_PROBES
        for pickler, size in self._search.picklers:
            if not (is_early and lacks(pickler, size, objects.values())):
                if pickler not in self._met:
                    self._met[pickler] = pickler.memo.copy()
                shared |= objects.keys() & self._met[pickler].keys()
        return shared

    def _unchanged(self) -> _Places:
        return {
            identity: ((each.group.key, place), value)
            for each in groups_of(self._search.references)
            if each.group.key in self._sent
            for identity, (place, value) in each.pickled.objects.items()
        }


class FunctionObjects(_SentObjects):
    """The objects that are bound to a call's function."""

    def __init__(self, function: object, packed: bytes | Packed, pickler: CallPickler) -> None:
        super().__init__()
        self._function, self._packed, self._pickler = function, packed, pickler
        self._checksum: bytes | None = None

    def remember(self) -> None:
        """Call this before the objects can change, as a large pickle shares their memory."""
        self._checksum = checksum(parts_of(self._packed)) if self._met else None

    def _among(self, objects: Mapping[int, object]) -> Set[int]:
        return objects.keys() & self._met.keys()

    @functools.cached_property
    def _met(self) -> dict[int, tuple[int, Any]]:
        return self._pickler.objects()

    def _unchanged(self) -> _Places:
        if self._checksum:
            again = LinkingPickler()
            again.links = getattr(self._pickler, "links", {})
            if checksum(parts_of(again.pack(self._function))) != self._checksum:
                return {}
        return {key: ((FUNCTION, place), value) for key, (place, value) in self._met.items()}


def _state_of(identity: int, places: _Places) -> bytes:
    """Return a checksum of one object, without the others inside it."""
    pickler = _ShallowPickler()
    pickler.own, pickler.others = identity, places
    stream, buffers = pickler.dump_apart(places[identity][1])
    return checksum([*stream, *(each.raw() for each in buffers)])


class _ShallowPickler(GlobalsPickler):
    own: int
    others: Container[int]

    def persistent_id(self, value: object) -> str | None:
        return str(id(value)) if id(value) != self.own and id(value) in self.others else None
