"""For test programs: use the fake driver the way a CUDA library would."""

import ctypes
import mmap
import os
from pathlib import Path
from uuid import UUID

_managed = []


def visible_uuids(prefix: str = "GPU") -> list[str]:
    """Initialise CUDA, and list the devices that it gives this process."""
    cuda = ctypes.CDLL("libcuda.so.1")
    code = cuda.cuInit(0)
    if code == 3:
        raise RuntimeError("CUDA was initialised before this process was forked")
    count, raw, uuids = ctypes.c_int(0), ctypes.create_string_buffer(16), []
    cuda.cuDeviceGetCount(ctypes.byref(count))
    for device in range(count.value):
        cuda.cuDeviceGetUuid_v2(raw, device)
        uuids.append(f"{prefix}-{UUID(bytes=raw.raw)}")
    return uuids


def allocate(size: int, uuid: str | None = None, kind: str = "plain") -> None:
    """Hold `size` bytes on a GPU, by default CUDA's first, until this process ends.

    It replaces what the process held there before, and never fails for lack of room. NVML lists

    - "managed" memory under no process, though the process has mapped it,
    - "graphics" memory under a process that only renders,
    - "contained" memory under a pid of the host's, as it does in a container.
    """
    _managed.clear()
    if kind == "managed":
        with open(os.memfd_create("/dev/nvidia-uvm"), "wb") as device:
            device.truncate(size)
            _managed.append(mmap.mmap(device.fileno(), size))
    directory = Path(os.environ["FAKE_GPU_DIRECTORY"])
    owner = f"{uuid or visible_uuids()[0]}_{os.getpid()}"
    if earlier := next(directory.glob(f"{owner}_*"), None):
        earlier.rename(directory / f"{owner}_{size}_{kind}")
    else:
        (directory / f"{owner}_{size}_{kind}").touch()


def break_context(code: int = 710) -> None:
    """Give this process's context a fatal error, by default a device-side assert."""
    visible_uuids()
    ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "fake_fatal_error").value = code
