"""Reads and changes where Charm++ sends each PE's datagrams: `nodes` in its machine-dgram.C.

Charm++ resends to a dead PE for ever. Once ARP has given that host up, those datagrams wait in the
kernel and fill the socket's send buffer, which a default `net.core.wmem_max` keeps small. Then
every send blocks, to healthy hosts too. The library has no call to give a peer up, so its address
is changed in this table. A build whose table is missing or looks different is left alone.
"""

import ctypes
import functools
import mmap
import socket
import struct

from charm4py import charm

from . import libcharm

_ENTRY = struct.Struct("=ii8xIH")
"""The start of an entry: its first PE, its number of PEs, its port, and a sockaddr_in's family."""
_ADDRESS_OFFSET, _ADDRESS = _ENTRY.size, struct.Struct("!H4s")
_LONGEST_ENTRY = 512

_SECTION = struct.Struct("<4xI16xQQI20x")
_SYMBOL = struct.Struct("<I4xQ8x")
_SHT_SYMTAB = 2

Address = tuple[str, int]


def address_of(pe: int) -> Address | None:
    if (entry := _entry(pe)) is None:
        return None
    port, host = _ADDRESS.unpack(ctypes.string_at(entry + _ADDRESS_OFFSET, _ADDRESS.size))
    return socket.inet_ntoa(host), port


def redirect(pe: int, to: Address) -> None:
    if (entry := _entry(pe)) is not None:
        data = _ADDRESS.pack(to[1], socket.inet_aton(to[0]))
        ctypes.memmove(entry + _ADDRESS_OFFSET, data, len(data))


def _entry(pe: int) -> int | None:
    """Return the memory address of a PE's entry."""
    if table := _table():
        start, stride = table
        if _is_entry_of(pe, start + pe * stride):
            return start + pe * stride
    return None


def _is_entry_of(pe: int, address: int) -> bool:
    first, count, port, family = _ENTRY.unpack(ctypes.string_at(address, _ENTRY.size))
    return (first, count, family) == (pe, 1, socket.AF_INET) and 0 < port < 65536


@functools.cache
def _table() -> tuple[int, int] | None:
    """Return the table's address and the size of an entry, which takes two PEs to find."""
    known = "_Cmi_mype"
    offsets = _symbols(libcharm.PATH, [known, "_ZL5nodes"])
    if len(offsets) < 2 or charm.numPes() < 2:
        return None
    pointer = libcharm.address_of(known) - offsets[known] + offsets["_ZL5nodes"]
    start = ctypes.c_void_p.from_address(pointer).value
    if not start or not _is_entry_of(0, start):
        return None
    strides = range(_ENTRY.size + 2, _LONGEST_ENTRY, 8)
    return next(((start, size) for size in strides if _is_entry_of(1, start + size)), None)


def _symbols(path: str, names: list[str]) -> dict[str, int]:
    """Look names up in the symbol table of a 64-bit ELF file, which also has unexported ones."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as elf:
        at, count = struct.unpack_from("<Q12xH", elf, 0x28)
        sections = list(_SECTION.iter_unpack(elf[at : at + count * _SECTION.size]))
        for kind, offset, size, link in sections:
            if kind == _SHT_SYMTAB:
                _, text_offset, text_size, _ = sections[link]
                text = elf[text_offset : text_offset + text_size]
                values = dict(_SYMBOL.iter_unpack(elf[offset : offset + size]))
                found = {name: text.find(f"\0{name}\0".encode()) + 1 for name in names}
                return {name: values[at] for name, at in found.items() if at and at in values}
    return {}
