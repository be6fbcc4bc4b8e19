"""Lists what a process has mapped. psutil reads smaps for that, which walks every page table."""

from collections.abc import Iterator
from typing import NamedTuple


class MappedRange(NamedTuple):
    start: int
    end: int
    writes_through: bool
    """True if it is writable and shared, so that others see what is written."""
    name: str


def mapped_ranges(pid: int | str = "self") -> Iterator[MappedRange]:
    """Yield the ranges by rising address, which puts the newest near the front."""
    with open(f"/proc/{pid}/maps", errors="replace") as lines:
        for line in lines:
            bounds, access, _offset, _device, _inode, *name = line.rstrip().split(maxsplit=5)
            start, end = (int(bound, 16) for bound in bounds.split("-"))
            yield MappedRange(start, end, access[1::2] == "ws", "".join(name))
