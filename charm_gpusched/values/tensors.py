"""Pickles PyTorch's tensors as arrays are pickled: only their own bytes, and those out of band.

PyTorch's own pickle holds a copy of the whole storage and its address, separates views of one
storage, and forgets a parameter's class. Checkpoints store the names and arguments of the
`rebuild_*` functions here. PyTorch is imported only to rebuild.
"""

import os
import pickle
import re
import sys
from operator import methodcaller
from typing import Any

from ..base.errors import SerializationError
from ..base.processes.mappings import mapped_ranges
from .overlaps import Met, Overlaps, Region, View, region_of_arrays, span_of

_ALIGNMENT = 64
"""That of PyTorch's own memory. With another, some libraries round differently."""
_LARGEST_COPIED = 4096
"""Small tensors get memory of their own, which can be resized and keeps no mapping alive."""
_CANNOT_JOIN = (
    "it holds a tensor that overlaps another value in a way that a copy cannot. Pass its clone()"
)


def is_from_torch(kind: type) -> bool:
    """Return True if objects of this class are for `TensorReducer`."""
    torch: Any = sys.modules.get("torch")
    return hasattr(torch, "nn") and issubclass(
        kind, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage, torch.device)
    )


class _StorageRegion(Region):
    """A region that arrives as a storage of PyTorch's."""

    def __init__(self, storage: Any, start: int, end: int, holder: object, to_cpu: bool) -> None:
        self._gpu, address = None if to_cpu else _gpu_of(storage), start
        if storage.is_cuda:
            storage = storage[start - storage.data_ptr() : end - storage.data_ptr()].cpu()
            address = storage.data_ptr()
            if storage.nbytes() != end - start:
                raise SerializationError(_CANNOT_JOIN)
        # Not Tensor.numpy, which would forbid resizing the user's tensor from then on.
        super().__init__(address, address + end - start, (storage, holder))
        self.start = start

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_storage, (pickle.PickleBuffer(self.bytes), self._gpu)


def region_for(group: list[Met], to_cpu: bool) -> Region:
    """Return one region for some arrays and tensors. With any tensor among them, a storage."""
    if not (found := [each for each in group if is_from_torch(type(each.value))]):
        return region_of_arrays(group)
    start, end = span_of(group)
    if any((view.first - start) % view.itemsize for view, _, _ in found):
        raise SerializationError(_CANNOT_JOIN)
    storage = max((each.value.untyped_storage() for each in found), key=len)
    return _StorageRegion(storage, start, end, group, to_cpu)


class TensorReducer:
    """Reduces the tensors of one value. With `to_cpu`, the value is a task's result."""

    def __init__(self, overlaps: Overlaps, to_cpu: bool) -> None:
        self._overlaps, self._to_cpu = overlaps, to_cpu
        self._checked: set[int] = set()
        """The addresses of the storages that are known not to be shared memory."""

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
        region, view = self._place(tensor)
        offset = (view.first - region.start) // view.itemsize
        strides = tuple(stride // view.itemsize for stride in view.strides)
        return rebuild_tensor, (region, tensor.dtype, offset, view.shape, strides)

    def _place(self, tensor: Any) -> tuple[Region, View]:
        """Return the region that a tensor is pickled as a part of, and its place in that."""
        storage, view = tensor.untyped_storage(), _view_of(tensor)
        if not self._to_cpu and storage.data_ptr() not in self._checked:
            refuse_if_shared(storage)
            self._checked.add(storage.data_ptr())
        regions, size = self._overlaps.regions, view.size
        if size and view.end > storage.data_ptr() + storage.nbytes():
            raise SerializationError("it holds a tensor whose storage has been freed or cut short")
        # Equal views, as of a model and its state_dict(), then need no second pass.
        if view not in regions and 0 < view.end - view.start <= size:
            regions[view] = _StorageRegion(storage, view.start, view.end, None, self._to_cpu)
        if region := self._overlaps.note(view, tensor):
            return region, view
        view = _view_of(own := tensor.clone() if size else tensor)  # It leaves out the gaps.
        return _StorageRegion(own.untyped_storage(), view.start, view.end, None, self._to_cpu), view


def _view_of(tensor: Any) -> View:
    itemsize = tensor.element_size()
    strides = tuple(stride * itemsize for stride in tensor.stride())
    return View.at(tensor.data_ptr(), itemsize, tuple(tensor.shape), strides)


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
