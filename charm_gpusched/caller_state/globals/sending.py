"""Turns the slots that a call reaches into what a runner needs, and sends large data only once."""

import functools
import pickle
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

from ...base.errors import SerializationError
from ...values.blobs import BlobId, Buffer
from ...values.checksum import checksum
from ...values.serialize import SHARED_BYTES, Shared, with_buffers
from .groups import Group, PickledGroup, Reading, pack_slots
from .pickling import CallPickler, Imported
from .search import Search
from .slots import SETUP, Slot

_MOST_REMEMBERED = 32


class Globals(NamedTuple):
    """The caller's globals for one job or one item."""

    groups: bytes | BlobId = b""
    """A pickled list, in the order for loading, with a pickle of each `Group`'s fields."""
    constants: tuple[bytes, ...] = ()
    """The same for the constants, which change more often."""
    imports: tuple[str, ...] = ()
    setup_key: str = ""
    """A checksum of all that the initializer can reach."""


class SentGlobals(NamedTuple):
    globals: Globals
    handles: list[Shared]
    """These must live for as long as the globals are in use."""
    is_small: bool
    """False if the handles keep copies of large values."""


class Sent(NamedTuple):
    """What a call has made of a reading. It serves every later one with the same checksum."""

    groups: list[tuple[int, int, bytes]]
    """Each group's rank, the place of its first slot in the reading, and its pickle."""
    keys: set[bytes]
    """The keys of the groups whose objects others can link to."""
    setup_keys: list[bytes]
    blobs: list[bytes]
    """The checksums of the large data that the groups refer to."""
    lost: dict[Slot, str]
    """The slots that tasks cannot have, each with the reason."""
    large: dict[str, bytes]
    """The slots of the large groups, each with its group's key."""


class GlobalsSender:
    """Serves one caller. Two threads that use it at once may send a value twice."""

    def __init__(self, share: Callable[[Sequence[Buffer]], Shared]) -> None:
        self.large: dict[str, bytes] = {}
        """A label for each slot that was last sent in a large group, the same for all in one."""
        self._share = share
        self._sent: OrderedDict[tuple[bytes, bytes], Sent] = OrderedDict()
        self._blobs: weakref.WeakValueDictionary[bytes, Shared] = weakref.WeakValueDictionary()
        self._lists: deque[Shared] = deque(maxlen=_MOST_REMEMBERED)
        """The handles that keep the latest large lists of groups for further calls."""
        self._kept: dict[Slot, tuple[int, list[Shared]]] = {}
        """For each large global its id, and the handles that keep its copy until it is replaced."""

    def send(self, search: Search) -> SentGlobals:
        for slot, (identity, _) in list(self._kept.items()):
            if identity != slot.identity_of(slot.read()):
                self._kept.pop(slot, None)
        of_setup: list[bytes] = []
        large: list[Shared] = []
        for reading in search.readings:
            reading.sent = reading.sent or self._send(reading, search.of_setup)
            sent, handles = reading.sent
            for slot, is_named, _ in reading.references if sent.lost else ():
                if is_named and slot in sent.lost and slot not in search.assigned:
                    raise SerializationError(sent.lost[slot])
            of_setup += sent.setup_keys
            large += handles + reading.pickler.shared
        while len(self._sent) > _MOST_REMEMBERED + len(search.readings):
            self._sent.popitem(last=False)
        constants = _constants(search)
        if search.of_setup:
            of_setup += (each for slot, each in constants.items() if slot in search.of_setup)
        groups: bytes | BlobId = (listed := _in_order(search))
        own: dict[bytes, Shared] = {}
        if len(listed) >= SHARED_BYTES:
            groups = self._place(checksum([listed]), [listed], own)
            self._lists += own.values()
        setup_key = checksum(sorted(of_setup)).hex() if of_setup else ""
        found = Globals(groups, tuple(constants.values()), tuple(sorted(search.imports)), setup_key)
        return SentGlobals(found, [*large, *own.values()], not large)

    def largest(self) -> Slot | None:
        kept = dict(self._kept)
        return max(
            kept, key=lambda slot: sum(each.blob.size for each in kept[slot][1]), default=None
        )

    def _send(self, reading: Reading, of_setup: Set[Slot]) -> tuple[Sent, list[Any]]:
        """Return a reading's groups, with the handles of their data. Pickle them only if new."""
        in_setup = bytes(each.name in of_setup for each in reading.references) if of_setup else b""
        sent = self._sent.pop(key := (reading.checksum(), in_setup), None)
        handles = [self._blobs.get(each) for each in sent.blobs] if sent else []
        if sent is None or None in handles:
            sent, handles = self._pack(reading, of_setup)
        self._sent[key] = sent
        # Slots keep their label in a call that reaches only some of their group.
        keeps_label = reading.is_apart and sent.large and len(sent.groups) == 1
        if (self.large or sent.large) and not keeps_label:
            for each in reading.references:
                self.large.pop(str(each.name), None)
            self.large |= sent.large
        return sent, handles

    def _pack(self, reading: Reading, of_setup: Set[Slot]) -> tuple[Sent, list[Any]]:
        sent, handles = Sent([], set(), [], [], {}, {}), dict[bytes, Shared]()
        places = {each.name: at for at, each in enumerate(reading.references)}
        for source in reading.groups():
            slots = [each.name for each in source.references]
            is_setup = not of_setup.isdisjoint(slots)
            group = self._with_data(source, handles)._replace(is_setup=is_setup)
            first = min(places[slot] for slot in slots)
            sent.groups.append((source.rank(), first, pickle.dumps(tuple(group), 5)))
            if is_setup:
                sent.setup_keys.append(group.key)
            if source.is_lost:
                sent.lost.update(dict.fromkeys(slots, group.error))
            elif not group.error:
                sent.keys.add(group.key)
            if source.pickled.size >= SHARED_BYTES:
                sent.large.update(dict.fromkeys(map(str, slots), group.key))
        sent.blobs.extend(handles)
        return sent, list(handles.values())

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


def _in_order(search: Search) -> bytes:
    """List the groups in the order for loading: what was found later may be needed earlier."""
    if not search.readings:
        return b""
    found = {each.name: at for at, each in enumerate(search.references)}
    groups = [
        (rank, -found[reading.references[first].name], group)
        for reading in search.readings
        for rank, first, group in reading.sent[0].groups
    ]
    return pickle.dumps([group for _, _, group in sorted(groups)], 5)


def _constants(search: Search) -> dict[Slot, bytes]:
    """Return a group for each constant, and for each global that is left to the initializer."""
    groups = {slot: _constant(slot, True, ..., "") for slot in search.left_to_setup}
    for slot, _, value in search.constants:
        text = repr(value) if type(value) is float else ""
        groups[slot] = _constant(slot, slot in search.of_setup, value, text)
    return groups


@functools.lru_cache(4096, typed=True)
def _constant(slot: Slot, is_setup: bool, value: Any, _: str) -> bytes:
    """Pickle a constant's group. The last argument tells 0.0 from -0.0."""
    slots = pack_slots([slot])
    stream = b"" if value is ... else b"".join(CallPickler().dump_apart((Imported.of(value),))[0])
    return pickle.dumps((checksum([slots, stream]), slots, is_setup, stream), 5)
