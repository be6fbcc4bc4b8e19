"""Large values in shared memory.

A blob is an anonymous memory file, which other processes of the host open through /proc. It has
no name in /dev/shm, so the size of that does not matter and no kill can leave a file behind.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from . import huge_pages

Buffer = bytes | bytearray | memoryview

# Python's own mmap keeps a descriptor open for each mapping, and programs hold thousands.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t]
_MAP_FAILED = -1
_MFD_CLOEXEC = 1
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}

_MOST_MAPPINGS = 16_000
"""A quarter of Linux's usual vm.max_map_count. At that limit, malloc itself starts to fail."""
_LEAST_PRIVATE_MAPPING = 256 << 10
"""A smaller value that only one process uses is copied, which keeps the mappings for large ones."""
_mapped: set[int] = set()


class BlobId(NamedTuple):
    owner: int
    """The PE that keeps the original until it is freed."""
    serial: int


class Blob(NamedTuple):
    """Describes where a large value is. It is small, and travels in messages."""

    id: BlobId
    size: int
    host: str
    path: str | None = None
    """The memory file's path on that host. Without one, the owner must be asked for the bytes."""
    inode: int = 0
    """The memory file's inode. Once the blob is freed, its path may lead to another file."""

    @classmethod
    def of_file(cls, id: BlobId, host: str, descriptor: int) -> "Blob":
        """Describe a memory file of this process, which must keep the descriptor open."""
        file = os.fstat(descriptor)
        return cls(id, file.st_size, host, f"/proc/{os.getpid()}/fd/{descriptor}", file.st_ino)

    def is_readable_here(self) -> bool:
        """Return True if the file can be opened. Containers can hide a host's other processes."""
        try:
            return self.path is not None and os.stat(self.path).st_ino == self.inode
        except OSError:
            return False

    def open(self) -> int:
        """Return a new descriptor of the memory file. Raises FileNotFoundError if it is freed."""
        descriptor = os.open(self.path or "", os.O_RDONLY | os.O_NONBLOCK)
        if os.fstat(descriptor).st_ino != self.inode:
            os.close(descriptor)
            raise FileNotFoundError("the shared data has been freed")
        return descriptor

    def view(self, writable: bool) -> memoryview:
        """Open the memory file and map it, as `map_file` does."""
        descriptor = self.open()
        try:
            return map_file(descriptor, self.size, writable)
        finally:
            os.close(descriptor)


def new_file() -> int:
    """Create an empty memory file, and return its descriptor."""
    arguments = b"charm-gpusched", _MFD_CLOEXEC
    if hasattr(_libc, "memfd_create"):
        descriptor: int = _libc.memfd_create(*arguments)
    else:  # Neither glibc before 2.27 nor a Python built for it has the function.
        descriptor = _libc.syscall(_SYS_MEMFD_CREATE.get(os.uname().machine, -1), *arguments)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor


def file_holding(parts: Sequence[Buffer]) -> int | None:
    """Create a memory file with these bytes. Return None if the system refuses one."""
    try:
        descriptor = new_file()
    except OSError:
        return None
    try:
        huge_pages.reserve(descriptor, 0, sum(map(len, parts)))
        for part in parts:
            write_all(descriptor, part)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def write_all(descriptor: int, data: Buffer) -> None:
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, memoryview(data)[written:])


def map_file(descriptor: int, size: int, writable: bool) -> memoryview:
    """Return a view that outlasts the descriptor. Writes go to private copies of the pages."""
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address = _MAP_FAILED
    if len(_mapped) < _MOST_MAPPINGS and (size >= _LEAST_PRIVATE_MAPPING or not writable):
        address = _libc.mmap(None, size, access, mmap.MAP_PRIVATE, descriptor, 0)
    if address == _MAP_FAILED:
        view = memoryview(read_file(descriptor, size))
    else:
        region = (ctypes.c_char * size).from_address(address)
        _mapped.add(address)
        weakref.finalize(region, _unmap, address, size).atexit = False
        view = memoryview(region).cast("B")
    return view if writable else view.toreadonly()


def read_file(descriptor: int, size: int) -> bytearray:
    """Copy the first `size` bytes of a memory file into ordinary memory."""
    content, at = bytearray(size), 0
    while at < size and (count := os.preadv(descriptor, [memoryview(content)[at:]], at)):
        at += count
    return content


def _unmap(address: int, size: int) -> None:
    _mapped.discard(address)
    _libc.munmap(address, size)
