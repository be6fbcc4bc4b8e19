"""Makes a call's items ready to travel, on the thread that submits them."""

import sys
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple, cast

from ...base.errors import SerializationError
from ...base.notices import say
from ...caller_state.carrying import Carried
from ...checkpoint.store import Checkpoint
from ...runs.trials.labels import label_for, users_item
from ...scheduler import messages as m
from ...scheduler.resources import Request
from ...values.serialize import WITH_FOLDER, Packed, Parcel, Payload, Trace, pack, unpack
from .on_report import Watcher
from .options import Options
from .results import Unpacked
from .work import Work

_NEGLIGIBLE_BYTES = 1024
_MOST_KINDS_OF_ITEMS = 100


class Held(NamedTuple):
    """An item that is more than a few bytes to send, with what must live while its task is out."""

    payload: Payload
    size: int
    handles: object = None
    watcher: Watcher | None = None


Item = bytes | Held | Unpacked | Exception
"""Ready to be sent, answered by the checkpoint, or unable to travel."""


@dataclass(slots=True)
class ItemBatch:
    """Consecutive items, as columns."""

    items: list[Item] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    labels: list[m.Label] = field(default_factory=list)

    def extend(self, other: "ItemBatch") -> None:
        self.items += other.items
        self.requests += other.requests
        self.labels += other.labels

    def take(self, most: int) -> "ItemBatch":
        first = ItemBatch(self.items[:most], self.requests[:most], self.labels[:most])
        del self.items[:most], self.requests[:most], self.labels[:most]
        return first

    def payloads_to_free(self) -> list[Payload]:
        return [item.payload for item in self.items if isinstance(item, Held)]


class ItemPacker:
    def __init__(self, work: Work, checkpoint: Checkpoint | None) -> None:
        self._client, self._style, self._checkpoint = work.client, work.style, checkpoint
        self.keys: dict[int, str] = {}
        """By index, of the items since `begin` that the checkpoint has no result for."""
        self._options = work.options
        self._function: bytes | Packed | None = None
        self._trace, self._carried = Trace(), work.carried
        self._carried_by_code: dict[frozenset[Any], Carried] = {}

    def begin(self, options: Options, function: bytes | Packed | None) -> None:
        """The next items have these options, and this function instead of the job's."""
        self._options, self._function, self.keys = options, function, {}
        if self._style == "apply":  # Each of its items is a submission of its own.
            self._carried_by_code.clear()

    @property
    def takes_numbers(self) -> bool:
        """Whether a number needs nothing but its pickle and `with_folder`."""
        has_hooks = self._options.label is not None or self._options.on_report is not None
        return not (has_hooks or self._function)

    def prepare(self, value: Any, index: int) -> Item:
        try:
            packed = pack(value, trace=self._trace)
            carried = self._carried_for_item() if self._trace.definitions else None
        except Exception as cause:
            self._trace.definitions.clear()
            what = f"item {index} ({type(value).__name__})"
            return SerializationError(f"{what} cannot be pickled: {cause}")
        is_small = type(packed) is bytes and len(packed) <= _NEGLIGIBLE_BYTES
        on_report, function = self._options.on_report, self._function
        if is_small and on_report is None and not (function or carried):
            small = cast(bytes, packed)
            return self.with_folder(value, small, index) if self._checkpoint else small
        directory = None
        if self._checkpoint:
            if restored := self._restore(value, index):
                return restored
            directory = f"{self._checkpoint.tasks_folder}/{self.keys[index]}"
        size = len(packed) if isinstance(packed, bytes) else packed.size
        payload = self._client.parcel(packed, directory, carried)
        handles = [*getattr(packed, "shared", ()), *(carried.handles if carried else ())]
        size += len(carried.snapshot or b"") if carried else 0
        if function:
            item, own = _as_parcel(payload), _as_parcel(self._client.parcel(function))
            assert isinstance(own.body, bytes)
            payload = item._replace(function=own.body, shared=item.shared + own.shared)
            size, handles = size + len(own.body), handles + getattr(function, "shared", [])
        watcher = None if on_report is None else Watcher(on_report, users_item(value, self._style))
        return Held(payload, size, handles, watcher)

    def with_folder(self, value: Any, packed: bytes, index: int) -> bytes | Unpacked:
        """For a small item of a call with a checkpoint, unless that has its result."""
        if restored := self._restore(value, index):
            return restored
        return b"%b%b/%b" % (WITH_FOLDER, self.keys[index].encode(), packed)

    def label(self, value: Any, item: Item) -> m.Label:
        if isinstance(item, Unpacked):
            return None  # It will not run.
        size = len(item) if type(item) is bytes else getattr(item, "size", sys.maxsize)
        return label_for(value, self._style, size, self._options.label, self._client.say_once)

    def _restore(self, value: Any, index: int) -> Unpacked | None:
        """Its saved result. An item without one goes into `keys`."""
        assert self._checkpoint is not None
        key = self._checkpoint.key(value)
        if (saved := self._checkpoint.load(key)) is not None:
            try:
                return Unpacked(unpack(saved), len(saved))
            except Exception as error:
                what = f"The saved result of item {index}"
                say(f"{what} cannot be loaded ({error!r}), so it runs again.")
        self.keys[index] = key
        return None

    def _carried_for_item(self) -> Carried | None:
        """The globals that its functions and classes name, beyond those that the job has."""
        definitions, self._trace.definitions = self._trace.definitions, []
        # Closures of one function name the same globals, and a map may have thousands.
        code = frozenset(
            (each.__code__, id(each.__globals__)) if type(each) is FunctionType else id(each)
            for each in definitions
        )
        if (carried := self._carried_by_code.get(code)) is None:
            if len(self._carried_by_code) > _MOST_KINDS_OF_ITEMS:
                self._carried_by_code.clear()
            carried = self._client.carrier.for_item(definitions, self._carried)
            self._carried_by_code[code] = carried
        return carried if carried.snapshot else None


def _as_parcel(payload: Payload) -> Parcel:
    return Parcel(payload) if isinstance(payload, bytes) else payload
