"""Asks the CUDA driver about this process."""

import ctypes
import os


def cuda_is_initialised() -> bool:
    """True once CUDA has read CUDA_VISIBLE_DEVICES for good. Asking does not initialise it.

    A child forked after that point answers False, so ask before forking too.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
