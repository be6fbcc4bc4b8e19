"""Pickles the slots of a call. Those that share an object go together, so that they still do."""

import functools
import os
import pickle
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

from ...base.errors import SerializationError
from ...base.program import script, sources
from ...values import origins, reducers
from ...values.blobs import BlobId, Buffer
from ...values.checksum import checksum
from ...values.origins import Origin
from ...values.overlaps import connected, overlapping
from ...values.serialize import SHARED_BYTES, parts_of
from .likeness import likeness
from .memos import all_met, met_among
from .pickling import CallPickler, GlobalsPickler, Imported
from .slots import NAMES, SETUP, Reference, Slot

T = TypeVar("T")


class Group(NamedTuple):
    """Some slots with the caller's values, as a runner gets them."""

    key: bytes
    """A checksum of the slots and the values."""
    slots: bytes
    """A pickle of the slots, and of those in which a runner may find its own like of each value."""
    is_setup: bool
    """True if the initializer can reach it."""
    stream: bytes | BlobId = b""
    """The pickle of the values. With neither this nor an `error`, the initializer sets the slot."""
    buffers: bytes | BlobId = b""
    """The memory of their arrays, which is not sent again when only the pickle changes."""
    shared: tuple[BlobId, ...] = ()
    error: str = ""
    """Why the values cannot be pickled."""
    own_digest: bytes = b""
    """What `PickledValues.digest` gives for a runner's own values, if those will serve."""


class PickledValues:
    """Some values in one pickle, with all that was learned about them."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = tuple(values)
        self.pickler = GlobalsPickler()
        try:
            self.stream, self.buffers = self.pickler.dump_apart(
                tuple(map(Imported.of, self.values))
            )
        except Exception as error:
            self.stream, self.buffers = [], []
            self.pickler.errors.append(error.with_traceback(None))
        self.error = next(iter(self.pickler.errors), None)
        self.size = sum(map(len, self.stream)) + sum(each.raw().nbytes for each in self.buffers)

    @functools.cached_property
    def checksums(self) -> tuple[bytes, bytes]:
        return checksum(self.stream), checksum(each.raw() for each in self.buffers)

    @functools.cached_property
    def objects(self) -> dict[int, tuple[int, Any]]:
        return self.pickler.objects()

    def digest(self) -> bytes:
        """Return what is equal for values that are the same but for the locks and such inside."""
        return likeness(self.values) if self.error else b"".join(self.checksums)


class PickledGroup:
    """A `Group` in its caller, before it is sent."""

    def __init__(self, references: Sequence[Reference]) -> None:
        self.references = references
        self.pickled = PickledValues(each.value for each in references)

    @functools.cached_property
    def homes(self) -> tuple[Slot, ...]:
        """Where a runner has its own of each value, if that is worth a look. Otherwise nothing."""
        errors = self.pickled.pickler.errors
        is_worth = errors or self.pickled.size >= SHARED_BYTES
        if not is_worth or any(isinstance(each, SerializationError) for each in errors):
            return ()
        homes = [home for home in map(_home_of, self.references) if home]
        return tuple(homes) if len(homes) == len(self.references) else ()

    @property
    def is_lost(self) -> bool:
        """True if tasks can have neither a copy of the values nor their like."""
        return bool(self.pickled.error) and not self.homes

    @functools.cached_property
    def group(self) -> Group:
        """The group, but for its data."""
        slots = tuple(each.name for each in self.references)
        pickled, packed = self.pickled, pack_slots(slots, self.homes)
        own_digest = pickled.digest() if self.homes else b""
        key = checksum([packed, *pickled.checksums, own_digest])
        shared = tuple(handle.blob.id for handle in pickled.pickler.shared)
        error = _explain(slots, pickled.error, bool(self.homes)) if pickled.error else ""
        return Group(key, packed, False, shared=shared, error=error, own_digest=own_digest)

    def rank(self) -> int:
        """Return a number that puts classes' methods before their objects, which may need them."""
        if self.references[0].name.name == NAMES:
            return 2
        pickler = self.pickled.pickler
        classes = {id(each) for each in pickler.definitions if isinstance(each, type)}
        return bool(classes) and not classes.isdisjoint(map(id, map(type, all_met(pickler))))


class Reading:
    """Some slots in one pickle, which shows the code in them and whether any has changed."""

    def __init__(self, references: Sequence[Reference], is_apart: bool = False) -> None:
        """A reading `is_apart` if its slots made one large group when they were last sent."""
        self.is_apart = is_apart
        self.references: list[Reference] = []
        self.sent: Any = None
        """What the sender has made of these slots."""
        self._parts: list[Buffer] = []
        """What the checksum covers besides the pickler's output."""
        self._first = PickledGroup(references[:1]) if is_apart else None
        """The first slot in the form for sending, so that a change needs no second pickle."""
        if self._first and not self._first.pickled.stream:
            self._first = None  # Its pickling has broken off, so its checksum misses changes.
        self.pickler = self._first.pickled.pickler if self._first else GlobalsPickler()
        self.add(references)

    def add(self, references: Sequence[Reference]) -> None:
        self.sent, errors = None, self.pickler.errors
        for reference in references:
            slot, _, value = reference
            holder = tuple(slot.holder) if type(slot.holder) is Origin else slot.holder
            is_pickled = self._first and not self.references
            errors_before = len(errors) if self.references else 0
            self.references.append(reference)
            try:
                self.pickler.dump((holder, slot.name, None if is_pickled else Imported.of(value)))
            except Exception:  # Its group will say why.
                self._parts.append(os.urandom(16))
            if len(errors) > errors_before:  # One lock is pickled like another.
                self._parts.append(b"%d" % slot.identity_of(value))

    def checksum(self) -> bytes:
        """Return a checksum of all the slots. The next one sums only those that were added."""
        pickler = self.pickler
        try:
            has_views = pickler.join_views()
        except SerializationError:  # Their group will say why.
            return os.urandom(16)
        if has_views:  # Only a second pass tells a view from an equal copy.
            pickler.take_output()
            pickler.clear_memo()
            references, self.references, self._first = self.references, [], None
            self.add(references)
        stream, buffers = pickler.take_output()
        first = self._first.pickled.checksums if self._first else ()
        found = checksum([*self._parts, *first, *stream, *map(pickle.PickleBuffer.raw, buffers)])
        self._parts = [found]
        return found

    def groups(self) -> list[PickledGroup]:
        """Return the groups of the slots. A single large value is not pickled again."""
        is_single = len(self.references) == 1
        return [self._first] if self._first and is_single else groups_of(self.references)


def pack_slots(slots: Sequence[Slot], homes: Sequence[Slot] = ()) -> bytes:
    return b"".join(parts_of(CallPickler().pack((slots, homes))))


def groups_of(references: Sequence[Reference]) -> list[PickledGroup]:
    """Pickle each slot alone, and those that turn out to share an object together."""
    alone = [PickledGroup([each]) for each in references]
    # A group that is lost stays alone, or it would cost the others their values.
    shareable = {each: each.pickled.pickler for each in alone if not each.is_lost}
    groups = [each[0] if len(each) == 1 else _joined(each) for each in sharing(shareable)]
    return groups + [each for each in alone if each.is_lost]


def sharing(picklers: Mapping[T, CallPickler]) -> list[list[T]]:
    """Put those keys into one list whose picklers have met the same object or memory."""
    if len(picklers) < 2:
        return [[each] for each in picklers]
    # The largest memo is only searched for the objects of the others, which are listed.
    *others, largest = sorted(picklers, key=lambda each: sys.getsizeof(picklers[each]))
    objects: dict[int, object] = {}
    holders: dict[int, T] = {}
    pairs: set[tuple[T, T]] = set()
    for each in *others, largest:
        pickler = picklers[each]
        objects |= (own := {} if each is largest else pickler.changeable())
        keys = met_among(pickler, objects) if each is largest else own
        pairs |= {(holders.setdefault(key, each), each) for key in keys}
    views = [(met.view, each) for each, pickler in picklers.items() for met in pickler.overlaps.met]
    for places in overlapping([view for view, _ in views]):
        pairs.update(pairwise(views[at][1] for at in places))
    return connected(picklers, pairs)


def _joined(groups: list[PickledGroup]) -> PickledGroup:
    references = [each.references[0] for each in groups]
    return PickledGroup(sorted(references, key=lambda each: str(each.name)))


def _home_of(reference: Reference) -> Slot | None:
    """Return a slot in which a runner's own import or top level makes this value, if any does."""
    slot, value = reference.name, reference.value
    holder = slot.holder
    if type(holder) is FunctionType:
        return None if origins.travels(holder.__globals__) else slot
    if type(holder) is not Origin:
        return slot if reducers.is_found_by_name(holder) else None
    if slot == SETUP:
        return None
    if holder.module != "__main__" and not holder.file:
        return slot
    for _, namespace in sources.users_modules():  # As after `from lib import value`.
        if namespace["__name__"] != "__main__" and not origins.travels(namespace):
            for name, other in list(namespace.items()):
                if other is value:
                    return Slot(origins.origin_of(namespace), name)
    at_start = script.top_level if holder.module == "__main__" else None
    return slot if at_start and at_start.get(slot.name) is value else None


def _explain(slots: Sequence[Slot], error: Exception, has_home: bool) -> str:
    if SETUP in slots:
        return (
            f"The initializer cannot be pickled, with what it holds: {error}. "
            "Create such objects inside the initializer."
        )
    unlike = ", and a runner's own differs from the caller's" if has_home else ""
    cure = " Create it in the initializer, under `global`, or in the task."
    return (
        f"The global {' with '.join(map(str, slots))}, which the task's code names, cannot be "
        f"pickled{unlike}: {error}.{'' if isinstance(error, SerializationError) else cure}"
    )
