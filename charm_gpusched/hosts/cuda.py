"""Asks the CUDA driver about this process. Asking initialises nothing."""

import ctypes
import os


def cuda_is_initialised() -> bool:
    """Return True once CUDA has read CUDA_VISIBLE_DEVICES, which it does only once.

    A child forked after that point answers False, so ask before forking too.
    """
    return _initialised_driver() is not None


def has_cuda_context() -> bool:
    """Return True if this process holds GPU memory. `torch.cuda.is_available` takes none."""
    if (driver := _initialised_driver()) is None:
        return False
    current = ctypes.c_void_p()  # PyCUDA makes a context of its own.
    return bool(gpus_in_use() or driver.cuCtxGetCurrent(ctypes.byref(current)) or current)


def gpus_in_use() -> list[str]:
    """Return the UUID of each GPU on which this process has a context, as 32 hex digits."""
    if (driver := _initialised_driver()) is None:
        return []
    count, device, flags, is_active = (ctypes.c_int() for _ in range(4))
    uuid, uuids, to = ctypes.create_string_buffer(16), [], ctypes.byref
    # Only the second version, of CUDA 11.4, tells MIG slices apart.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    driver.cuDeviceGetCount(to(count))
    for number in range(count.value):
        driver.cuDeviceGet(to(device), number)
        # After an error there may be a context, so assume so.
        if driver.cuDevicePrimaryCtxGetState(device, to(flags), to(is_active)) or is_active:
            get_uuid(uuid, device)
            uuids.append(uuid.raw.hex())
    return uuids


def context_status() -> int:
    """Return CUDA's code for this thread's context, without waiting. A fatal error never clears."""
    driver = _initialised_driver()
    return driver.cuStreamQuery(None) if driver else 0


def _initialised_driver() -> ctypes.CDLL | None:
    """Return CUDA's driver library, or None unless this process has initialised it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    return driver if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0 else None
