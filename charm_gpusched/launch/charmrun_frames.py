"""What a PE writes to charmrun, as sockRoutines.h of Charm++ 8 lays it out."""

import struct

HEADER = struct.Struct(">I12s")
"""The length of the data that follows, and the frame's kind."""

ENDING = "ending"
"""With an exit code. charmrun exits when it has one for each PE, whoever has sent them."""

RELAY_VARIABLE = "_CHARM_GPUSCHED_RELAY"
"""Set where the launcher's relay stands before charmrun. It takes the next three kinds out."""
WATCHED = "watched"
"""From PE 0: the pool has started, and its watchdogs now notice a host that is silent."""
SURVIVE = "survive"
"""From PE 0: from now on, the pool itself deals with the loss of any other PE."""
ABSENT = "absent"
"""With the name of a host that nobody should wait for."""


def frame(kind: str, text: str = "") -> bytes:
    data = text.encode() + b"\0"
    return HEADER.pack(len(data), kind.encode()) + data


def text_of(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")
