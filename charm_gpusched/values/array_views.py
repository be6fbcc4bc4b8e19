"""Pickles NumPy's views so that a write shows where it would have: in the file, or in the array."""

import mmap
import os
import sys
import weakref
from typing import Any

from ..base.errors import SerializationError
from . import origins
from .overlaps import Overlaps, View
from .reducers import rebuild_attributes
from .tensors import refuse_if_shared

_PICKLING = "__reduce__", "__reduce_ex__", "__setstate__"
_WRITABLE = 0x400
"""The bit among an array's flags. `flags.writeable` warns of one from `broadcast_arrays`."""
_REFUSAL = (
    "it holds an array in shared memory that tasks cannot open by a file's name, and what they "
    "write to it would be lost. If they only read it, pass its copy(). Otherwise use a numpy.memmap"
)


def mapping_of(value: Any) -> Any:
    """Return the `numpy.memmap` that an array is a view of, or None if it is to go as a copy."""
    numpy = sys.modules.get("numpy")
    if (
        not numpy
        or not issubclass(type(value), numpy.ndarray)
        or not value.size
        or value.base is None
    ):
        return None
    root = owner = value
    # Views by strides and by buffers have other objects between them and the memory.
    while (
        base := owner.obj if type(owner) is memoryview else getattr(owner, "base", None)
    ) is not None:
        root, owner = owner, base
    if (
        issubclass(type(owner), getattr(sys.modules.get("torch"), "Tensor", ()))
        and owner.is_shared()
    ):
        refuse_if_shared(owner.untyped_storage())
    if type(owner) is not mmap.mmap or "ACCESS_COPY" in repr(owner):
        return None
    if isinstance(root, numpy.memmap) and root.filename and os.path.exists(root.filename):
        return (
            root
            if type(value) in (numpy.ndarray, numpy.memmap)
            else _refuse_unless_read_only(value)
        )
    return _refuse_unless_read_only(value)


def _refuse_unless_read_only(array: Any) -> None:
    if array.flags.writeable:
        raise SerializationError(_REFUSAL)


def reduce_mapped(array: Any, root: Any) -> Any:
    """Pickle a view of a memmap as the name of the file."""
    mode = "r+" if array.flags.writeable else "r"
    region = os.fspath(root.filename), "u1", mode, root.offset, root.nbytes
    start = array.ctypes.data - root.ctypes.data
    return rebuild_mapped, (region, type(array), array.shape, array.dtype, start, array.strides)


def rebuild_mapped(region: Any, kind: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    import numpy

    path, _, _, offset, size = region
    if not os.path.exists(path) or os.path.getsize(path) < offset + size:
        raise SerializationError(
            f"it holds a memmap of {path}, which {os.uname().nodename} lacks or has cut short. "
            "Keep the file where every host sees it, or pass numpy.array() of it"
        )
    whole = numpy.memmap(*region)
    array = numpy.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is numpy.memmap:
        vars(array).update(vars(whole))
    return array


def reduce_view(array: Any, overlaps: Overlaps) -> Any:
    """Note an array. Return what `__reduce__` would if it overlaps another, and otherwise None."""
    kind, plain = type(array), sys.modules["numpy"].ndarray
    is_usual = kind is plain or all(getattr(kind, n) is getattr(plain, n) for n in _PICKLING)
    if not is_usual or array.dtype.hasobject or not array.nbytes:
        return None
    view = View.at(array.__array_interface__["data"][0], array.itemsize, array.shape, array.strides)
    if not (region := overlaps.note(view, array)):
        return None
    layout = array.shape, array.dtype, *region.place(view)
    reduced = rebuild_view, (region, kind, bool(array.flags.num & _WRITABLE), *layout)
    if origins.is_users_class(kind) and (attributes := getattr(array, "__dict__", None)):
        return *reduced, (None, attributes), None, None, rebuild_attributes
    return reduced


def rebuild_view(
    memory: Any, kind: Any, is_writable: bool, shape: Any, dtype: Any, *at: Any
) -> Any:
    import numpy

    if type(memory) is not memoryview:  # It is a storage, as a tensor lies in it too.
        torch = sys.modules["torch"]
        memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory).numpy()
    array = numpy.ndarray.__new__(kind, shape, dtype, memory, *at)
    array.flags.writeable &= is_writable
    return array


def reduce_frame(value: Any) -> Any:
    """Have a frame of pandas' copy its data before a write, as it may share that with another.

    pandas knows which frames do, but a pickle forgets it. Return None for any other value.
    """
    pandas: Any = sys.modules.get("pandas")
    if hasattr(pandas, "Series") and issubclass(type(value), pandas.DataFrame | pandas.Series):
        make, arguments, *state = value.__reduce_ex__(5)[:3]
        return (make, arguments, *state, None, None, _rebuild_frame_state) if state else None
    return None


def _rebuild_frame_state(frame: Any, state: object) -> None:
    frame.__setstate__(state)
    weakref.finalize(frame, id, frame.copy(deep=False))  # This keeps a twin alive.
