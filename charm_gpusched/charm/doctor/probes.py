"""The checks that `doctor`'s job runs as tasks. Each looks at its own process and GPU."""

import ctypes
import importlib.util
import pkgutil
from collections.abc import Sequence
from uuid import UUID

import pynvml

from ...base.model.finding import Finding
from ...runs.trials.context import context

FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX", "cupy": "CuPy"}
_LEAST_FREE_BYTES = 2 << 30
"""A framework's context takes hundreds of megabytes, which another's job might then lack."""


def check_cuda(subject: str, assigned: str) -> Finding:
    return compare_with_cuda(subject, assigned, _uuids_from_cuda())


def compare_with_cuda(subject: str, assigned: str, seen: Sequence[str]) -> Finding:
    """Check that CUDA shows only the assigned GPU. Its UUIDs lack the prefix of NVML's."""
    if list(seen) == [assigned.partition("-")[2]]:
        return Finding("ok", subject, f"CUDA gives its worker {assigned}")
    detail = f"its worker should have {assigned}, but CUDA gives it {', '.join(seen) or 'none'}"
    fix = "Name the GPUs by UUID in CUDA_VISIBLE_DEVICES. An MPS daemon, for one, renumbers them."
    return Finding("FAIL", subject, detail, fix)


def describe_build(framework: str) -> tuple[str, bool]:
    """Return a framework's version, and whether it was built for CUDA."""
    module = importlib.import_module(framework)
    has_cuda = True
    if framework == "torch":
        has_cuda = bool(module.version.cuda)
    elif framework == "jax":
        plugins = importlib.util.find_spec("jax_plugins")
        folders = (plugins and plugins.submodule_search_locations) or []
        has_cuda = any("cuda" in plugin.name for plugin in pkgutil.iter_modules(folders))
    return str(module.__version__), has_cuda


def check_allocation(framework: str, subject: str, assigned: str) -> Finding:
    """Compute on the framework's default GPU, and check that this is the assigned one."""
    no_room = Finding("note", subject, "not tried, since others leave no room on that GPU")
    if _is_nearly_full(assigned):
        return no_room
    try:
        ordinal = _sum_ones(framework)
    except Exception as error:
        if "busy or unavailable" in str(error):  # As in exclusive-process mode.
            return no_room
        raise
    seen = _uuids_from_cuda()[ordinal : ordinal + 1]
    if seen == [assigned.partition("-")[2]]:
        return Finding("ok", subject, f"it computes on {assigned}")
    detail = f"it should compute on {assigned}, but does on {', '.join(seen) or 'another'}"
    fix = "Look for a plugin or a start-up file that changes CUDA_VISIBLE_DEVICES."
    return Finding("FAIL", subject, detail, fix)


def count_ranks() -> int:
    return int(context().comm.allreduce(1))


def _uuids_from_cuda() -> list[str]:
    cuda = ctypes.CDLL("libcuda.so.1")
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        raise OSError(f"initialising CUDA gave error {code}")
    # Only the newer call tells MIG slices apart.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    uuids = []
    for ordinal in range(count.value):
        if code := cuda.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(raw, device):
            raise OSError(f"asking CUDA for a UUID gave error {code}")
        uuids.append(str(UUID(bytes=raw.raw)))
    return uuids


def _sum_ones(framework: str) -> int:
    """Add 1000 ones on a GPU, and return CUDA's number for that GPU."""
    module = importlib.import_module(framework)
    if framework == "torch":
        ones = module.ones(1000, device="cuda")
        ordinal = ones.device.index
    elif framework == "jax":
        device = module.devices("cuda")[0]
        ones = importlib.import_module("jax.numpy").ones(1000, device=device)
        ordinal = device.local_hardware_id
    else:
        ones = module.ones(1000)
        ordinal = ones.device.id
    if (total := float(ones.sum())) != 1000:
        raise ArithmeticError(f"the sum of 1000 ones came out as {total}")
    return int(ordinal)


def _is_nearly_full(uuid: str) -> bool:
    try:
        pynvml.nvmlInit()
        memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError:
        return False
    return bool(memory.free < min(_LEAST_FREE_BYTES, memory.total / 2))
