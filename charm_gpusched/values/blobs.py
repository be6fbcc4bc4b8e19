"""Large values in shared memory.

A blob is an anonymous memory file, which other processes of the host open through /proc. It has
no name in /dev/shm, so the size of that does not matter and no kill can leave a file behind.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

Buffer = bytes | bytearray | memoryview

# Python's own mmap keeps a descriptor open for each mapping, and programs hold thousands.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t, ctypes.c_int]
_MFD_CLOEXEC, _MAP_FIXED, _MADV_COLLAPSE = 1, 0x10, 25
HUGE_PAGE = 2 << 20
_MOST_MAPPINGS = 16_000
"""A quarter of Linux's usual vm.max_map_count. At that limit, malloc itself starts to fail."""
_LEAST_PRIVATE_MAPPING = 256 << 10
"""A smaller value that only one process uses is copied, which keeps the mappings for large ones."""
_mapped: set[int] = set()


class BlobId(NamedTuple):
    owner: int
    """The PE that keeps it, until it is told to let go."""
    serial: int


class Blob(NamedTuple):
    id: BlobId
    size: int
    host: str
    path: str | None = None
    """None if shared memory was not to be had, and the bytes must be asked for."""
    inode: int = 0

    def is_readable_here(self) -> bool:
        """For a blob of this host. Containers can hide the processes of a host from each other."""
        try:
            return self.path is not None and os.stat(self.path).st_ino == self.inode
        except OSError:
            return False

    def open(self) -> int:
        descriptor = os.open(self.path or "", os.O_RDONLY | os.O_NONBLOCK)
        if os.fstat(descriptor).st_ino != self.inode:
            os.close(descriptor)
            raise FileNotFoundError("the shared data has been freed")
        return descriptor

    def view(self, writable: bool) -> memoryview:
        """Map it. Writes, if allowed, go to private copies of the pages."""
        descriptor = self.open()
        try:
            return map_file(descriptor, self.size, writable)
        finally:
            os.close(descriptor)


def new_file() -> int:
    descriptor = int(_libc.memfd_create(b"charm-gpusched", _MFD_CLOEXEC))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def file_holding(parts: Sequence[Buffer]) -> int | None:
    """A memory file with these bytes, or None if the system refuses one."""
    try:
        descriptor = new_file()
    except OSError:
        return None
    try:
        use_huge_pages(descriptor, 0, sum(map(len, parts)))
        for part in parts:
            write_all(descriptor, part)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def use_huge_pages(descriptor: int, start: int, end: int) -> None:
    """For a range that is about to be written, from a multiple of `HUGE_PAGE`. It may do nothing.

    Allocating, mapping and freeing small pages costs several times as much as copying their bytes.
    Memory files get no huge ones unasked, but since Linux 6.1 a process can ask.
    """
    length = end - start - (end - start) % HUGE_PAGE
    if length <= 0 or not _has_huge_pages():
        return
    for last_byte in range(start + HUGE_PAGE - 1, end, HUGE_PAGE):
        os.pwrite(descriptor, b"\0", last_byte)  # The kernel passes over a range that is all hole.
    room = _libc.mmap(None, length + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if room != -1:
        aligned, flags = room + -room % HUGE_PAGE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(aligned, length, mmap.PROT_READ, flags, descriptor, start) == aligned:
            _libc.madvise(aligned, length, _MADV_COLLAPSE)
        _libc.munmap(room, length + HUGE_PAGE)


@functools.cache
def _has_huge_pages() -> bool:
    """MADV_COLLAPSE would also give them where the host's administrator has switched them off."""
    folder = Path("/sys/kernel/mm/transparent_hugepage")
    with contextlib.suppress(OSError, ValueError):
        is_allowed = "[never]" not in (folder / "enabled").read_text()
        return is_allowed and int((folder / "hpage_pmd_size").read_text()) == HUGE_PAGE
    return False


def write_all(descriptor: int, data: Buffer) -> None:
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, memoryview(data)[written:])


def map_file(descriptor: int, size: int, writable: bool) -> memoryview:
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address = -1
    if len(_mapped) < _MOST_MAPPINGS and (size >= _LEAST_PRIVATE_MAPPING or not writable):
        address = _libc.mmap(None, size, access, mmap.MAP_PRIVATE, descriptor, 0)
    if address == -1:
        view, at = memoryview(bytearray(size)), 0
        while at < size and (count := os.preadv(descriptor, [view[at:]], at)):
            at += count
    else:
        region = (ctypes.c_char * size).from_address(address)
        _mapped.add(address)
        weakref.finalize(region, _unmap, address, size).atexit = False
        view = memoryview(region).cast("B")
    return view if writable else view.toreadonly()


def _unmap(address: int, size: int) -> None:
    _mapped.discard(address)
    _libc.munmap(address, size)
