"""Pickles NumPy's views so that a write shows where it would have: in the file, or in the array."""

import mmap
import os
import sys
from typing import Any

from ..base.errors import SerializationError
from .tensors import refuse_if_shared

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


class ViewJoiner:
    """Keeps the views of an array in one pickle joined, if one of them spans all of the array."""

    def __init__(self) -> None:
        self.owners: dict[int, list[Any]] = {}
        """The arrays that were met, by the id of the one that they are views of."""
        self.layout: list[tuple[int, int, tuple[int, ...]]] = []
        """Where each array lies, with its owner's number in the order of meeting."""
        self._numbers: dict[int, int] = {}
        self._joined: set[int] = set()

    def reduce(self, array: Any) -> Any:
        """Return what `__reduce__` would for a joined view, and None for any other array."""
        if (
            type(array) is not sys.modules["numpy"].ndarray
            or array.dtype.hasobject
            or not array.size
        ):
            return None
        owner = _owner_of(array)
        self.owners.setdefault(id(owner), []).append(array)
        start = 0 if array is owner else array.ctypes.data - owner.ctypes.data
        number = self._numbers.setdefault(id(owner), len(self._numbers))
        self.layout.append((number, start, array.strides))
        if id(owner) not in self._joined or array is owner:
            return None
        return rebuild_view, (owner, array.shape, array.dtype, start, array.strides)

    def join(self) -> bool:
        """Choose the views to join. Return True if there are any, and a second pass is needed."""
        for key, arrays in self.owners.items():
            owner = _owner_of(arrays[0])
            spans_it = (each.nbytes == owner.nbytes and each.flags.forc for each in arrays)
            if len(arrays) > 1 and owner.flags.forc and any(spans_it):
                self._joined.add(key)
        return bool(self._joined)


def _owner_of(array: Any) -> Any:
    return array.base if type(array.base) is type(array) else array


def rebuild_view(owner: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    return type(owner)(shape, dtype, owner.ravel("K").view("u1"), start, strides)
