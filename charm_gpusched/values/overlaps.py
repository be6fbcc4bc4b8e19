"""Finds the arrays and tensors that overlap in memory, so that their copies overlap too."""

import math
import mmap
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from .reducers import check_size

T = TypeVar("T")

_FEWEST_UNCOMPARED = 64
_BYTES_FOR_EACH_PAIR = 1000
"""Comparing two views takes about as long as sending so many bytes."""
_SPARSE = 4
"""Arrays go without the gaps between their elements if their span is so many times their size."""


class View(NamedTuple):
    """Where the elements of an array or a tensor lie. All figures but the shape are in bytes."""

    start: int
    end: int
    first: int
    """The address of the first element, which is `start` unless a stride is negative."""
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def at(first: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> "View":
        start, end = first, first + itemsize
        for length, stride in zip(shape, strides, strict=True):
            if stride < 0:
                start += (length - 1) * stride
            else:
                end += (length - 1) * stride
        return View(start, end if all(shape) else start, first, itemsize, shape, strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.itemsize


class Region:
    """A stretch of memory. It is pickled once, for all the views that lie in it."""

    def __init__(self, start: int, end: int, holder: object) -> None:
        """`holder` keeps the memory alive."""
        check_size(end - start)
        self.start = start
        array = _array_at(start, (end - start,), (1,), 1, holder) if end > start else None
        self.bytes = bytearray() if array is None else array.view("u1")

    def place(self, view: View) -> tuple[int, tuple[int, ...]]:
        """Return the offset and the strides, in bytes, that a view has in the region's copy."""
        return view.first - self.start, view.strides

    def __reduce__(self) -> tuple[Any, ...]:
        return memoryview, (pickle.PickleBuffer(self.bytes),)


class Band(Region):
    """Holds a copy of some adjacent columns of a matrix, without the others between their rows."""

    def __init__(self, views: Collection[View], row_bytes: int) -> None:
        self._row_bytes, self._origin = row_bytes, min(each.first for each in views)
        rows, columns = zip(*map(self._split, views), strict=True)
        self._top = min(each.start for each in rows)
        self._height = max(each.end for each in rows) - self._top
        unit = max(math.gcd(each.itemsize, 16) for each in views)  # This keeps the views aligned.
        left = min(each.start for each in columns)
        self._left = left - (self._origin + left) % unit
        self.width = math.ceil((max(each.end for each in columns) - self._left) / unit) * unit
        self._views = views

    def place(self, view: View) -> tuple[int, tuple[int, ...]]:
        rows, columns = self._split(view)
        strides = zip(rows.strides, columns.strides, strict=True)
        offset = (rows.first - self._top) * self.width + columns.first - self._left
        return offset, tuple(down * self.width + across for down, across in strides)

    def __reduce__(self) -> tuple[Any, ...]:
        import numpy

        memory = numpy.zeros(self._height * self.width, "u1")
        for view in self._views:
            source = _stand_in(view)
            numpy.ndarray(view.shape, source.dtype, memory, *self.place(view))[...] = source
        return memoryview, (pickle.PickleBuffer(memory.data),)

    def _split(self, view: View) -> tuple[View, View]:
        """Return a view's rows, counted in rows, and its place within a row, counted in bytes."""
        size, half = self._row_bytes, self._row_bytes // 2
        row, column = divmod(view.first - self._origin + half, size)
        down = tuple(0 if stride % size else stride // size for stride in view.strides)
        across = tuple(stride if stride % size else 0 for stride in view.strides)
        return (
            View.at(row, 1, view.shape, down),
            View.at(column - half, view.itemsize, view.shape, across),
        )


class SparseRegion(Region):
    """A region that is mostly gaps, as around a row and a column. Only its views are pickled."""

    def __init__(self, start: int, end: int, views: Iterable[View], holder: object) -> None:
        self.start, self._end, self._views, self._holder = start, end, views, holder

    def __reduce__(self) -> tuple[Any, ...]:
        parts = [
            (each.first - self.start, each.strides, _stand_in(each).copy()) for each in self._views
        ]
        return rebuild_sparse, (self._end - self.start, parts)


def rebuild_sparse(size: int, parts: list[tuple[int, Any, Any]]) -> memoryview:
    import numpy

    memory = memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))  # Unused pages cost nothing.
    for offset, strides, array in parts:
        numpy.ndarray(array.shape, array.dtype, memory, offset, strides)[...] = array
    return memory


class Met(NamedTuple):
    """An array or a tensor in a pickle."""

    view: View
    value: Any
    region: Region | None
    """The region that it was pickled as a part of, if any."""


class Overlaps:
    """Notes the views in one pickle, and gives a common region to those that overlap."""

    def __init__(self) -> None:
        self.met: list[Met] = []
        self.regions: dict[View, Region] = {}
        self._earlier: list[Met] = []
        """The views of earlier passes, which are kept so that no address is used twice."""

    def note(self, view: View, value: object) -> Region | None:
        """Note an array or a tensor. Return the region to pickle it as a part of, if it has one."""
        self.met.append(Met(view, value, region := self.regions.get(view)))
        return region

    def join(self, region_for: Callable[[list[Met]], Region]) -> bool:
        """Return True if overlapping views were pickled apart. Another pass will then join them."""
        if len(self.met) < 2:
            return False
        found = False
        for places in overlapping([each.view for each in self.met]):
            group = [self.met[at] for at in places]
            if not group[0].region or any(each.region is not group[0].region for each in group):
                self.regions |= dict.fromkeys((each.view for each in group), region_for(group))
                found = True
        if found:
            self._earlier += self.met
            self.met = []
        return found


def region_of_arrays(group: Sequence[Met]) -> Region:
    """Return the kind of region that costs these arrays the least memory and traffic."""
    views = dict.fromkeys(each.view for each in group)
    row_bytes = math.gcd(*(max(map(abs, each.strides), default=0) for each in views))
    if row_bytes and 2 * (band := Band(views, row_bytes)).width <= row_bytes:
        return band
    start, end = span_of(group)
    if end - start > max(_SPARSE * sum(each.size for each in views), mmap.PAGESIZE):
        return SparseRegion(start, end, views, group)
    return Region(start, end, group)


def span_of(group: Sequence[Met]) -> tuple[int, int]:
    """Return where a region for these views starts and ends, such that they stay aligned."""
    start = min(each.view.start for each in group)
    sizes = [size for size in (16, 8, 4, 2, 1) for each in group if _is_aligned(each.view, size)]
    return start - start % sizes[0], max(each.view.end for each in group)


def _is_aligned(view: View, size: int) -> bool:
    return view.first % size == view.itemsize % size == 0


def overlapping(views: Sequence[View]) -> Iterator[list[int]]:
    """Yield the places of the views in each set that must be sent together."""
    runs: list[list[int]] = []
    end = 0
    for at in sorted(range(len(views)), key=views.__getitem__):
        if (view := views[at]).start < view.end:
            if view.start >= end:
                runs.append([])
            runs[-1].append(at)
            end = max(end, view.end)
    for run in (each for each in runs if len(each) > 1):
        span = max(views[at].end for at in run) - views[run[0]].start
        if len(run) >= _FEWEST_UNCOMPARED and len(run) ** 2 // 2 * _BYTES_FOR_EACH_PAIR > span:
            yield run
            continue
        # Two columns of a matrix lie among each other, and yet have no element in common.
        arrays = {at: _stand_in(views[at]) for at in run}
        pairs = (pair for pair in combinations(run, 2) if _share(arrays[pair[0]], arrays[pair[1]]))
        yield from (each for each in connected(run, pairs) if len(each) > 1)


def connected(members: Iterable[T], pairs: Iterable[tuple[T, T]]) -> list[list[T]]:
    """Split the members into the smallest lists that keep each pair together, in their order."""
    sets = {each: {each} for each in members}
    for pair in pairs:
        smaller, larger = sorted((sets[each] for each in pair), key=len)
        if smaller is not larger:
            larger |= smaller
            sets |= dict.fromkeys(smaller, larger)
    lists: dict[int, list[T]] = {}
    for each, joined in sets.items():
        lists.setdefault(id(joined), []).append(each)
    return list(lists.values())


def _stand_in(view: View) -> Any:
    """Return an array that lies where the view does. One on a GPU must not be read."""
    return _array_at(view.first, view.shape, view.strides, view.itemsize, None)


def _array_at(first: int, shape: Any, strides: Any, itemsize: int, holder: object) -> Any:
    import numpy

    layout = {"data": (first, False), "shape": shape, "strides": strides, "typestr": f"V{itemsize}"}
    return numpy.asarray(SimpleNamespace(__array_interface__=layout, holder=holder))


def _share(one: Any, other: Any) -> bool:
    import numpy

    try:
        return numpy.shares_memory(one, other, max_work=10_000)  # type: ignore[arg-type]
    except numpy.exceptions.TooHardError:
        return True
