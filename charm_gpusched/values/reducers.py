"""Pickles the values for which the standard way loses something.

Each `reduce_*` function returns what `__reduce__` would, and names a `rebuild_*` function that
undoes it. Checkpoints store those names and their arguments: see checkpoint/stored_names.py.

cloudpickle has no public way to send a class by value, so pyproject.toml pins its version.
"""

import copyreg
import enum
import functools
import marshal
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from cloudpickle import cloudpickle as _cloudpickle

from ..base.errors import SerializationError
from ..base.program import script
from ..base.program.callables import cell_contents
from ..base.text import format_size
from . import origins
from .host_copies import on_host

MAX_BYTES = 64 << 30
"""The largest item, result or shared value."""
CACHED_FUNCTION: type = type(functools.cache(abs))

_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__"),
)
_FUNCTION_DICTS = "__dict__", "__annotations__"
_PICKLING_METHODS = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"
_sent: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes that have left this process by value."""
_received: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes that a caller has sent to this process."""
_markers: dict[bytes, object] = {}
_marker_names: dict[int, bytes] = {}


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise SerializationError(
            f"it has {format_size(size)}, and the limit for one value is {format_size(MAX_BYTES)}. "
            "Split it, or pass the path of a file"
        )


def reduce_array(array: Any) -> Any:
    """Pickle the bytes as they are. NumPy would copy datetimes, and swap some big-endian arrays."""
    check_size(array.nbytes)
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    raw = array.ravel(order).view("u1")
    return rebuild_array, (pickle.PickleBuffer(raw), array.dtype, array.shape, order)


def rebuild_array(buffer: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, buffer, order=order)


def reduce_exception(error: BaseException) -> Any:
    """Bypass an exception's own constructor, which pickle would wrongly call with `args`."""
    kind = type(error)
    own = [
        name
        for name in ("__init__", "__new__", "__reduce__", "__reduce_ex__")
        if _is_in_python(kind, name)
    ]
    if not own or own[-1].startswith("__reduce"):
        return NotImplemented
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    state = vars(error) | {
        n: getattr(error, n) for n in slots if hasattr(error, n) and n[:2] != "__"
    }
    return rebuild_exception, (kind, error.__reduce__()[1]), state


def rebuild_exception(kind: Any, arguments: tuple[Any, ...]) -> Any:
    base = next(b for b in kind.__mro__ if b.__module__ == "builtins")
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def _is_in_python(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name), FunctionType)


def reduce_attributes(value: Any) -> Any:
    """Add the attributes of the user's subclass if its base omits them, as an array does."""
    kind: Any = type(value)
    if kind.__reduce__ is object.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__:
        return NotImplemented
    if not _inherits_pickling(kind) or not vars(value):
        return NotImplemented
    reduced: Any = value.__reduce_ex__(5)
    if isinstance(reduced, str) or len(reduced) > 5:
        return reduced
    padded: list[Any] = [*reduced, None, None, None]
    make, arguments, state, elements, pairs = padded[:5]
    is_copy = any(each is kind for each in (make, *arguments))  # A logger, for one, is looked up.
    is_opaque = state is None or (type(state) is not dict and hasattr(kind, "__setstate__"))
    if is_copy and is_opaque:
        return make, arguments, (state, vars(value)), elements, pairs, rebuild_attributes
    return reduced


def _inherits_pickling(kind: type) -> bool:
    """Return True for a class of the user's that has attributes, and no pickling of its own."""
    if not (kind.__dictoffset__ and origins.is_users_class(kind)) or issubclass(kind, enum.Enum):
        return False
    own = {name for base in filter(origins.is_users_class, kind.__mro__) for name in vars(base)}
    return own.isdisjoint(_PICKLING_METHODS) and kind not in copyreg.dispatch_table


def rebuild_attributes(value: Any, state: tuple[Any, dict[str, Any]]) -> None:
    inherited, attributes = state
    if inherited is not None:
        value.__setstate__(inherited)
    vars(value).update(attributes)


def is_in_script(definition: Any) -> bool:
    """Return whether every process finds this function or class in the script, by its name."""
    if script.top_level is None or getattr(definition, "__module__", None) != "__main__":
        return False
    first, *rest = getattr(definition, "__qualname__", "").split(".")
    found = script.top_level.get(first)
    if found is not vars(sys.modules["__main__"]).get(first):
        return False
    for name in rest:
        found = getattr(found, name, None)
    return found is definition


def is_found_by_name(definition: Any) -> bool:
    """Return whether every other process has this function or class too."""
    if getattr(definition, "__module__", None) == "__main__":
        return is_in_script(definition)
    if not has_own_name(definition):
        return False
    namespace = vars(sys.modules[definition.__module__])
    return not (origins.is_users(namespace) and origins.travels(namespace))


def reduce_module(module: ModuleType) -> Any:
    """Pickle a module as its name, also one of a class of its own, as `torch.backends.cudnn` is."""
    namespace = object.__getattribute__(module, "__dict__")
    if origins.is_users(namespace):
        return origins.module_at, (origins.origin_of(namespace),)
    name = namespace.get("__name__")
    return (origins.module_at, (origins.Origin(name),)) if name in sys.modules else NotImplemented


def reduce_users_function(function: FunctionType) -> Any:
    """Pickle a function by value, to run with the receiver's globals.

    cloudpickle would add copies of the sender's to every call, hiding what an initializer assigns.
    """
    arguments = *function_skeleton(function), function.__closure__
    state = (), function_state(function)[1]
    return rebuild_function, arguments, state, None, None, rebuild_function_state


def function_skeleton(function: FunctionType) -> tuple[bytes, str, str]:
    """Return the arguments of `rebuild_function`: the code, and where its globals are."""
    code = function.__code__
    return _marshalled(code, code.co_filename), *origins.origin_of(function.__globals__)


def function_state(function: FunctionType) -> tuple[Any, Any]:
    """Return the contents of a function's closure and its attributes, as tuples of pairs."""
    cells = enumerate(function.__closure__ or ())
    contents = [(position, value) for position, cell in cells for value in cell_contents(cell)]
    attributes = [(name, getattr(function, name)) for name in _FUNCTION_ATTRIBUTES]
    attributes += [(name, tuple(getattr(function, name).items())) for name in _FUNCTION_DICTS]
    return tuple(contents), tuple(attributes)


def reduce_cell(cell: CellType) -> Any:
    """Pickle a closure's cell, which may hold the very function that it belongs to."""
    return rebuild_cell, (), cell_contents(cell) or None, None, None, rebuild_cell_state


def rebuild_cell() -> CellType:
    return CellType()


def rebuild_cell_state(cell: CellType, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


@functools.lru_cache(4096)
def _marshalled(code: CodeType, _file: str) -> bytes:
    """Marshal code, with its file name. The cache keeps the bytes, and so checksums, stable."""
    return marshal.dumps(code)


def rebuild_function(
    marshalled: bytes, module: str = "__main__", file: str = "", cells: Any = None
) -> FunctionType:
    code = marshal.loads(marshalled)
    cells = cells or tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, origins.namespace_at(origins.Origin(module, file)), closure=cells)


def rebuild_function_state(function: Any, state: tuple[Any, Any]) -> None:
    contents, attributes = map(dict, state)
    for position, value in contents.items():
        function.__closure__[position].cell_contents = value
    for name, value in attributes.items():
        setattr(function, name, dict(value) if name in _FUNCTION_DICTS else value)


def has_own_name(definition: Any) -> bool:
    """Return whether its module holds a definition under the name that it was defined with."""
    name = getattr(definition, "__qualname__", "")
    return look_up(getattr(definition, "__module__", ""), name) is definition


def look_up(module: str, qualified_name: str) -> Any:
    found = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def reduce_class(cls: type) -> Any:
    """Pickle a class by value, with an id by which its home process knows it again."""
    if cls in _received and "<locals>" not in cls.__qualname__ and script.in_task_process():
        known_as = _cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS[cls]
        return rebuild_callers_class, (known_as, cls.__module__, cls.__qualname__)
    if cls not in _received:
        _sent.add(cls)
    return *_cloudpickle._dynamic_class_reduce(cls)[:5], rebuild_class_state


def rebuild_class_state(cls: type, state: tuple[dict[str, Any], Any]) -> None:
    """Set the attributes of a class that is new to this process."""
    if cls not in _sent and cls not in _received:
        _cloudpickle._class_setstate(cls, state)


def class_skeleton(cls: type) -> tuple[str, Any, Any]:
    """Return a class's id, and a function with its arguments that makes it without attributes."""
    if cls not in _received:
        _sent.add(cls)
    if issubclass(cls, enum.Enum):
        make, arguments = _cloudpickle._make_skeleton_enum, _cloudpickle._enum_getnewargs(cls)
    else:
        make, arguments = _cloudpickle._make_skeleton_class, _cloudpickle._class_getnewargs(cls)
    return _cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS[cls], make, arguments


def class_attributes(cls: type) -> dict[str, Any]:
    """Return the attributes that a class from `class_skeleton` lacks."""
    attributes: dict[str, Any] = _cloudpickle._dynamic_class_reduce(cls)[2][0]
    attributes.pop("__slotnames__", None)  # pickle adds this one, at a time of its own choosing.
    return attributes


def class_with_id(known_as: str, make: Callable[[], type]) -> type:
    """Return this process's one class for the sender's, and `make` it if there is none yet."""
    if (cls := _cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(known_as)) is None:
        _received.add(cls := make())
    return cls  # type: ignore[no-any-return]


def rebuild_callers_class(known_as: str, module: str, qualified_name: str) -> Any:
    """Find the caller's class by its id, or by its name in a later run that loads a checkpoint."""
    cls = _cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(known_as)
    if cls is None and (cls := look_up(module, qualified_name)) is None:
        raise AttributeError(f"{module} has no class {qualified_name}")
    return cls


def reduce_cached_function(cached: Any) -> Any:
    """Pickle a function under `functools.cache` by value, with an empty cache."""
    arguments = cached.__wrapped__, cached.cache_parameters()
    return rebuild_cached_function, arguments


def rebuild_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def is_single_dispatch(function: Any) -> bool:
    return "registry" in vars(function) and "dispatch" in vars(function)


def reduce_single_dispatch(function: Any) -> Any:
    """Pickle a `functools.singledispatch` function without its cache, which cannot be pickled."""
    registry = dict(function.registry)
    return functools.singledispatch, (function.__wrapped__,), registry, None, None, rebuild_registry


def rebuild_registry(function: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        function.register(kind, implementation)


def reduce_marker(marker: object) -> Any:
    """Give a bare `object()` a name, so that all its copies in a process are one object."""
    if id(marker) not in _marker_names:
        name = os.urandom(12)
        _markers[name], _marker_names[id(marker)] = marker, name
    return rebuild_marker, (_marker_names[id(marker)],)


def rebuild_marker(name: bytes) -> object:
    marker = _markers.setdefault(name, object())
    _marker_names[id(marker)] = name
    return marker


def reduce_to_cpu(value: Any) -> Any:
    """Pickle a GPU array as a copy in host memory: the caller should not need or take a GPU."""
    copy = on_host(value)
    return NotImplemented if copy is value else (rebuild_as_is, (copy,))


def rebuild_as_is(value: Any) -> Any:
    return value
