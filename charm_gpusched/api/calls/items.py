"""Pickles a call's items, on the thread that submits them."""

import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...base.errors import SerializationError
from ...base.notices import say
from ...caller_state.carrying import Carried, Pickled, pickle_alone
from ...caller_state.globals.finding import why_all_globals_count
from ...caller_state.nfs_memmaps import refuse_if_on_nfs
from ...caller_state.random_streams import Seeds
from ...checkpoint.changes.refusal import Dependency
from ...checkpoint.store import Checkpoint
from ...checkpoint.stored_names import unpack_saved
from ...runs.trials.labels import label_for, users_item
from ...runs.trials.summaries import DESCRIBED_TASKS, HUGE, Summarizer, Summary, named_arguments
from ...scheduler.resources import Request
from ...values.blobs import Blob
from ...values.serialize import INLINE_BYTES, SCALARS, Packed, Parcel, Payload, blobs_in
from ..connection import Connection
from .dependencies import dependencies_of
from .on_report import ReportHandler
from .results import Unpacked
from .work import Work, handles_in


class _Restored(NamedTuple):
    """What the run's record says of a result from a checkpoint."""

    key: str
    saved_by: str
    result: Summary


@dataclass(slots=True)
class PackedItem:
    """One task's input, from its pickling until the task ends."""

    index: int
    request: Request
    payload: Payload | Unpacked | Exception
    """What the worker gets, or the result from the checkpoint, or why it cannot be pickled."""
    size: int = 0
    label: str = ""
    checkpoint_key: str | None = None
    """The key under which its result is to be saved."""
    handles: object = None
    """The handles to shared values that must stay alive while the task is out."""
    report_handler: ReportHandler | None = None
    priority: int = 0
    parameters: Summary = None
    restored: _Restored | None = None


def is_in_memory(items: object) -> bool:
    """Return True if reading the items runs no code, as it does for a generator or a dataset."""
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    return type(items) in (list, tuple, range, array)


def record_columns(items: Sequence[PackedItem], checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Return what the run's record keeps of these items, of which all or none are restored."""
    if items[-1].index >= DESCRIBED_TASKS:
        items = [item for item in items if item.index < DESCRIBED_TASKS]
    if not items:
        return {}
    columns: dict[str, Any] = {
        "indices": [item.index for item in items],
        "labels": [item.label for item in items],
        "parameters": [item.parameters for item in items],
    }
    if checkpoint:
        keys: Iterable[str | None] = (item.checkpoint_key for item in items)
        if restored := [item.restored for item in items if item.restored]:
            keys, columns["saved_by"], columns["results"] = zip(*restored, strict=True)
        columns["keys"] = [f"{checkpoint.version.id}/{key}" for key in keys]
    return columns


class Parcels:
    """Wraps pickles for sending, and owns the copies of the large ones until they are freed."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._blobs: set[Blob] = set()

    def wrap(
        self,
        pickled: Pickled,
        carried: Carried | None,
        directory: str | None = None,
        seeds: Seeds | None = None,
    ) -> Payload:
        packed, is_linked, _ = pickled
        if isinstance(packed, bytes) and not (carried or seeds or is_linked):
            return packed
        shared = {handle.blob.id: handle.blob for handle in handles_in(packed, carried)}
        snapshot = carried.snapshot if carried else None
        return Parcel(
            self._body(packed), tuple(shared.items()), directory, snapshot, is_linked, seeds
        )

    def free(self, items: Iterable[PackedItem]) -> None:
        if self._blobs:
            for blob in self._blobs.intersection(blobs_in([item.payload for item in items])):
                self._blobs.remove(blob)
                self._connection.free(blob)

    def free_all(self) -> None:
        while self._blobs:
            self._connection.free(self._blobs.pop())

    def _body(self, packed: bytes | Packed) -> bytes | Blob:
        if isinstance(packed, bytes):
            return packed
        if packed.size <= INLINE_BYTES:
            return b"".join(packed.parts)
        with self._connection.uninterrupted:
            self._blobs.add(blob := self._connection.keep(packed.parts))
        return blob


class Packing(NamedTuple):
    """Holds a copy of a job's function, and what its items need in order to be pickled."""

    function: Payload
    parcels: Parcels
    checkpoint: Checkpoint | None

    @staticmethod
    def of(work: Work, occurrences: dict[bytes, int] | None = None) -> "Packing":
        parcels, checkpoint = Parcels(work.client.connection), work.open_checkpoint(occurrences)
        try:
            return Packing(parcels.wrap(work.pickled, work.carried), parcels, checkpoint)
        except BaseException:
            parcels.free_all()
            raise


class ItemPacker:
    """Pickles the items of one submission."""

    def __init__(self, work: Work, parcels: Parcels, checkpoint: Checkpoint | None) -> None:
        self._work = work
        self._parcels = parcels
        self._checkpoint = checkpoint
        self._summarizer = Summarizer(is_wanted=work.options.label is None)
        self._checked: object = None
        self._given: list[object] = []

    def pack_each(self, tasks: Iterable[tuple[Any, Request]], start: int) -> Iterator[PackedItem]:
        work, options = self._work, self._work.options
        shows_items = options.label is None and work.style == "item"
        for index, (value, request) in enumerate(tasks, start):
            item = self._pack(value, index, request)
            item.priority = options.priority
            if type(value) is int and shows_items and -HUGE < value < HUGE:
                item.label, item.parameters = repr(value), value  # The long way would slow no-ops.
            elif not item.restored or index < DESCRIBED_TASKS:
                self._describe(item, value)
            if (on_report := options.on_report) is not None:
                item.report_handler = ReportHandler(on_report, users_item(value, work.style))
            yield item

    def _describe(self, item: PackedItem, value: Any) -> None:
        work, label = self._work, self._work.options.label
        is_small = item.size <= INLINE_BYTES and not isinstance(item.payload, Exception)
        function, value = work.wrapped_call or (work.function, value)
        item.label = label_for(value, work.style, is_small, label, work.client.say_once)
        arguments = named_arguments(value, work.style, function)
        item.parameters = self._summarizer.of(item.index, arguments, is_small)

    def _pack(self, value: Any, index: int, request: Request) -> PackedItem:
        work, checkpoint = self._work, self._checkpoint
        if type(value) in SCALARS and not checkpoint and work.style == "item":
            return PackedItem(index, request, data := pickle.dumps(value, 5), len(data))
        is_single = work.style == "apply"
        if is_single and not checkpoint and _are_numbers(*value):
            data = pickle.dumps(value, 5)
            if len(data) <= INLINE_BYTES:
                parcel = Parcel(data, seeds=work.seeds.of(next(work.tasks)))
                return PackedItem(index, request, parcel, len(data))
        try:
            alone = pickle_alone(value, is_for_one_task=True)
            work.state.extend(alone)
            pickled = work.state.link(value, alone, own=value[1] if is_single else None)
        except Exception as cause:
            text = f"item {index} ({type(value).__name__}) cannot be pickled: {cause}"
            return PackedItem(index, request, SerializationError(text))
        packed = pickled.packed
        carried = None if work.state.carried is work.carried else work.state.carried
        if (carried or pickled.pickler.memmaps) and work.client.workers.may_span_nodes:
            refuse_if_on_nfs([*work.state.carried.memmaps, *pickled.pickler.memmaps])
        size = len(packed) if isinstance(packed, bytes) else packed.size
        key = directory = seeds = None
        if checkpoint:
            if memmaps := [*work.state.carried.memmaps, *pickled.pickler.memmaps]:
                checkpoint.watch(memmaps, why_all_globals_count(work.state.carried.definitions))
            uses = self._dependencies(pickled) if checkpoint.environment else ()
            key = checkpoint.key(value, uses)
            if saved := _restore(checkpoint, key, index):
                result = self._summarizer.of(index, saved.value, saved.size <= INLINE_BYTES)
                restored = _Restored(key, checkpoint.saved_by(key), result)
                return PackedItem(index, request, saved, size, restored=restored)
            directory = f"{checkpoint.tasks_folder}/{key}"
            seeds = work.seeds_under(checkpoint).of(key)
        elif is_single or pickled.pickler.noted.generators:
            seeds = work.seeds.of(next(work.tasks) if is_single else index)
        payload = self._parcels.wrap(pickled, carried, directory, seeds)
        item = PackedItem(index, request, payload, size, checkpoint_key=key)
        if isinstance(payload, Parcel):
            item.size += len(payload.snapshot or b"")
            item.handles = handles_in(packed, carried)
        return item

    def _dependencies(self, item: Pickled) -> Iterable[Dependency]:
        """Return what an item's code uses, unless earlier items have brought it all."""
        if not item.pickler.definitions:
            return ()
        work, carried, handles = self._work, self._work.state.carried, handles_in(item.packed)
        if self._checked == (reach := (len(carried.definitions), len(carried.inputs), handles)):
            return ()
        self._checked = reach
        self._given += item.pickler.definitions
        return dependencies_of(work.function, carried, [*work.given, *self._given], handles)


def _are_numbers(args: Iterable[object], keywords: dict[str, object]) -> bool:
    return not keywords and SCALARS.issuperset(map(type, args))


def _restore(checkpoint: Checkpoint, key: str, index: int) -> Unpacked | None:
    if (saved := checkpoint.load(key)) is not None:
        try:
            return Unpacked(unpack_saved(saved), len(saved))
        except Exception as error:
            say(f"The saved result of item {index} cannot be loaded ({error!r}), so it runs again.")
    return None
