"""Locks by which one user's runs on a host see each other before any has touched a GPU.

They are open-file-description locks: the kernel drops them with their process, and testing
for one does not take it.
"""

import errno
import fcntl
import os
import stat
import struct

_FLOCK = struct.Struct("hhqqi4x")  # Linux's struct flock: type, whence, start, length, pid.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # A Python that was built for an old glibc lacks these names.


class GpuTakenError(Exception):
    """Another run of this user has the GPU."""


def lock(uuid: str, alone: bool) -> int | None:
    """Lock a GPU until the returned descriptor is closed. Return None if no lock is to be had.

    With `alone`, raise GpuTakenError if another run holds the lock.
    """
    descriptor = _open(uuid)
    if descriptor is None:
        return None
    try:
        fcntl.fcntl(descriptor, _F_OFD_SETLK, _request(fcntl.F_WRLCK if alone else fcntl.F_RDLCK))
    except OSError as error:
        os.close(descriptor)
        if alone and error.errno in (errno.EAGAIN, errno.EACCES):
            raise GpuTakenError(uuid) from None
        return None
    return descriptor


def is_locked(uuid: str) -> bool:
    descriptor = _open(uuid)
    if descriptor is None:
        return False
    try:
        kind, *_ = _FLOCK.unpack(fcntl.fcntl(descriptor, _F_OFD_GETLK, _request(fcntl.F_WRLCK)))
        return bool(kind != fcntl.F_UNLCK)
    except OSError:  # Linux before 3.15 has no such locks.
        return False
    finally:
        os.close(descriptor)


def _request(kind: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, 0, 0, 0)


def _open(uuid: str) -> int | None:
    # Not TMPDIR, which differs between one user's jobs.
    folder = f"/tmp/charm-gpusched-{os.getuid()}"
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        found = os.lstat(folder)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
            return None
        return os.open(f"{folder}/{uuid.replace('/', '_')}", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError:
        return None
