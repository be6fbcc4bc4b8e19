"""What a PE and charmrun tell each other, by sockRoutines.h and netlrts/machine.C of Charm++ 8.

Our launcher takes charmrun's part in that. This file does no I/O.
"""

import socket
import struct
from collections.abc import Iterator, Mapping

from ..base.errors import ConfigError
from ..base.ports import LOOPBACK, Address

# The kinds of frame.
FIRST = "initnode"
"""Each PE's first frame, with its address. The PE then waits for the table of all addresses."""
BARRIER = "barrier"
"""The PE waits for the same frame, which comes when all PEs have sent theirs."""
PRINTS = {"print": 1, "printerr": 2, "printsyn": 1, "printerrsyn": 2}
"""These hold text for standard output and error. After the last two, the PE waits for a frame."""
PING = "ping"
ENDING = "ending"
"""Holds an exit code. The job is over when there is one for each PE, whoever has sent them."""
ABORT = "abort"
"""Holds a message with which the job is to fail at once."""

# The next three are our own, which PE 0 sends only to our launcher.
WATCHED = "watched"
"""The pool has started, and its watchdogs now notice silent hosts. Holds its `host_timeout`."""
SURVIVE = "survive"
"""From now on, the pool itself deals with the loss of any PE but 0."""
ABSENT = "absent"
"""Holds the name of a host that nobody should wait for."""

_HEADER = struct.Struct(">I12s")
"""The length of the data that follows, and the frame's kind."""
_FIRST_DATA = struct.Struct(">28xI4x4s")
"""A PE's UDP port and its address."""
_TABLE_ENTRY = struct.Struct(">IIII4x4s")
"""A PE's number, its host's count of PEs, its count of threads, its port and its address."""

_UNFRAGMENTED_DATAGRAM = 1400
"""Fits an Ethernet frame, also inside the usual tunnels. Charm++'s own 9,000 bytes do not."""
_BYTES_IN_FLIGHT = 96_000


def frame(kind: str, text: str = "") -> bytes:
    data = text.encode(errors="replace") + b"\0"
    return _HEADER.pack(len(data), kind.encode()) + data


def take_frames(received: bytearray) -> Iterator[tuple[str, bytes]]:
    """Remove the whole frames from what has been received, and yield each one's kind and data."""
    while len(received) >= _HEADER.size:
        length, kind = _HEADER.unpack_from(received)
        if len(received) < (end := _HEADER.size + length):
            break
        data = bytes(received[_HEADER.size : end])
        del received[:end]
        yield text_of(kind), data


def text_of(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="replace")


def pe_variables(pe: int, pes: int, job_number: int) -> dict[str, str]:
    """Return the variables that charmrun would have set for a PE.

    The address in them is one that TCP refuses without a packet: a PE is given its connection.
    """
    return {
        "FROM_CHARMRUN": "1",
        "NETSTART": f"{pe} 255.255.255.255 0 {job_number} 0",
        "NETMAGIC": str(job_number),
        "CmiMyNode": str(pe),
        "CmiNumNodes": str(pes),
        "CmiMyNodeSize": "1",
        "CmiMyForks": "0",
    }


def network_options(datagram_size: int | None, hosts: int) -> list[str]:
    """Return Charm++'s options for UDP. Its defaults hang on a network that drops fragments."""
    if datagram_size is None and hosts == 1:
        return []
    size = datagram_size or _UNFRAGMENTED_DATAGRAM
    # About as many bytes on their way as by default. The count must be a power of two.
    window = 1 << (_BYTES_IN_FLIGHT // size).bit_length() - 1
    return ["+max_dgram_size", str(size), "+window_size", str(window)]


def announced_address(first_frame: bytes) -> Address:
    """Return a PE's address: that of its host's only interface, or else that of its name."""
    port, address = _FIRST_DATA.unpack(first_frame)
    return socket.inet_ntoa(address), port


def node_table(pes: Mapping[str, range], announced: Mapping[int, Address]) -> bytes:
    """Return the table of all PEs' addresses. Raise ConfigError if they would hang with it."""
    is_local = len(pes) == 1
    addresses = {host: LOOPBACK if is_local else announced[own[0]][0] for host, own in pes.items()}
    for host, address in addresses.items():
        if not is_local and address.startswith(("0.", "127.")):
            problem = "where no other host can reach it"
        elif list(addresses.values()).count(address) > 1:
            problem = "as it would for another host"
        else:
            continue
        raise ConfigError(
            f"Charm++ would look for {host} at {address}, {problem}. In /etc/hosts on {host}, put "
            f"the name {host} on a line with that host's address on the network."
        )
    return b"".join(
        _TABLE_ENTRY.pack(pe, len(own), 1, announced[pe][1], socket.inet_aton(addresses[host]))
        for host, own in pes.items()
        for pe in own
    )


def table_frame(pe: int, table: bytes) -> bytes:
    """Return the answer to this PE's first frame."""
    data = struct.pack(">II", len(table) // _TABLE_ENTRY.size, pe) + table
    return _HEADER.pack(len(data), b"initnodetab") + data
