"""Pickles the slots of a call. Those that share an object go together, so that they still do."""

import functools
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from ...base.errors import SerializationError
from ...base.program import script, sources
from ...values import origins, reducers
from ...values.blobs import BlobId
from ...values.checksum import checksum
from ...values.origins import Origin
from ...values.serialize import SHARED_BYTES, parts_of
from .likeness import likeness
from .pickling import CallPickler, GlobalsPickler, Imported
from .probing import lacks
from .slots import NAMES, SETUP, Reference, Slot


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
        self.checksums = checksum(self.stream), checksum(each.raw() for each in self.buffers)
        self.stream_size = sum(map(len, self.stream))
        self.size = self.stream_size + sum(each.raw().nbytes for each in self.buffers)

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
        classes = {id(each) for each in self.pickled.pickler.definitions if isinstance(each, type)}
        has_objects = bool(classes) and self.pickled.objects is not None
        return has_objects and any(id(kind) in classes for kind in self.pickled.pickler.kinds)


def pack_slots(slots: Sequence[Slot], homes: Sequence[Slot] = ()) -> bytes:
    return b"".join(parts_of(CallPickler().pack((slots, homes))))


def groups_of(
    references: Sequence[Reference], ready: PickledGroup | None = None
) -> list[PickledGroup]:
    """Return the groups in the order for loading: what was found later may be needed earlier."""
    slot = ready.references[0].name if ready else None
    alone = [ready if ready and each.name == slot else PickledGroup([each]) for each in references]
    leaders = list(range(len(alone)))

    def leader(at: int) -> int:
        while leaders[at] != at:
            leaders[at] = leaders[leaders[at]]
            at = leaders[at]
        return at

    holders: dict[object, int] = {}
    for at, keys in _shareable(alone).items():
        for key in keys:
            leaders[leader(holders.setdefault(key, at))] = leader(at)
    members: dict[int, list[PickledGroup]] = {}
    for at, each in enumerate(alone):
        members.setdefault(leader(at), []).append(each)
    groups = [each[0] if len(each) == 1 else _joined(each) for each in members.values()]
    groups.reverse()
    return sorted(groups, key=PickledGroup.rank)


def _shareable(groups: list[PickledGroup]) -> dict[int, list[object]]:
    """Return a key for each object and block of memory that a group may share, by its position."""
    # A group that is lost stays alone, or it would cost the others their values.
    pickles = {at: each.pickled for at, each in enumerate(groups) if not each.is_lost}
    if len(pickles) < 2:
        return {}
    largest = max(pickles.values(), key=lambda each: each.stream_size)
    others = (each.objects.values() for each in pickles.values() if each is not largest)
    objects = [value for entries in others for _, value in entries]
    apart = largest if lacks(largest.pickler, largest.stream_size, objects) else None
    return {
        at: [*(() if each is apart else each.objects), *each.pickler.memory()]
        for at, each in pickles.items()
    }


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
