"""Locks by which one user's runs on a host see each other before any has touched a GPU.

They are open-file-description locks: the kernel drops them with their process, and testing
for one does not take it.
"""

import fcntl
import os
import stat
import struct

_FLOCK = struct.Struct("hhqqi4x")  # Linux's struct flock: type, whence, start, length, pid.


class GpuTakenError(Exception):
    """Another run of this user has the GPU."""


def lock(uuid: str, alone: bool) -> int | None:
    """A descriptor that holds the GPU's lock until it is closed, or None if there can be none."""
    descriptor = _open(uuid)
    if descriptor is None:
        return None
    try:
        fcntl.fcntl(
            descriptor, fcntl.F_OFD_SETLK, _request(fcntl.F_WRLCK if alone else fcntl.F_RDLCK)
        )
    except OSError:
        os.close(descriptor)
        if alone:
            raise GpuTakenError(uuid) from None
        return None
    return descriptor


def is_locked(uuid: str) -> bool:
    descriptor = _open(uuid)
    if descriptor is None:
        return False
    try:
        answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _request(fcntl.F_WRLCK))
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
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
