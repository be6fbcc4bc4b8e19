"""How pieces of blobs travel over TCP, which is many times faster than Charm++'s datagrams.

A client sends requests, each for a range of a blob. The server answers them in order, each with
frames that add up to that range, or end with an empty one if it does not have the blob. Nothing is
pickled. Each side shows a random key that the server has chosen, and that came through Charm++.
"""

import socket
import struct
from typing import NamedTuple

from ...base.processes import descriptors

KEY_BYTES = 16
REQUEST = struct.Struct(f"<{KEY_BYTES}sqqQQQ")
"""The client's key and PE, the blob's owner and serial number, the offset and the length."""
FRAME = struct.Struct(f"<{KEY_BYTES}sQ")
"""The server's key, and the length of the bytes that follow."""
TICK_SECONDS = 0.5
"""Both sides count time in ticks of their loop, which stand still while the PE does."""

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Source(NamedTuple):
    """A PE's server."""

    pe: int
    address: tuple[str, int]
    client_key: bytes
    server_key: bytes


def prepared(plain: socket.socket) -> socket.socket:
    """It never blocks or delays a request, and leaves no TIME_WAIT behind."""
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    moved = socket.socket(fileno=descriptors.moved_up(plain.detach()))
    moved.setblocking(False)
    return moved
