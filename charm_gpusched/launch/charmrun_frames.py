"""What a PE writes to charmrun, as sockRoutines.h of Charm++ 8 lays it out."""

import struct

HEADER = struct.Struct(">I12s")
"""The length of the data that follows, and the frame's kind."""

FIRST = "initnode"
"""Each PE's first frame. Its data starts with the PE's number."""
ENDING = "ending"
"""Holds an exit code. charmrun exits when it has one for each PE, whoever has sent them."""

# The next three are our own. PE 0 sends them, and the launcher's relay keeps them from charmrun.
WATCHED = "watched"
"""The pool has started, and its watchdogs now notice silent hosts. Holds its `host_timeout`."""
SURVIVE = "survive"
"""From now on, the pool itself deals with the loss of any PE but 0."""
ABSENT = "absent"
"""Holds the name of a host that nobody should wait for."""


def frame(kind: str, text: str = "") -> bytes:
    data = text.encode() + b"\0"
    return HEADER.pack(len(data), kind.encode()) + data


def text_of(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


def pe_number(first_frame: bytes) -> int:
    return int.from_bytes(first_frame[:4], "big")
