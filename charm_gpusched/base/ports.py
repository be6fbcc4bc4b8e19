"""Keeps strangers off a socket: other users of this host, and anybody on the network.

Datagrams are dropped in the kernel by a classic BPF filter (SO_ATTACH_FILTER in socket(7)), which
needs no privilege. Only root can send from a port that another user holds at all of a host's
addresses.
"""

import contextlib
import ctypes
import hmac
import os
import socket
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence

Address = tuple[str, int]

LOOPBACK = "127.0.0.1"

_SO_ATTACH_FILTER = 26
# The codes of linux/filter.h. A and X are the machine's two registers.
_LOAD_WORD, _LOAD_HALF, _STORE, _RECALL, _A_TO_X, _X_TO_A = 0x20, 0x28, 0x02, 0x60, 0x07, 0x87
_AND, _SHIFT_LEFT, _SHIFT_RIGHT, _OR_X, _IF_EQUAL, _RETURN = 0x54, 0x64, 0x74, 0x4C, 0x15, 0x06
_SOURCE_PORT, _CONTENT, _SOURCE_ADDRESS = 0, 8, 0xFFF00000 + 12
"""Where a filter finds these. Offsets count from the UDP header, or the last from the IP header."""
_WHOLE_DATAGRAM = 0xFFFFFFFF
_HOST_BITS = 15
_HOST_MASK = (1 << _HOST_BITS) - 1
_LONGEST_RUN = 250
"""How many comparisons may stand together, as a jump skips at most 255 instructions."""
_TRIAL_SECONDS = 5
_SILENT_SECONDS = 30


def udp_socket() -> socket.socket:
    return socket.socket(type=socket.SOCK_DGRAM)


def admit_only(datagrams: socket.socket, senders: Iterable[Address]) -> None:
    """Have the kernel drop what others send to a UDP socket. This replaces any earlier filter.

    Raises OSError beyond 4,096 instructions, or beyond `net.core.optmem_max` at 8 bytes for each.
    So that a sender takes only one, its port and the end of its address make one number. That has
    31 bits, as the kernel would need two instructions for 32.
    """
    by_network = defaultdict(list)
    for host, port in senders:
        address = int.from_bytes(socket.inet_aton(host), "big")
        by_network[address >> _HOST_BITS].append((address & _HOST_MASK) << 16 | port)
    program = [
        *(_op(_LOAD_WORD, _SOURCE_ADDRESS), _op(_SHIFT_RIGHT, _HOST_BITS), _op(_STORE)),
        *(_op(_LOAD_WORD, _SOURCE_ADDRESS), _op(_AND, _HOST_MASK), _op(_SHIFT_LEFT, 16)),
        *(_op(_A_TO_X), _op(_LOAD_HALF, _SOURCE_PORT), _op(_OR_X), _op(_A_TO_X)),
    ]
    for network, numbers in by_network.items():
        for start in range(0, len(numbers), _LONGEST_RUN):
            *run, last = numbers[start : start + _LONGEST_RUN]
            program += _op(_RECALL), _op(_IF_EQUAL, network, else_skip=len(run) + 3), _op(_X_TO_A)
            program += (_op(_IF_EQUAL, number, skip=len(run) - n) for n, number in enumerate(run))
            program += _op(_IF_EQUAL, last, else_skip=1), _op(_RETURN, _WHOLE_DATAGRAM)
    _attach(datagrams, program)


def admit_only_with(datagrams: socket.socket, token: bytes) -> None:
    """Have the kernel drop datagrams that do not begin with a token of 4n bytes."""
    program: list[bytes] = []
    for offset in range(0, len(token), 4):
        word = int.from_bytes(token[offset : offset + 4], "big")
        program += _op(_LOAD_WORD, _CONTENT + offset), _op(_IF_EQUAL, word, skip=1), _op(_RETURN)
    _attach(datagrams, [*program, _op(_RETURN, _WHOLE_DATAGRAM)])


def filters_work(host: str) -> bool:
    """Try a filter at one of this host's addresses, as a sandbox may accept it and ignore it."""
    with udp_socket() as own, udp_socket() as stranger:
        own.bind((host, 0))
        admit_only(own, [address := own.getsockname()])
        own.settimeout(_TRIAL_SECONDS)
        stranger.sendto(b"?", address)
        own.sendto(b"?", address)
        return bool(own.recvfrom(1)[1] == address)


def _op(code: int, operand: int = 0, skip: int = 0, else_skip: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip, else_skip, operand)


def _attach(datagrams: socket.socket, program: Sequence[bytes]) -> None:
    """Attach a filter that drops whatever reaches the end of the program."""
    code = ctypes.create_string_buffer(b"".join([*program, _op(_RETURN)]))
    reference = struct.pack("HP", min(len(program) + 1, 0xFFFF), ctypes.addressof(code))
    datagrams.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, reference)


def listen(listener: socket.socket) -> None:
    """Listen for `accept_with`. The kernel keeps a connection to itself while that is silent."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _SILENT_SECONDS)
    listener.listen(socket.SOMAXCONN)


def accept_with(listener: socket.socket, key: bytes) -> socket.socket:
    """Accept one connection, and raise ConnectionError unless its first packet begins with the key.

    This never waits for a client, so a stranger holds neither a thread nor a descriptor.
    """
    connection, _ = listener.accept()
    connection.setblocking(False)
    with contextlib.suppress(OSError):
        if hmac.compare_digest(connection.recv(len(key)), key):
            connection.setblocking(True)
            return connection
    connection.close()
    raise ConnectionError("the client has not shown the key")


def is_own_user(connection: socket.socket) -> bool:
    """Return True if this user runs the process at the other end of a Unix socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
