"""Copies frameworks' arrays to host memory, so that unpickling them touches no GPU.

No framework is imported here: one that the task has not imported has made no array.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from operator import methodcaller
from typing import Any

from ..base.errors import SerializationError

# What these packages define is unpickled onto the default GPU, wherever it was before.
_METHODS_BY_PACKAGE = {
    **dict.fromkeys(("cupy", "cupyx", "pycuda", "pyopencl"), ("get",)),
    **dict.fromkeys(("tensorflow", "keras", "tf_keras"), ("numpy", "get_weights")),
    "cudf": ("to_pandas",),
}
_USUAL_METHODS = "copy_to_host", "asnumpy", "numpy", "to_numpy", "get"
_DLPACK_HOST_MEMORY = 1, 3, 11
"""DLPack's device types kDLCPU, kDLCUDAHost and kDLROCMHost."""


def on_host(value: Any) -> Any:
    """Return a copy in host memory, or the value itself if it needs no GPU."""
    copy = _copier(type(value))  # type: ignore[arg-type]
    return copy(value) if copy else value


@functools.lru_cache(1024)
def _copier(kind: type) -> Callable[[Any], Any] | None:
    packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
    for base, package in zip(kind.__mro__, packages, strict=True):
        for method in _METHODS_BY_PACKAGE.get(package, ()):
            if method in vars(base):
                return methodcaller(method)
    if "torch" in packages:
        return _from_torch
    if {"jax", "jaxlib"} & set(packages) and "jax" in sys.modules:
        return _from_jax
    if hasattr(kind, "__cuda_array_interface__") or hasattr(kind, "__dlpack_device__"):
        return _from_any
    return None


def _from_torch(value: Any) -> Any:
    """Copy what tensors.py leaves to PyTorch, such as a tensor that wraps others."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor) and value.is_cuda:
        return value.detach().cpu()
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return value.get_state()
    return value


def _from_jax(value: Any) -> Any:
    """Convert to NumPy, even on a CPU: the first JAX array in a process starts every backend."""
    import numpy

    jax = sys.modules["jax"]
    if not isinstance(value, jax.Array):
        return value
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return numpy.array(value)


def _from_any(value: Any) -> Any:
    import numpy

    if not _is_on_gpu(value):
        return value
    through_dlpack = functools.partial(numpy.from_dlpack, device="cpu")
    copiers: list[Callable[[Any], Any]] = [*map(methodcaller, _USUAL_METHODS), through_dlpack]
    for copy in copiers:
        # The method may be missing, or take arguments, or be unable to leave the device.
        with contextlib.suppress(AttributeError, TypeError, BufferError):
            if isinstance(array := copy(value), numpy.ndarray):
                return array
    raise SerializationError(
        f"it holds a {type(value).__module__}.{type(value).__qualname__} in GPU memory, which the "
        "caller must not touch. Copy that to a NumPy array in the task"
    )


def _is_on_gpu(value: Any) -> bool:
    # A class that serves both CPU and GPU raises from the protocol that does not apply.
    with contextlib.suppress(Exception):
        return value.__dlpack_device__()[0] not in _DLPACK_HOST_MEMORY
    with contextlib.suppress(Exception):
        return value.__cuda_array_interface__ is not None
    return False
