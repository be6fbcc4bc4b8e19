"""Sends a PE's `sys.stdout` and `sys.stderr` straight to charmrun.

A PE's own stdout is a socket that only the PE drains, so a long print there blocks for good, and a
short one is not seen while the PE computes.
"""

import io
import os
import select
import socket
import sys
from typing import Any

from . import libcharm

_PIECE_BYTES = 8000  # CmiPrintf formats into a buffer of 16 KiB.
_replaced: list[object] = []  # A stream that is collected closes its descriptor.


def send_output_to(charmrun: socket.socket) -> None:
    """Replace both streams, unless the user has redirected them."""
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        stream = getattr(sys, name)
        if type(stream) is io.TextIOWrapper and stream.name == descriptor:
            stream.flush()
            _replaced.append(stream)
            buffer = io.BufferedWriter(_CharmrunStream(descriptor, charmrun))
            setattr(sys, name, io.TextIOWrapper(buffer, "utf-8", "replace", line_buffering=True))


class _CharmrunStream(io.RawIOBase):
    def __init__(self, descriptor: int, charmrun: socket.socket) -> None:
        self._descriptor = descriptor
        self._pid = os.getpid()
        self._room = select.poll()
        self._room.register(charmrun, select.POLLOUT)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # A forked child must keep off the PE's connection.
            return os.write(self._descriptor, data)
        text, start = bytes(data).replace(b"\0", b"\\0"), 0
        while start < len(text):
            # Cut at line ends, or other PEs' lines could land in the middle of one.
            end = text.rfind(b"\n", start, start + _PIECE_BYTES) + 1 or start + _PIECE_BYTES
            self._room.poll()  # If nobody reads the output, Charm++ would wait with the GIL held.
            libcharm.print_at_charmrun(text[start:end], is_error=self._descriptor == 2)
            start = end
        return len(data)
