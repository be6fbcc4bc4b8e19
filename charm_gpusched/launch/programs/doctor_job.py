"""The job that `doctor` runs: every worker asks the CUDA driver which GPU it has.

Its arguments are the GPUs' ids, or none where there are only CPU workers.
"""

import ctypes
import json
from uuid import UUID

from charm4py import charm

import charm_gpusched


def ask_cuda(gpu: str) -> list[str] | str:
    """The UUIDs that CUDA sees here, without their prefix; or what went wrong."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return str(error)
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return f"initialising CUDA gave error {code}"
    # Only the newer call tells MIG slices apart.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    uuids = []
    for ordinal in range(count.value):
        if code := cuda.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(raw, device):
            return f"asking for a UUID gave error {code}"
        uuids.append(str(UUID(bytes=raw.raw)))
    return uuids


def main(args: list[str]) -> None:
    pool, gpus = charm_gpusched.pool, args[1:]
    pool.map(abs, range(pool.size))
    answers = pool.map(ask_cuda, gpus, resources=lambda gpu: charm_gpusched.Resources(device=gpu))
    print("answers", json.dumps(dict(zip(gpus, answers, strict=True))))
    charm.exit()


charm.start(main)
