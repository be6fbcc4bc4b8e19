"""Digests a value by its content, so that equal values have equal digests in every process.

A pickle will not do: its bytes depend on the hash seed, on which equal objects are the same
object, and on an array's layout. The encoding here is part of the checkpoint format: changing it
orphans every saved result.
"""

import contextlib
import copyreg
import enum
import functools
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from ...base.errors import CheckpointError, SerializationError
from ...base.processes.environment import directory
from ...base.program.bytecode import code_parts
from ...base.program.callables import cell_contents, wrapped_by
from ...base.program.user_code import is_library_class, is_standard
from ..array_views import mapping_of
from . import definitions
from .own_code import PACKAGE, FormerCode, former_releases, is_own, stored_name

_MAX_REVISITS = 200_000
"""How often objects on cycles may be encoded again, which can take exponential time."""


class Fingerprint(NamedTuple):
    """A value's digest, and what was learned while making it."""

    digests: Sequence[bytes]
    """The digest, then any others that earlier releases gave the value: see own_code.py."""
    classes: Collection[type] = ()
    """The user's classes whose objects are in the value."""


def digest(value: object, reads_memmaps: bool = False) -> bytes:
    """Return 32 bytes that equal values share. An object's class counts only by its name."""
    return Hasher(reads_memmaps=reads_memmaps).digest(value)


def code_digests(
    value: object, ignored_cells: Collection[CellType] = (), is_format_1: bool = False
) -> list[str]:
    """Return `Fingerprint.digests` in hex, counting the code of the classes of objects too."""
    digests, _ = fingerprint(value, True, ignored_cells, is_format_1=is_format_1)
    return [each.hex() for each in digests]


def fingerprint(
    value: object,
    follow_classes: bool = False,
    ignored_cells: Collection[CellType] = (),
    script: str = "__main__",
    is_format_1: bool = False,
) -> Fingerprint:
    """Digest a value. The module `script` counts as if it were the main program.

    A writable memmap counts by its file's name. Format 1 went by its content, which takes long.
    """
    if primitive := _PRIMITIVES.get(type(value)):  # Making a hasher would take most of the time.
        return Fingerprint([hashlib.sha256(primitive(value)).digest()])
    hasher = Hasher(follow_classes, ignored_cells, script)
    digests = [hasher.digest(value)]
    releases = former_releases() if hasher.has_met_own_code else []
    reads_memmaps = is_format_1 and hasher.has_met_memmap
    digests += [
        Hasher(follow_classes, ignored_cells, script, release, reads_memmaps).digest(value)
        for release in releases or ([{}] if reads_memmaps else [])
    ]
    return Fingerprint(digests, hasher.classes)


def name_of_memmap(array: Any) -> str:
    """Return the path of a memmap's file, which is relative if that lies in this directory."""
    return str(array.filename).removeprefix(f"{directory()}/")


def _leaf(tag: bytes, content: bytes | bytearray | memoryview) -> bytes:
    """Encode short content as it is, and long content hashed. No encoding begins another."""
    if len(content) <= 32:
        return b"%b%c" % (tag, len(content)) + content
    return b"%b\xff%b" % (tag, hashlib.sha256(content).digest())


def _node(tag: bytes, children: Iterable[bytes]) -> bytes:
    return _leaf(tag, b"".join(children))


_PRIMITIVES: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: _leaf(b"N", b""),
    bool: lambda value: _leaf(b"B", b"%d" % value),
    int: lambda value: _leaf(b"I", b"%x" % value),
    float: lambda value: _leaf(b"F", value.hex().encode()),
    complex: lambda value: _leaf(b"J", f"{value.real.hex()} {value.imag.hex()}".encode()),
    str: lambda value: _leaf(b"S", value.encode(errors="surrogatepass")),
    bytes: lambda value: _leaf(b"Y", value),
    bytearray: lambda value: _leaf(b"A", value),
}


class Hasher:
    """Digests one value: as this release does, or as the one whose `former_code` is given."""

    def __init__(
        self,
        follow_classes: bool = False,
        ignored_cells: Collection[CellType] = (),
        script: str = "__main__",
        former_code: Mapping[str, FormerCode] = {},
        reads_memmaps: bool = False,
    ) -> None:
        self.classes: set[type] = set()
        self.has_met_own_code = self.has_met_memmap = False
        self._reads_memmaps = reads_memmaps
        self._script = script
        self._former_code = former_code
        self._follow_classes = follow_classes
        self._ignored_cells = {id(cell) for cell in ignored_cells}
        # Definitions are referred to by name and digested side by side afterwards. Descending
        # into them would walk every path through functions that call each other.
        self._named: set[tuple[str, int]] = set()
        self._undigested: list[tuple[str, Any]] = []
        self._encoded_definitions: set[bytes] = set()
        # Objects are kept beside their ids, so that no id is used twice.
        self._finished: dict[int, tuple[object, bytes]] = {}
        self._on_cycles: dict[int, object] = {}
        self._depths: dict[int, int] = {}
        self._shallowest_reference = sys.maxsize
        self._revisits = 0

    def digest(self, value: object) -> bytes:
        try:
            root = self._encode(value)
            while self._undigested:
                name, definition = self._undigested.pop()
                encode = self._class_body if isinstance(definition, type) else self._encode
                encoded = self._encode(name) + encode(definition)
                self._encoded_definitions.add(encoded)
        except RecursionError:
            raise _unidentifiable(value, "it is nested too deeply") from None
        return hashlib.sha256(root + b"".join(sorted(self._encoded_definitions))).digest()

    def _encode(self, value: Any) -> bytes:
        if primitive := _PRIMITIVES.get(type(value)):
            return primitive(value)
        identity, depth = id(value), len(self._depths)
        if identity in self._finished:
            return self._finished[identity][1]
        if identity in self._depths:
            self._shallowest_reference = min(self._shallowest_reference, self._depths[identity])
            return _leaf(b"^", b"%x" % (depth - self._depths[identity]))
        self._revisits += identity in self._on_cycles
        if self._revisits > _MAX_REVISITS:
            raise _unidentifiable(value, "its parts refer to each other in too many ways")

        outer_reference, self._shallowest_reference = self._shallowest_reference, sys.maxsize
        self._depths[identity] = depth
        encoded = self._compound(value)
        del self._depths[identity]
        # The encoding of an object on a cycle depends on where the cycle was entered.
        if self._shallowest_reference > depth:
            self._finished[identity] = value, encoded
        else:
            self._on_cycles[identity] = value
        self._shallowest_reference = min(outer_reference, self._shallowest_reference)
        return encoded

    def _record(self, kind: str, *parts: object) -> bytes:
        return _node(b"R", map(self._encode, (kind, *parts)))

    def _compound(self, value: Any) -> bytes:
        cls = type(value)
        if cls is tuple or cls is list:
            return _node(b"T" if cls is tuple else b"L", map(self._encode, value))
        if cls is set or cls is frozenset:
            return _node(b"E" if cls is set else b"Z", sorted(map(self._encode, value)))
        if cls is dict or cls is MappingProxyType:
            return _node(b"D", sorted(self._encode(k) + self._encode(v) for k, v in value.items()))
        if hasattr(cls, "__content_digest__"):
            self.has_met_memmap |= bool(getattr(value, "memmaps", ()))
            return _leaf(b"H", value.__content_digest__(self._reads_memmaps))
        if cls is FunctionType:
            return self._function(value)
        if isinstance(value, type):
            return self._class(value, follow=_has_code_that_counts(value))
        if not self._reads_memmaps and (parts := _memmap_parts(value)):
            self.has_met_memmap = True
            return self._record(*parts)
        if parts := _builtin_parts(value) or _numpy_parts(value) or _torch_parts(value):
            return self._record(*parts)
        if cls is memoryview:
            return _leaf(b"Y", value.cast("B") if value.c_contiguous else value.tobytes())
        return _node(b"O", [self._class_of_object(cls), self._object(value)])

    def _function(self, function: FunctionType) -> bytes:
        code, wrapped = function.__code__, wrapped_by(function)
        if is_standard(code.co_filename) and (wrapped or not function.__closure__):
            overloads = vars(function).get("registry")  # functools.singledispatch has these.
            return self._record("standard", stored_name(function), wrapped, overloads)
        closure = [
            () if id(cell) in self._ignored_cells else cell_contents(cell)
            for cell in function.__closure__ or ()
        ]
        if is_own(function.__globals__.get("__name__")):
            former = self._meet_own_code(function)
            return former or self._record("own function", function.__qualname__, closure, wrapped)
        for name, neighbour in definitions.neighbours(function):
            self._follow(name, neighbour)
        defaults = function.__defaults__, function.__kwdefaults__
        return self._record("function", function.__qualname__, code, defaults, closure, wrapped)

    def _follow(self, name: str, definition: object) -> None:
        if (name, id(definition)) not in self._named:
            self._named.add((name, id(definition)))
            self._undigested.append((name, definition))

    def _meet_own_code(self, definition: Any) -> bytes | None:
        """Count it as the earlier release did, if one is imitated. Return its encoding there."""
        self.has_met_own_code = True
        if former := self._former_code.get(definition.__qualname__):
            self._encoded_definitions.update(former.neighbours)
            return former.encoding
        return None

    def _class(self, cls: type, follow: bool) -> bytes:
        """Encode a class by its name. With `follow`, its code is digested too."""
        if "<locals>" in cls.__qualname__ and not is_library_class(cls):
            return self._class_body(cls)  # One factory makes many classes of one name.
        if follow and is_own(cls.__module__):
            self._meet_own_code(cls)
        elif follow:
            self._follow(stored_name(cls), cls)
        return self._record("class", self._name(cls))

    def _name(self, definition: Any) -> str:
        is_in_script = definition.__module__ == self._script
        return f"__main__.{definition.__qualname__}" if is_in_script else stored_name(definition)

    def _class_of_object(self, cls: type) -> bytes:
        if not is_library_class(cls):
            self.classes.add(cls)
        return self._class(cls, follow=self._follow_classes and _has_code_that_counts(cls))

    def _class_body(self, cls: type) -> bytes:
        bases = [
            self._class(base, _has_code_that_counts(base) or base.__module__ == cls.__module__)
            for base in cls.__bases__
        ]
        return self._record("class body", stored_name(cls), bases, definitions.class_parts(cls))

    def _object(self, value: Any) -> bytes:
        cls = type(value)
        if isinstance(value, enum.Enum):
            return self._record("member", value.name, value.value)
        if isinstance(value, set | frozenset):
            return self._record("set", set(value), getattr(value, "__dict__", None))
        wrapped = wrapped_by(value)
        if (
            wrapped is not None
            and is_library_class(cls)
            and not isinstance(value, functools.partial)
        ):
            return self._record("wrapper", wrapped)  # The rest is caches and compiled code.
        try:
            reducer = copyreg.dispatch_table.get(cls)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except RecursionError:
            raise
        except Exception as error:
            raise _unidentifiable(value, str(error)) from error
        if isinstance(reduced, str):
            module = getattr(value, "__module__", None)
            return self._record("global", PACKAGE if is_own(module) else module, reduced, wrapped)

        padded: list[Any] = [*reduced, None, None, None]
        build, arguments, state, elements, pairs = padded[:5]
        if isinstance(build, type | FunctionType) and "<" not in build.__qualname__:
            build = self._name(build)
        # The class has been counted already, and only by its name.
        arguments = [() if argument is cls else (argument,) for argument in arguments]
        pairs = list(pairs or ())
        if isinstance(value, dict) and not isinstance(value, OrderedDict):
            pairs = dict(pairs)
        state = _without_cached(cls, state)
        return self._record("reduced", build, arguments, state, list(elements or ()), pairs)


def _has_code_that_counts(cls: type) -> bool:
    """Return True for the user's classes, and for ours, whose code earlier releases counted."""
    return not is_library_class(cls) or is_own(cls.__module__)


def _without_cached(cls: type, state: object) -> object:
    """Drop cached properties from an object's state, so that reading one changes nothing."""
    if type(state) is not dict:
        return state
    return {
        name: value
        for name, value in state.items()
        if not isinstance(getattr(cls, str(name), None), functools.cached_property)
    } or None


def _builtin_parts(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, CodeType):
        return "code", *code_parts(value)
    if isinstance(value, MethodType):
        return "method", value.__func__, value.__self__
    if type(value) is functools.partial:
        return "partial", value.func, value.args, value.keywords
    if isinstance(value, ModuleType):
        return "module", value.__name__
    if isinstance(value, PurePath):
        return "path", str(value)
    return None


def _memmap_parts(value: Any) -> tuple[Any, ...] | None:
    """Return which part of which file a writable memmap or a view of one is, or else None."""
    with contextlib.suppress(SerializationError):
        if (root := mapping_of(value)) is not None and value.flags.writeable:
            start = root.offset + value.ctypes.data - root.ctypes.data
            layout = start, str(value.dtype), value.shape, value.strides
            return "memmap", name_of_memmap(root), layout
    return None


def _numpy_parts(value: Any) -> tuple[Any, ...] | None:
    """Return what identifies a NumPy array or scalar, or None for anything else."""
    numpy = sys.modules.get("numpy")  # If nothing has imported it, this is no array.
    if numpy is None:
        return None
    if isinstance(value, numpy.generic):
        return "numpy scalar", numpy.asarray(value)
    if isinstance(value, numpy.ma.MaskedArray if "numpy.ma" in sys.modules else ()):
        return "masked array", value.filled(), numpy.ma.getmaskarray(value)
    if type(value) not in (numpy.ndarray, numpy.memmap):
        return None
    dtype = value.dtype
    # Records and long doubles have padding, whose bytes are arbitrary.
    if dtype.names:
        return "records", value.shape, [(name, value[name]) for name in dtype.names]
    if dtype.char in "gG":
        return "array", dtype.str, value.shape, value.astype(str).tolist()
    if dtype.hasobject or not value.nbytes:
        return "array", dtype.str, value.shape, value.tolist()
    content = numpy.ascontiguousarray(value).reshape(-1).view(numpy.uint8)
    return "array", dtype.str, value.shape, memoryview(content)


def _torch_parts(value: Any) -> tuple[Any, ...] | None:
    """Return what identifies a PyTorch tensor, or None for anything else."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return None
    try:
        tensor = value.detach().cpu()
        header = str(tensor.dtype), tuple(tensor.shape), value.requires_grad
        if tensor.is_quantized:
            return "quantized tensor", header, tensor.dequantize()
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse().coalesce()
            return "sparse tensor", header, str(tensor.layout), sparse.indices(), sparse.values()
        flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
        # As bytes, since NumPy lacks types such as bfloat16. A lone element may have any stride.
        return "tensor", header, flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    except (RuntimeError, TypeError, ValueError) as error:
        raise _unidentifiable(value, str(error)) from error


def _unidentifiable(value: object, reason: str) -> CheckpointError:
    return CheckpointError(
        f"A checkpoint cannot identify a {stored_name(type(value))} by its content: {reason}. "
        "Pass plain data instead, such as a name or a path, and build the object in the task."
    )
