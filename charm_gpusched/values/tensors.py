"""Pickles PyTorch's tensors as arrays are pickled: only their own bytes, and those out of band.

PyTorch's own pickle holds a copy of the whole storage and its address, separates views of one
storage, and forgets a parameter's class. Checkpoints store the names and arguments of the
`rebuild_*` functions here. PyTorch is imported only to rebuild.
"""

import os
import pickle
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from operator import methodcaller
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..base.errors import SerializationError
from ..base.processes.mappings import mapped_ranges

_ALIGNMENT = 64
"""That of PyTorch's own memory. With another, some libraries round differently."""
_LARGEST_COPIED = 4096
"""Small tensors get memory of their own, which can be resized and keeps no mapping alive."""
_MOST_COMPARED = 64
"""More interleaved views than this are sent together, as comparing each pair takes too long."""


def is_from_torch(kind: type) -> bool:
    """Return True if objects of this class are for `TensorReducer`."""
    torch: Any = sys.modules.get("torch")
    return hasattr(torch, "nn") and issubclass(
        kind, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage, torch.device)
    )


class _View(NamedTuple):
    """Where a tensor's elements lie in its storage. All figures are in bytes."""

    start: int
    end: int
    size: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Region:
    """A stretch of a storage. It is pickled once, for all the tensors that lie in it."""

    def __init__(self, storage: Any, start: int, end: int, to_cpu: bool) -> None:
        import numpy

        self.start = start
        self._gpu = None if to_cpu else _gpu_of(storage)
        part = storage[start:end].cpu()
        # Not Tensor.numpy, which would forbid resizing the user's tensor from then on.
        interface = {"data": (part.data_ptr(), False), "shape": (part.nbytes(),), "typestr": "u1"}
        holder = SimpleNamespace(__array_interface__=interface, storage=part)
        self._bytes = numpy.asarray(holder) if part.nbytes() else bytearray()

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_storage, (pickle.PickleBuffer(self._bytes), self._gpu)  # type: ignore[arg-type]


class _Placed(NamedTuple):
    """What a view becomes in the pickle. The offset and the strides count elements."""

    region: _Region
    offset: int
    strides: tuple[int, ...]


class TensorReducer:
    """Reduces the tensors of one value. With `to_cpu`, the value is a task's result."""

    def __init__(self, to_cpu: bool) -> None:
        self._to_cpu = to_cpu
        # The storages are kept, so that no address is used twice.
        self.storages: dict[tuple[int, int], Any] = {}
        self._views: defaultdict[tuple[int, int], dict[_View, _Placed]] = defaultdict(dict)
        self.layout: list[tuple[int, _View]] = []
        """Where each tensor lies, with its storage's number in the order of meeting."""
        self._numbers: dict[tuple[int, int], int] = {}

    def reduce(self, value: Any) -> Any:
        """Return what `__reduce__` would, or None to leave the value to PyTorch."""
        torch = sys.modules["torch"]
        if isinstance(value, torch.device):
            is_moved = value.type == "cuda" and value.index and not self._to_cpu
            return (rebuild_device, (value.index,)) if is_moved else None
        if isinstance(value, torch.TypedStorage):  # Its public attributes print a warning.
            return rebuild_typed_storage, (value._untyped_storage, value.dtype)
        if value.device.type not in ("cpu", "cuda"):
            return None
        with torch._C.DisableTorchFunction():
            if isinstance(value, torch.Tensor):
                return self._reduce_tensor(value)
            whole = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)
            return methodcaller("untyped_storage"), (whole,)

    def join_overlaps(self) -> bool:
        """Give overlapping tensors one region. After True, the value must be pickled again."""
        found = False
        for key, views in self._views.items():
            for group in _overlapping(list(views)):
                found = True
                start = group[0].start - group[0].start % max(view.itemsize for view in group)
                end = max(view.end for view in group)
                region = _Region(self.storages[key], start, end, self._to_cpu)
                views.update((view, _within(region, view)) for view in group)
        return found

    def _reduce_tensor(self, tensor: Any) -> Any:
        torch, kind = sys.modules["torch"], type(tensor)
        usual = torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__
        is_wrapper = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or kind.__reduce_ex__ not in usual:
            return None
        attributes = torch._utils._get_obj_state(tensor)
        if kind is not torch.Tensor or attributes or tensor.requires_grad:
            # A result leaves its graph behind, and so its gradient and hooks, as in torch.save.
            is_leaf = tensor.requires_grad and tensor.is_leaf
            arguments = kind, tensor.detach(), is_leaf if self._to_cpu else tensor.requires_grad
            state = attributes, _autograd_state(tensor) if is_leaf and not self._to_cpu else None
            return rebuild_subclass, arguments, state, None, None, rebuild_tensor_state
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return None  # PyTorch makes these from tensors or storages, which come back here.
        if tensor.is_conj() or tensor.is_neg():
            return None
        region, offset, strides = self._place(tensor)
        return rebuild_tensor, (region, tensor.dtype, offset, tuple(tensor.shape), strides)

    def _place(self, tensor: Any) -> _Placed:
        storage, view = tensor.untyped_storage(), _view_of(tensor)
        key = storage.data_ptr(), storage.nbytes()
        if key not in self.storages:
            if not self._to_cpu:
                refuse_if_shared(storage)
            self.storages[key] = storage
        self.layout.append((self._numbers.setdefault(key, len(self._numbers)), view))
        if view not in (views := self._views[key]):
            if view.end - view.start > view.size:  # Other elements lie between its own.
                tensor = tensor.clone()
            own = _view_of(tensor)
            region = _Region(tensor.untyped_storage(), own.start, own.end, self._to_cpu)
            views[view] = _within(region, own)
        return views[view]


def _view_of(tensor: Any) -> _View:
    itemsize, shape = tensor.element_size(), tuple(tensor.shape)
    start, size = tensor.storage_offset() * itemsize, tensor.numel() * itemsize
    strides = tuple(stride * itemsize for stride in tensor.stride())
    last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return _View(start, start + last + itemsize if size else start, size, itemsize, shape, strides)


def _within(region: _Region, view: _View) -> _Placed:
    strides = tuple(stride // view.itemsize for stride in view.strides)
    return _Placed(region, (view.start - region.start) // view.itemsize, strides)


def _overlapping(views: list[_View]) -> Iterator[list[_View]]:
    """Yield the groups of views that must be sent together, each in the order of their starts."""
    groups: list[list[_View]] = []
    end = 0
    for view in sorted(view for view in views if view.size):
        if view.start >= end:
            groups.append([])
        groups[-1].append(view)
        end = max(end, view.end)
    for group in groups:
        # Two columns of a matrix lie among each other, and yet have no element in common.
        if len(group) > _MOST_COMPARED or any(_share(*pair) for pair in combinations(group, 2)):
            yield group


def _share(one: _View, other: _View) -> bool:
    """Ask NumPy whether two views have a byte in common, through arrays that are never read."""
    import numpy

    def stand_in(view: _View) -> Any:
        layout = {"shape": view.shape, "strides": view.strides, "typestr": f"V{view.itemsize}"}
        layout["data"] = _ALIGNMENT + view.start, True
        return numpy.asarray(SimpleNamespace(__array_interface__=layout))

    try:
        return numpy.shares_memory(stand_in(one), stand_in(other), max_work=10_000)  # type: ignore[arg-type]
    except numpy.exceptions.TooHardError:
        return True


def _autograd_state(tensor: Any) -> tuple[Any, list[Any], list[Any]]:
    hooks = tensor._backward_hooks, getattr(tensor, "_post_accumulate_grad_hooks", None)
    before, after = (list((each or {}).values()) for each in hooks)
    return tensor.grad, before, after


def _gpu_of(storage: Any) -> int | None:
    return storage.device.index if storage.is_cuda else None


def refuse_if_shared(storage: Any) -> None:
    """Raise if the storage is memory through which the caller expects to see others' writes."""
    is_private = storage.resizable() or hasattr(storage, "_is_rebuilt")
    if storage.is_cuda or not storage.nbytes() or (is_private and not storage.is_shared()):
        return
    mapped = next(each for each in mapped_ranges() if storage.data_ptr() < each.end)
    # A DataLoader's batch is in a file that its worker has made, only to hand the batch over.
    maker = re.search(r"/torch_(\d+)_", mapped.name)
    if not mapped.writes_through or (maker and int(maker[1]) != os.getpid()) or storage.is_pinned():
        return
    raise SerializationError(
        "it holds a tensor in shared memory, and what tasks write to that would be lost. If they "
        "only read it, leave out share_memory_() or pass its clone(). Otherwise return the "
        "values, or pass a numpy.memmap and call torch.from_numpy in the task"
    )


def rebuild_storage(buffer: Any, gpu: int | None) -> Any:
    import torch

    view = memoryview(buffer)
    if not view.nbytes:
        data = torch.empty(0, dtype=torch.uint8, device="cpu")
    else:  # A tensor cannot be read-only, so a write to such memory would crash.
        data = torch.frombuffer(bytearray(view) if view.readonly else view, dtype=torch.uint8)
    if gpu is not None:
        if not torch.cuda.device_count():
            raise SerializationError(
                "it holds a CUDA tensor, and the task has no GPU. Pass its cpu()"
            )
        data = data.to(rebuild_device(gpu))
    elif view.nbytes <= _LARGEST_COPIED or data.data_ptr() % _ALIGNMENT:
        data = data.clone()
    storage: Any = data.untyped_storage()
    storage._is_rebuilt = True  # That saves searching the mappings if it is sent on.
    return storage


def rebuild_device(index: int) -> Any:
    """Return the task's GPU in place of the caller's. A task's GPUs are numbered from 0."""
    import torch

    return torch.device("cuda", index % (torch.cuda.device_count() or 1))


def rebuild_typed_storage(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def rebuild_tensor(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    import torch

    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def rebuild_subclass(kind: Any, data: Any, requires_grad: bool) -> Any:
    """Bypass the class's own constructor, whose arguments are unknown."""
    return sys.modules["torch"].Tensor._make_subclass(kind, data, requires_grad)


def rebuild_tensor_state(tensor: Any, state: tuple[Any, Any]) -> None:
    torch = sys.modules["torch"]
    attributes, autograd = state
    if type(tensor).__setstate__ is torch.Tensor.__setstate__:
        torch._utils._set_obj_state(tensor, attributes)
    else:
        tensor.__setstate__(attributes)
    if autograd:
        tensor.grad, before, after = autograd
        for hook in before:
            tensor.register_hook(hook)
        for hook in after:
            tensor.register_post_accumulate_grad_hook(hook)
