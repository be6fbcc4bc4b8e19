"""Packs values into bytes, and unpacks them.

A packed value is a plain pickle, or, when it holds arrays: b"B", the number of parts and the
length of each (64 bits, little-endian), then the pickle and each array's bytes, every one at a
multiple of 64. Arrays are rebuilt over those bytes, without a copy. Checkpoints store this form.
"""

import pickle
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from ..base.errors import SerializationError
from ..base.program import script
from . import origins, reducers, tensors
from .blobs import Blob, BlobId, Buffer

INLINE_BYTES = 64 << 10
"""The largest value that travels inside a message. Larger ones travel as blobs."""

_ALIGNMENT = 64
_HAS_ARRAYS = ord("B")
_WRITTEN_IN_PYTHON = 1 << 9
"""The flag of a class that was made at run time."""
_SCALARS = frozenset({int, float, bool, complex, type(None)})
_shared_values: ContextVar[Callable[[BlobId], Any]] = ContextVar("shared_values")


class Shared:
    """The handle that `pool.put` returns. Anywhere in a task's input, it arrives as the value."""

    def __init__(
        self, blob: Blob, digest: Callable[[], bytes] | None = None, definitions: Sequence[Any] = ()
    ) -> None:
        self.blob = blob
        self.definitions = definitions
        """The user's functions and classes in the value, as in `Trace`."""
        self._digest = digest

    def __repr__(self) -> str:
        return f"<shared value of {self.blob.size:,} bytes>"

    def __deepcopy__(self, _: object) -> "Shared":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Let messages between chares carry a copy, which is valid while the original lives."""
        return Shared, (self.blob,)

    def __content_digest__(self) -> bytes:
        """Return the digest of the value, which stands for the handle in a fingerprint."""
        if self._digest is None:
            raise SerializationError("a checkpoint needs the handle that pool.put itself returned")
        return self._digest()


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
    """The caller's state that the value's code needs: see caller_state/snapshot.py."""


Payload = bytes | Parcel


@dataclass
class Trace:
    """Collects what `pack` comes across in a value."""

    definitions: list[Any] = field(default_factory=list)
    """The user's functions and classes, and whatever wraps one."""
    is_global: bool = False
    """True to pack the value as a global: see `reducers.reduce_in_global`."""
    memo: Any = None
    """The pickler's record of the objects in a global, which shows aliases."""


def pack(value: object, to_cpu: bool = False, trace: Trace | None = None) -> bytes | Packed:
    """Pickle a value. With `to_cpu`, GPU arrays in it are replaced by copies in host memory."""
    if type(value) in _SCALARS:  # Making a pickler would cost more than a short task does.
        return pickle.dumps(value, 5)
    stream = _Parts()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(stream, 5, buffers.append)
    pickler.shared, pickler.to_cpu, pickler.trace = [], to_cpu, trace or Trace()
    pickler.dump(value)
    if pickler.tensor_reducer and pickler.tensor_reducer.join_overlaps():
        stream.parts.clear()
        buffers.clear()
        pickler.clear_memo()
        pickler.dump(value)
    if trace and trace.is_global:
        trace.memo = pickler.memo
    del pickler.trace  # A reference cycle would keep all that the two hold alive.
    parts = _with_buffers(stream.parts, buffers) if buffers else stream.parts
    size = sum(map(len, parts))
    if size <= INLINE_BYTES and not pickler.shared:
        return b"".join(parts)
    reducers.check_size(size)
    return Packed(parts, size, pickler.shared)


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


def unpack(data: Buffer, shared: Callable[[BlobId], Any] | None = None) -> Any:
    """Unpickle a packed value, calling `shared` for the value behind each handle in it.

    Arrays from `bytes` are writable copies; from a view they are as writable as the view.
    """
    if shared:
        token = _shared_values.set(shared)
        try:
            return unpack(data)
        finally:
            _shared_values.reset(token)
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


def _with_buffers(stream: list[Buffer], buffers: list[pickle.PickleBuffer]) -> list[Buffer]:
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


def _shared_value(blob: BlobId) -> Any:
    if (open_shared := _shared_values.get(None)) is None:
        raise SerializationError("it holds a handle from pool.put. Return the value instead")
    return open_shared(blob)


class _Parts:
    """A file that keeps what is written without copying it."""

    def __init__(self) -> None:
        self.parts: list[Buffer] = []
        self.write = self.parts.append


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Chooses among the reducers, and notes the user's code and the shared values that it meets."""

    shared: list[Shared]
    to_cpu: bool
    trace: Trace
    tensor_reducer: tensors.TensorReducer | None = None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if kind is Shared:
            self.trace.definitions += value.definitions
            self.shared.append(value)
            return _shared_value, (value.blob.id,)
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            if value.size and value.itemsize and not value.dtype.hasobject:
                return reducers.reduce_array(value)
        elif tensors.is_from_torch(kind):
            self.tensor_reducer = self.tensor_reducer or tensors.TensorReducer(self.to_cpu)
            if reduced := self.tensor_reducer.reduce(value):
                return reduced
            return reducers.reduce_to_cpu(value) if self.to_cpu else NotImplemented
        elif self.trace.is_global and (reduced := reducers.reduce_in_global(value)):
            return reduced
        elif isinstance(value, BaseException):
            return reducers.reduce_exception(value)
        elif kind is object:
            return reducers.reduce_marker(value)
        elif kind is ModuleType and origins.is_users(vars(value)) and origins.travels(vars(value)):
            return origins.module_at, (origins.origin_of(vars(value)),)
        elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            self.trace.definitions.append(value)
            if kind is reducers.CACHED_FUNCTION and not _is_found_by_name(value):
                return reducers.reduce_cached_function(value)
        elif self.to_cpu:
            return reducers.reduce_to_cpu(value)
        return super().reducer_override(value)

    def _reduce_function(self, function: FunctionType) -> Any:
        namespace = function.__globals__
        is_users = origins.is_users(namespace)
        if not is_users and "__wrapped__" not in vars(function):
            return super().reducer_override(function)
        self.trace.definitions.append(function)
        if _is_found_by_name(function):
            return NotImplemented
        if {"registry", "dispatch"} <= vars(function).keys():
            return reducers.reduce_single_dispatch(function)
        # In the Charm4py form, a closure of an imported module brings copies of its globals.
        if is_users and (
            script.top_level is None
            or namespace["__name__"] == "__main__"
            or origins.travels(namespace)
        ):
            return reducers.reduce_users_function(function)
        return self._dynamic_function_reduce(function)

    def _reduce_class(self, cls: type) -> Any:
        is_homeless = cls.__module__ not in sys.modules and cls.__flags__ & _WRITTEN_IN_PYTHON
        if not is_homeless and not origins.is_users(origins.namespace_of_class(cls)):
            return super().reducer_override(cls)
        self.trace.definitions.append(cls)
        return NotImplemented if _is_found_by_name(cls) else reducers.reduce_class(cls)


def _is_found_by_name(definition: Any) -> bool:
    """Return whether every other process has this function or class too."""
    if definition.__module__ == "__main__":
        return reducers.is_in_script(definition)
    if not reducers.has_own_name(definition):
        return False
    namespace = vars(sys.modules[definition.__module__])
    return not (origins.is_users(namespace) and origins.travels(namespace))
