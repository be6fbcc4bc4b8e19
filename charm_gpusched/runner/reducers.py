"""How values are pickled where the standard way loses something.

Checkpoints hold the names of the `rebuild_*` functions: never rename, move or change them.
"""

import importlib
import marshal
import pickle
import sys
from types import CellType, FunctionType
from typing import Any

from ..core.errors import SerializationError
from ..core.text import format_size
from . import script
from .host_copies import on_host

MAX_BYTES = 64 << 30
"""The largest item, result or shared value."""

_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise SerializationError(
            f"it has {format_size(size)}, and the limit for one value is {format_size(MAX_BYTES)}. "
            "Split it, or pass the path of a file"
        )


def reduce_array(array: Any) -> Any:
    """NumPy's own pickling turns some big-endian arrays native, and copies datetimes."""
    check_size(array.nbytes)
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    raw = array.ravel(order).view("u1")
    return rebuild_array, (pickle.PickleBuffer(raw), array.dtype, array.shape, order)


def rebuild_array(buffer: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, buffer, order=order)


def reduce_exception(error: BaseException) -> Any:
    """Pickle calls the constructor with `args`, which is wrong for most that define their own."""
    kind = type(error)
    own = [
        name for name in ("__init__", "__new__", "__reduce__", "__reduce_ex__") if _own(kind, name)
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


def _own(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name), FunctionType)


def is_in_script(definition: Any) -> bool:
    """Whether every process finds this function or class in the script, under its own name."""
    if script.top_level is None or getattr(definition, "__module__", None) != "__main__":
        return False
    first, *rest = definition.__qualname__.split(".")
    found = script.top_level.get(first)
    if found is not vars(sys.modules["__main__"]).get(first):
        return False
    for name in rest:
        found = getattr(found, name, None)
    return found is definition


def reduce_script_function(function: FunctionType) -> Any:
    """A lambda or closure of the script, by value but with the receiver's globals.

    cloudpickle would send copies of the sender's, hiding what an initializer assigns.
    """
    cells = function.__closure__ or ()
    contents = {}
    for position, cell in enumerate(cells):
        try:
            contents[position] = cell.cell_contents
        except ValueError:
            continue  # Not assigned yet.
    state = contents, {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    code = marshal.dumps(function.__code__)  # cloudpickle would drop the file name from tracebacks.
    return rebuild_function, (code,), state, None, None, rebuild_function_state


def rebuild_function(marshalled: bytes) -> FunctionType:
    code = marshal.loads(marshalled)
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(importlib.import_module("__main__")), closure=cells)


def rebuild_function_state(function: Any, state: tuple[dict[int, Any], dict[str, Any]]) -> None:
    contents, attributes = state
    for position, value in contents.items():
        function.__closure__[position].cell_contents = value
    for name, value in attributes.items():
        setattr(function, name, value)


def reduce_to_cpu(value: Any) -> Any:
    """A GPU array as a copy in host memory: the caller may have no GPU, and should not take one."""
    copy = on_host(value)
    return NotImplemented if copy is value else (rebuild_as_is, (copy,))


def rebuild_as_is(value: Any) -> Any:
    return value
