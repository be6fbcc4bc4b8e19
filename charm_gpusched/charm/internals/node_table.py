"""Reads and changes where Charm++ sends each PE's datagrams: `nodes` in its machine-dgram.C.

Charm++ resends to a dead PE for ever. Once ARP has given that host up, those datagrams wait in the
kernel and fill the socket's send buffer, which a default `net.core.wmem_max` keeps small. Then
every send blocks, to healthy hosts too. The library has no call to give a peer up, so its address
is changed in this table. A build whose table is missing or looks different is left alone.
"""

import ctypes
import functools
import socket
import struct

from ...base.ports import Address
from . import libcharm

_ENTRY = struct.Struct("=ii8xIH")
"""The start of an entry: its first PE, its number of PEs, its port, and a sockaddr_in's family."""
_ADDRESS = struct.Struct("!H4s")
"""The rest of that sockaddr_in."""
_LONGEST_ENTRY = 512


def addresses() -> list[Address]:
    """Return the address of each PE, or nothing in a build without this table."""
    fields = (_ADDRESS.unpack(ctypes.string_at(at, _ADDRESS.size)) for at in _places())
    return [(socket.inet_ntoa(host), port) for port, host in fields]


def redirect(pe: int, to: Address) -> None:
    ctypes.memmove(_places()[pe], _ADDRESS.pack(to[1], socket.inet_aton(to[0])), _ADDRESS.size)


@functools.cache
def _places() -> range:
    """Return where each PE's address is in memory. An entry's size is found by trying."""
    table, count = libcharm.variable(libcharm.NODES), libcharm.variable(libcharm.NODE_COUNT)
    if table is not None and table.value and count is not None:
        for size in range(_ENTRY.size + 2 + 8, _LONGEST_ENTRY, 8):
            entries = range(table.value, table.value + count.value * size, size)
            if all(_is_entry_of(pe, entry) for pe, entry in enumerate(entries)):
                return range(entries.start + _ENTRY.size, entries.stop, size)
    return range(0)


def _is_entry_of(pe: int, address: int) -> bool:
    first, count, port, family = _ENTRY.unpack(ctypes.string_at(address, _ENTRY.size))
    return (first, count, family) == (pe, 1, socket.AF_INET) and 0 < port < 65536
