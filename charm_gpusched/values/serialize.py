"""Packs values into bytes, and unpacks them.

A packed value is a plain pickle, or, when it holds arrays: b"B", the number of parts and the
length of each (64 bits, little-endian), then the pickle and each array's bytes, every one at a
multiple of 64. Arrays are rebuilt over those bytes, without a copy. Checkpoints store this form.
"""

import contextlib
import functools
import pickle
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from ..base.errors import SerializationError
from . import origins, reducers, tensors
from .blobs import Blob, BlobId, Buffer
from .overlaps import Overlaps

INLINE_BYTES = 64 << 10
"""The largest value that travels inside a message. Larger ones travel as blobs."""
SHARED_BYTES = 16 << 10
"""The size from which code and globals go to each host once, instead of with every job."""

_ALIGNMENT = 64
_HAS_ARRAYS = ord("B")
SCALARS = frozenset({int, float, bool, complex, type(None)})
_contents: "ContextVar[Contents]" = ContextVar("contents")


class Shared:
    """The handle that `pool.put` returns. Anywhere in a task's input, it arrives as the value."""

    def __init__(
        self,
        blob: Blob,
        digest: Callable[[bool], bytes] | None = None,
        definitions: Sequence[Any] = (),
        memmaps: Sequence[Any] = (),
    ) -> None:
        self.blob = blob
        self.definitions = definitions
        """The user's functions and classes in the value."""
        self.memmaps = memmaps
        self._digest = digest

    def __repr__(self) -> str:
        return f"<shared value of {self.blob.size:,} bytes>"

    def __deepcopy__(self, _: object) -> "Shared":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Let messages between chares carry a copy, which is valid while the original lives."""
        return Shared, (self.blob,)

    def __content_digest__(self, reads_memmaps: bool) -> bytes:
        """Return the digest of the value, which stands for the handle in a fingerprint."""
        if self._digest is None:
            raise SerializationError("a checkpoint needs the handle that pool.put itself returned")
        return self._digest(reads_memmaps)


class Packed(NamedTuple):
    """A packed value that is large or holds shared ones. Its parts may alias the value's memory."""

    parts: list[Buffer]
    size: int
    shared: list[Shared]


class Parcel(NamedTuple):
    """A packed value in a message, with all that goes along. A small, plain one is just bytes."""

    body: bytes | Blob
    shared: tuple[tuple[BlobId, bytes | Blob], ...] = ()
    directory: str | None = None
    """The item's folder in a checkpoint."""
    snapshot: bytes | None = None
    """The caller's state that the value's code needs: see caller_state/carrying.py."""
    is_linked: bool = False
    """True if it refers to objects in that state, or in the task's function."""
    seeds: Any = None
    """The item's `Seeds`, unless they follow from its job and its index."""


Payload = bytes | Parcel


def pack(value: object, to_cpu: bool = False) -> bytes | Packed:
    """Pickle a value. With `to_cpu`, GPU arrays in it are replaced by copies in host memory."""
    if type(value) in SCALARS:  # Making a pickler would cost more than a short task does.
        return pickle.dumps(value, 5)
    return ValuePickler(to_cpu).pack(value)


def parts_of(packed: bytes | Packed) -> list[Buffer]:
    return [packed] if isinstance(packed, bytes) else packed.parts


def blobs_in(value: object) -> Iterator[Blob]:
    """Yield the blobs that a payload or a result owns, or a list of those."""
    if isinstance(value, Parcel):
        value = value.body
    if isinstance(value, Blob):
        yield value
    elif isinstance(value, list):
        for part in value:
            if type(part) is not bytes:  # Most are, and a generator for each would cost much.
                yield from blobs_in(part)


def unpack(data: Buffer) -> Any:
    """Unpickle a packed value.

    Arrays from `bytes` are writable copies; from a view they are as writable as the view.
    """
    if data[0] != _HAS_ARRAYS:
        return pickle.loads(data)
    stream, buffers = split(data)
    return pickle.loads(stream, buffers=buffers)


def split(data: Buffer) -> tuple[Buffer, list[memoryview]]:
    """Take a packed value apart into its pickle and the memory of its arrays."""
    if data[0] != _HAS_ARRAYS:
        return data, []
    view = memoryview(bytearray(data) if isinstance(data, bytes) else data)
    (count,) = struct.unpack_from("<Q", view, 1)
    parts, at = [], 9 + 8 * count
    for length in struct.unpack_from(f"<{count}Q", view, 9):
        at += -at % _ALIGNMENT
        parts.append(view[at : at + length])
        at += length
    return parts[0], parts[1:]


def with_buffers(stream: list[Buffer], buffers: list[pickle.PickleBuffer]) -> list[Buffer]:
    """Lay out a pickle and its arrays as the module's docstring describes, without copying."""
    groups: list[list[Buffer]] = [stream]
    groups += [[buffer.raw()] for buffer in buffers]
    lengths = [sum(map(len, group)) for group in groups]
    parts: list[Buffer] = [struct.pack(f"<c{len(lengths) + 1}Q", b"B", len(lengths), *lengths)]
    at = len(parts[0])
    for group, length in zip(groups, lengths, strict=True):
        padding = -at % _ALIGNMENT
        parts += bytes(padding), *group
        at += padding + length
    return parts


class Contents:
    """The data that has come with some parcels. Each instance makes its own copies of that."""

    def __init__(self, *payloads: Payload) -> None:
        parcels = (each for each in payloads if isinstance(each, Parcel))
        self._shared = {name: data for parcel in parcels for name, data in parcel.shared}
        self._values: dict[BlobId, Any] = {}

    def read(self, data: bytes | Blob | BlobId) -> Buffer:
        """Return a private copy. That of a blob takes no memory until it is written to."""
        found = self._shared[data] if isinstance(data, BlobId) else data
        if content := found.view(writable=True) if isinstance(found, Blob) else found:
            return content
        raise SerializationError(  # The data of a freed blob arrives empty.
            "its data has been freed: keep the handle from pool.put alive, and give it only to "
            "the pool that made it"
        )

    def value_of(self, name: BlobId) -> Any:
        """Return the value behind a handle from `pool.put`."""
        if name not in self._values:
            self._values[name] = unpack(self.read(name))
        return self._values[name]

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Let whatever is unpickled within the block have the values in place of their handles."""
        token = _contents.set(self)
        try:
            yield
        finally:
            _contents.reset(token)


def _shared_value(blob: BlobId) -> Any:
    if (contents := _contents.get(None)) is None:
        raise SerializationError("it holds a handle from pool.put. Return the value instead")
    return contents.value_of(blob)


class _Parts:
    """A file that keeps what is written without copying it."""

    def __init__(self, parts: list[Buffer]) -> None:
        self.write = parts.append


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Chooses among the reducers. What it makes needs nothing but the user's modules to load."""

    _overlaps: Overlaps | None = None
    _tensors: tensors.TensorReducer | None = None

    def __init__(self, to_cpu: bool = False) -> None:
        self.shared: list[Shared] = []
        """The handles from `pool.put` that it has met."""
        self._to_cpu = to_cpu
        self._stream: list[Buffer] = []
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(_Parts(self._stream), 5, self._buffers.append)

    def pack(self, value: object) -> bytes | Packed:
        stream, buffers = self.dump_apart(value)
        parts = with_buffers(stream, buffers) if buffers else stream
        size = sum(map(len, parts))
        if size <= INLINE_BYTES and not self.shared:
            return b"".join(parts)
        reducers.check_size(size)
        return Packed(parts, size, self.shared)

    def dump_apart(self, value: object) -> tuple[list[Buffer], list[pickle.PickleBuffer]]:
        """Return the value's pickle, and the memory of its arrays."""
        self.dump(value)
        if self.join_views():
            self.take_output()
            self.clear_memo()
            self.dump(value)
        return self.take_output()

    def take_output(self) -> tuple[list[Buffer], list[pickle.PickleBuffer]]:
        output = self._stream.copy(), self._buffers.copy()
        self._stream.clear()
        self._buffers.clear()
        return output

    def join_views(self) -> bool:
        """Return True if the last value has views of one memory, which a second pass will join."""
        if not self._overlaps:
            return False
        return self._overlaps.join(functools.partial(tensors.region_for, to_cpu=self._to_cpu))

    @property
    def overlaps(self) -> Overlaps:
        self._overlaps = self._overlaps or Overlaps()  # Most values have no use for one.
        return self._overlaps

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._reduce_by_value(value)
        if issubclass(kind, type):
            if not origins.is_users_class(value):
                return super().reducer_override(value)
            return (
                NotImplemented if reducers.is_found_by_name(value) else reducers.reduce_class(value)
            )
        if kind is Shared:
            self.shared.append(value)
            return _shared_value, (value.blob.id,)
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            if value.size and value.itemsize and not value.dtype.hasobject:
                return reducers.reduce_array(value)
        elif tensors.is_from_torch(kind):
            self._tensors = self._tensors or tensors.TensorReducer(self.overlaps, self._to_cpu)
            if reduced := self._tensors.reduce(value):
                return reduced
            return reducers.reduce_to_cpu(value) if self._to_cpu else NotImplemented
        elif issubclass(kind, BaseException):
            return reducers.reduce_exception(value)
        elif kind is CellType:
            return reducers.reduce_cell(value)
        elif kind is object:
            return reducers.reduce_marker(value)
        elif issubclass(kind, ModuleType):
            return reducers.reduce_module(value)
        elif kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}  # Without its lock.
        elif kind is reducers.CACHED_FUNCTION and not reducers.is_found_by_name(value):
            return reducers.reduce_cached_function(value)
        elif self._to_cpu and (reduced := reducers.reduce_to_cpu(value)) is not NotImplemented:
            return reduced
        return reducers.reduce_attributes(value)

    def _reduce_by_value(self, function: FunctionType) -> Any:
        """Reduce a function. Return NotImplemented for one that any process finds by its name."""
        is_users = origins.is_users(function.__globals__)
        if not is_users and "__wrapped__" not in vars(function):
            return super().reducer_override(function)
        if reducers.is_found_by_name(function):
            return NotImplemented
        if reducers.is_single_dispatch(function):
            return reducers.reduce_single_dispatch(function)
        if is_users:
            return reducers.reduce_users_function(function)
        return self._dynamic_function_reduce(function)
