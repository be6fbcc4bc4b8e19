"""Values to bytes and back.

A packed value is a plain pickle, or, when it holds arrays: b"B", the number of parts and the
length of each (64 bits, little-endian), then the pickle and each array's bytes, every one at a
multiple of 64. Arrays are rebuilt over those bytes, without a copy. Checkpoints store this form.
"""

import pickle
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

from ..core.errors import SerializationError
from . import reducers, script
from .blobs import Blob, BlobId, Buffer

INLINE_BYTES = 64 << 10
"""Up to here a value travels inside messages; beyond, as a blob."""

_ALIGNMENT = 64
_SCALARS = frozenset({int, float, bool, complex, type(None)})
_shared_values: ContextVar[Mapping[BlobId, Any]] = ContextVar("shared_values")


class Shared:
    """What `pool.put` returns. Wherever it sits in a task's input, it arrives as the value."""

    def __init__(self, blob: Blob, digest: Callable[[], bytes] | None = None) -> None:
        self.blob = blob
        self._digest = digest

    def __repr__(self) -> str:
        return f"<shared value of {self.blob.size:,} bytes>"

    def __deepcopy__(self, _: object) -> "Shared":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """For messages between chares. The copy is good while the original lives."""
        return Shared, (self.blob,)

    def __content_digest__(self) -> bytes:
        if self._digest is None:
            raise SerializationError("a checkpoint needs the handle that pool.put itself returned")
        return self._digest()


class Packed(NamedTuple):
    """A value that is large or refers to shared ones. The parts may alias the value's memory."""

    parts: list[Buffer]
    size: int
    shared: list[Shared]


class Parcel(NamedTuple):
    """A packed value on its way, unless it is small and plain enough to be just bytes."""

    body: bytes | Blob
    shared: tuple[tuple[BlobId, bytes | Blob], ...] = ()
    directory: str | None = None
    """The item's folder in a checkpoint."""
    function: bytes | None = None
    """The item's own function, where that is not the job's."""


Payload = bytes | Parcel


def pack(value: object, to_cpu: bool = False) -> bytes | Packed:
    kind = type(value)
    if kind in _SCALARS or (kind is str and len(value) < 1024):  # type: ignore[arg-type]
        return pickle.dumps(value, 5)
    stream = _Parts()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(stream, 5, buffers.append)
    pickler.shared, pickler.to_cpu = [], to_cpu
    pickler.dump(value)
    parts = _with_buffers(stream.parts, buffers) if buffers else stream.parts
    size = sum(map(len, parts))
    if size <= INLINE_BYTES and not pickler.shared:
        return b"".join(parts)
    reducers.check_size(size)
    return Packed(parts, size, pickler.shared)


def parts_of(packed: bytes | Packed) -> list[Buffer]:
    return [packed] if isinstance(packed, bytes) else packed.parts


def blobs_in(value: object) -> Iterator[Blob]:
    """Those that a payload or a result owns, or a list of such."""
    if isinstance(value, Parcel):
        value = value.body
    if isinstance(value, Blob):
        yield value
    elif isinstance(value, list):
        for part in value:
            yield from blobs_in(part)


def unpack(data: Buffer, shared: Mapping[BlobId, Any] | None = None) -> Any:
    """Arrays from `bytes` are writable copies; from a view they are as writable as the view."""
    if shared:
        token = _shared_values.set(shared)
        try:
            return unpack(data)
        finally:
            _shared_values.reset(token)
    if data[0] != ord("B"):
        return pickle.loads(data)
    view = memoryview(bytearray(data) if isinstance(data, bytes) else data)
    (count,) = struct.unpack_from("<Q", view, 1)
    parts, at = [], 9 + 8 * count
    for length in struct.unpack_from(f"<{count}Q", view, 9):
        at += -at % _ALIGNMENT
        parts.append(view[at : at + length])
        at += length
    return pickle.loads(parts[0], buffers=parts[1:])


def _with_buffers(stream: list[Buffer], buffers: list[pickle.PickleBuffer]) -> list[Buffer]:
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


def _shared_value(blob: BlobId) -> Any:
    return _shared_values.get()[blob]


class _Parts:
    """A file that keeps what is written without copying it."""

    def __init__(self) -> None:
        self.parts: list[Buffer] = []
        self.write = self.parts.append


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    shared: list[Shared]
    to_cpu: bool

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType or issubclass(kind, type):
            if reducers.is_in_script(value):
                return NotImplemented
            main = vars(sys.modules["__main__"])
            if kind is FunctionType and script.top_level and value.__globals__ is main:
                return reducers.reduce_script_function(value)
        elif kind is Shared:
            self.shared.append(value)
            return _shared_value, (value.blob.id,)
        elif kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            if value.size and value.itemsize and not value.dtype.hasobject:
                return reducers.reduce_array(value)
        elif isinstance(value, BaseException):
            return reducers.reduce_exception(value)
        elif self.to_cpu:
            return reducers.reduce_to_cpu(value)
        return super().reducer_override(value)
