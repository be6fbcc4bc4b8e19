"""Turns the slots that a call reaches into what a runner needs, and sends large data only once."""

import functools
import pickle
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...base.errors import SerializationError
from ...values.blobs import BlobId, Buffer
from ...values.checksum import checksum
from ...values.origins import Origin
from ...values.serialize import SHARED_BYTES, Shared, with_buffers
from .groups import Group, PickledGroup, groups_of, pack_slots
from .pickling import CallPickler, Imported
from .search import Search
from .slots import SETUP, Reference, Slot

_MOST_REMEMBERED = 16


class Globals(NamedTuple):
    """The caller's globals for one job or one item."""

    groups: bytes | BlobId = b""
    """A pickled list of `Group`s."""
    constants: tuple[bytes, ...] = ()
    """A pickled `Group` for each constant."""
    imports: tuple[str, ...] = ()
    setup_key: str = ""
    """A checksum of all that the initializer can reach."""


class SentGlobals(NamedTuple):
    globals: Globals
    handles: list[Shared]
    """These must live for as long as the globals are in use."""
    is_small: bool
    """False if the handles keep copies of large values."""
    keys: frozenset[bytes]
    """The keys of the groups whose objects others can link to."""


class _Remembered(NamedTuple):
    """What an earlier call has made of values with the same checksum."""

    groups: bytes | Shared
    keys: frozenset[bytes]
    setup_keys: list[bytes]
    blobs: list[bytes]
    """The checksums of the large data that the groups refer to."""
    lost: dict[Slot, str]
    """The slots that tasks cannot have, each with the reason."""
    large: list[Slot]
    """The global that is worth a pickle of its own in later searches, if there is one."""


class GlobalsSender:
    """Serves one caller. Two threads that use it at once may send a value twice."""

    def __init__(self, share: Callable[[Sequence[Buffer]], Shared]) -> None:
        self.large: set[Slot] = set()
        """The globals that were large and shared no object with others, when last sent."""
        self._share = share
        self._sent: OrderedDict[bytes, _Remembered] = OrderedDict()
        self._blobs: weakref.WeakValueDictionary[bytes, Shared] = weakref.WeakValueDictionary()
        self._kept: dict[Slot, tuple[int, list[Shared]]] = {}
        """For each large global its id, and the handles that keep its copy until it is replaced."""

    def is_known(self, search: Search) -> bool:
        """Return True if `send` need not read the values again."""
        sent = self._sent.get(search.checksum)
        return sent is not None and all(key in self._blobs for key in sent.blobs)

    def send(self, search: Search) -> SentGlobals:
        for slot, (identity, _) in list(self._kept.items()):
            if identity != slot.identity_of(slot.read()):
                self._kept.pop(slot, None)
        sent = self._sent.pop(search.checksum, None)
        handles = [self._blobs.get(key) for key in sent.blobs] if sent else []
        if sent is None or None in handles:
            sent, handles = self._pack(search)
        self._sent[search.checksum] = sent
        if self.large or sent.large:
            self.large = self.large - {each.name for each in search.references} | {*sent.large}
        if len(self._sent) > _MOST_REMEMBERED:
            self._sent.popitem(last=False)
        for slot, is_named, _ in search.references if sent.lost else ():
            if is_named and slot in sent.lost and slot not in search.assigned:
                raise SerializationError(sent.lost[slot])
        settled = [
            *search.constants,
            *(Reference(slot, False, ...) for slot in search.left_to_setup),
        ]
        constants = {
            slot: _constant(
                slot, slot in search.of_setup, value, repr(value) if type(value) is float else ""
            )
            for slot, _, value in settled
        }
        of_setup = [
            *sent.setup_keys,
            *(each for slot, each in constants.items() if slot in search.of_setup),
        ]
        setup_key = checksum(sorted(of_setup)).hex() if of_setup else ""
        large = [*filter(None, handles), *search.pickler.shared]
        groups, own = (
            (sent.groups, [])
            if isinstance(sent.groups, bytes)
            else (sent.groups.blob.id, [sent.groups])
        )
        found = Globals(groups, tuple(constants.values()), tuple(sorted(search.imports)), setup_key)
        return SentGlobals(found, large + own, not large, sent.keys)

    def largest(self) -> Slot | None:
        kept = dict(self._kept)
        return max(
            kept, key=lambda slot: sum(each.blob.size for each in kept[slot][1]), default=None
        )

    def _pack(self, search: Search) -> tuple[_Remembered, Any]:
        groups, lost, handles = [], dict[Slot, str](), dict[bytes, Shared]()
        for each in (sources := groups_of(search.references, search.apart)):
            is_setup = any(reference.name in search.of_setup for reference in each.references)
            groups.append(group := self._with_data(each, handles)._replace(is_setup=is_setup))
            if each.is_lost:
                lost |= {reference.name: group.error for reference in each.references}
        packed = pickle.dumps(groups, 5)
        data = packed if len(packed) < SHARED_BYTES else self._share([packed])
        setup_keys = [group.key for group in groups if group.is_setup]
        keys = frozenset(group.key for group in groups if not group.error)
        large = [] if lost else _worth_keeping_apart(sources)
        return _Remembered(data, keys, setup_keys, list(handles), lost, large), list(
            handles.values()
        )

    def _with_data(self, source: PickledGroup, handles: dict[bytes, Shared]) -> Group:
        group, pickled, own = source.group, source.pickled, dict[bytes, Shared]()
        if not group.error:
            stream = self._place(pickled.checksums[0], pickled.stream, own)
            arrays = with_buffers([], pickled.buffers) if pickled.buffers else []
            sizes = checksum([pickled.checksums[1], *arrays[:1]])
            group = group._replace(stream=stream, buffers=self._place(sizes, arrays, own))
        for slot, _, value in source.references:
            if own and slot.is_lasting and slot != SETUP:
                self._kept[slot] = slot.identity_of(value), list(own.values())
            else:
                self._kept.pop(slot, None)
        handles |= own
        return group

    def _place(
        self, key: bytes, parts: Sequence[Buffer], handles: dict[bytes, Shared]
    ) -> bytes | BlobId:
        """Return small data as it is. Share large data, unless it still is, and add its handle."""
        if sum(map(len, parts)) < SHARED_BYTES:
            return b"".join(parts)
        handles[key] = self._blobs[key] = self._blobs.get(key) or self._share(parts)
        return handles[key].blob.id


def _worth_keeping_apart(groups: list[PickledGroup]) -> list[Slot]:
    """Return the largest global, unless listing the others' objects at each call costs too much."""
    largest = max(groups, key=lambda each: each.pickled.size, default=None)
    if not largest or largest.pickled.size < SHARED_BYTES or largest.pickled.error:
        return []
    (slot, _, _), *aliases = largest.references
    others = sum(each.pickled.stream_size for each in groups if each is not largest)
    is_cheap = others < max(SHARED_BYTES, largest.pickled.stream_size // 10)
    is_global = type(slot.holder) is Origin and slot != SETUP
    return [slot] if is_cheap and is_global and not aliases else []


@functools.lru_cache(4096, typed=True)
def _constant(slot: Slot, is_setup: bool, value: Any, _: str) -> bytes:
    """Pickle a constant's group. The last argument tells 0.0 from -0.0."""
    slots = pack_slots([slot])
    stream = b"" if value is ... else b"".join(CallPickler().dump_apart((Imported.of(value),))[0])
    return pickle.dumps(Group(checksum([slots, stream]), slots, is_setup, stream), 5)
