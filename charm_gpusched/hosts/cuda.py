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
    count, device, flags, is_active = (ctypes.c_int() for _ in range(4))
    current, to = ctypes.c_void_p(), ctypes.byref
    driver.cuDeviceGetCount(to(count))
    for number in range(count.value):
        driver.cuDeviceGet(to(device), number)
        if driver.cuDevicePrimaryCtxGetState(device, to(flags), to(is_active)) or is_active:
            return True  # After an error there may be one, so assume so.
    return bool(driver.cuCtxGetCurrent(to(current)) or current)  # PyCUDA makes its own.


def _initialised_driver() -> ctypes.CDLL | None:
    """Return CUDA's driver library, or None unless this process has initialised it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    return driver if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0 else None
