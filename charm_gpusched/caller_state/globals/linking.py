"""Finds the objects that a function or an item shares with what its call has pickled before."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from typing import Any

from ...values.checksum import checksum
from ...values.serialize import Packed, parts_of
from .groups import Reading, groups_of
from .memos import all_met, met_among
from .pickling import FUNCTION, CallPickler, GlobalsPickler, Link, LinkingPickler

_MOST_PROBES = 4
"""For a call with more items, one list of all objects costs less than a probe for each."""

_Places = dict[int, tuple[Link, Any]]
"""Objects by their ids, each with the link to it."""


class _SentObjects(ABC):
    """The objects in some pickles. Most calls share none of them, and pay for no more."""

    def __init__(self, pickler: CallPickler) -> None:
        self._pickler, self._lookups = pickler, 0
        self._places: _Places | None = None
        self._states: dict[int, bytes] | None = None

    def links_to(
        self, objects: Mapping[int, object], may_have_changed: bool
    ) -> dict[int, Link] | None:
        """Return a link for each of these objects that was sent, or None if one has changed."""
        self._lookups += 1
        is_early = self._lookups <= _MOST_PROBES
        shared = met_among(self._pickler, objects) if is_early else objects.keys() & self._ids
        if not shared:
            return {}
        is_first_check = may_have_changed and self._states is None
        if self._places is None or is_first_check:
            self._places = self._unchanged(may_have_changed)
        places = self._places
        if is_first_check:
            self._states = {each: _state_of(each, places) for each in places}
        if (states := self._states) is not None and any(
            each not in states or _state_of(each, places) != states[each] for each in shared
        ):
            return None
        return {each: places[each][0] for each in shared & places.keys()}

    @functools.cached_property
    def _ids(self) -> set[int]:
        return set(map(id, all_met(self._pickler)))

    @abstractmethod
    def _unchanged(self, may_have_changed: bool) -> _Places:
        """Return the objects of those pickles that would still come out as they were sent."""


class GlobalObjects(_SentObjects):
    """The objects in some of a snapshot's globals."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading.pickler)
        self._reading, self._sent = reading, reading.sent[0].keys

    def _unchanged(self, may_have_changed: bool) -> _Places:
        reading = self._reading
        return {
            identity: ((each.group.key, place), value)
            for each in (groups_of(reading.references) if may_have_changed else reading.groups())
            if each.group.key in self._sent
            for identity, (place, value) in each.pickled.objects.items()
        }


class FunctionObjects(_SentObjects):
    """The objects that are bound to a call's function."""

    def __init__(self, function: object, packed: bytes | Packed, pickler: CallPickler) -> None:
        super().__init__(pickler)
        self._function, self._packed = function, packed
        self._checksum: bytes | None = None

    def remember(self) -> None:
        """Call this before the objects can change, as a large pickle shares their memory."""
        self._checksum = checksum(parts_of(self._packed)) if self._pickler.objects() else None

    def _unchanged(self, may_have_changed: bool) -> _Places:
        if self._checksum:
            again = LinkingPickler()
            again.links = getattr(self._pickler, "links", {})
            if checksum(parts_of(again.pack(self._function))) != self._checksum:
                return {}
        objects = self._pickler.objects()
        return {key: ((FUNCTION, place), value) for key, (place, value) in objects.items()}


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
