"""Moves the pool's messages between PEs without the help of either PE's main thread.

They are Converse's *immediate* messages. Charm++ hands those over as soon as they come off the
network, and leaves all others in its queue. So a thread that only drives the network receives the
pool's messages, while those of users' chares wait, in order, for the main thread.
"""

import contextlib
import ctypes
import os
import socket
from collections import deque
from collections.abc import Callable, Iterable

from charm4py import charm

from ...launch import charmrun_frames as frames
from . import libcharm, node_table

# Numbers in Converse's table of handlers, far above those that Charm++ gives out.
_DATA, _WAKE_UP = 2000, 2001
_IMMEDIATE = 0x8000
_SEND_BUFFER = 4 << 20
"""Room for what is sent to a dead host before it is muted. `net.core.wmem_max` caps it."""


class CharmNetwork:
    """Sends and receives the pool's messages on one PE, and holds Charm++'s sockets."""

    def __init__(
        self, users_sockets: set[int], is_launched: bool, on_wake_up: Callable[[], None]
    ) -> None:
        """`on_wake_up` runs on the main thread, when another PE first sends to this one."""
        self.datagrams, self.charmrun = _find_sockets(users_sockets)
        """Charm++'s UDP socket and its connection to charmrun. MPI and OFI builds have neither."""
        self.has_relay = is_launched and self.charmrun is not None
        """True if our launcher stands between the PEs and charmrun, and can hide a PE's death."""
        self._sink: socket.socket | None = None
        self._muted: dict[int, node_table.Address] = {}
        if self.datagrams:
            self.datagrams.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._arrived: deque[int] = deque()
        self._woken: set[int] = set()
        self._data_header = libcharm.header_for(_DATA | _IMMEDIATE)

        def wake_up(message: int) -> None:
            libcharm.free(message)
            on_wake_up()

        # The data handler is called from inside the network layer. It must run no Python code,
        # during which another thread could get the GIL and enter that layer too.
        libcharm.set_handler(_DATA, self._arrived.append)
        libcharm.set_handler(_WAKE_UP, wake_up)

    @property
    def address(self) -> str | None:
        """This host's address, as charmrun sees it."""
        return self.charmrun.getsockname()[0] if self.charmrun else None

    def address_for_pes(self) -> str | None:
        """Return the address at which the other PEs reach this one."""
        host, _ = node_table.address_of(charm.myPe()) or (self.address, 0)
        return host

    @property
    def has_arrivals(self) -> bool:
        return bool(self._arrived)

    def transmit(self, batches: dict[int, bytes]) -> None:
        for pe, data in batches.items():
            if pe not in self._woken:
                self._woken.add(pe)
                libcharm.send(pe, libcharm.header_for(_WAKE_UP))
            libcharm.send(pe, self._data_header + data)
        libcharm.drive_network()

    def mute(self, pes: Iterable[int], is_muted: bool = True) -> None:
        """Keep what is sent to these PEs off the network. Charm++ resends it if they come back."""
        if self._sink is None:
            self._sink = socket.socket(type=socket.SOCK_DGRAM)
            self._sink.bind(("127.0.0.1", 0))  # Never read, so the kernel drops what comes.
        for pe in pes:
            if not is_muted and pe in self._muted:
                node_table.redirect(pe, self._muted.pop(pe))
            elif is_muted and pe not in self._muted and (address := node_table.address_of(pe)):
                self._muted[pe] = address
                node_table.redirect(pe, self._sink.getsockname())

    def tell_relay(self, kind: str, text: str = "") -> None:
        if self.has_relay:
            self._tell_charmrun(frames.frame(kind, text))

    def end_job(self, code: int, pes: int) -> None:
        """End the job as if all its PEs had exited with this code. They go when charmrun does."""
        self._tell_charmrun(frames.frame(frames.ENDING, str(code)) * (pes - 1))
        libcharm.exit_alone(code)

    def _tell_charmrun(self, data: bytes) -> None:
        # With the GIL held, or this could land inside a frame that another thread is writing.
        if self.charmrun:
            ctypes.PyDLL(None).send(self.charmrun.fileno(), data, len(data), socket.MSG_NOSIGNAL)

    def take_arrivals(self) -> list[bytes]:
        """Return the pickles that have arrived. Padding may follow each, which pickle ignores."""
        return [libcharm.take_content(self._arrived.popleft()) for _ in range(len(self._arrived))]


def internet_sockets() -> set[int]:
    """Return the descriptors of this process's IPv4 sockets."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            probe = socket.socket(fileno=descriptor)
            if probe.family == socket.AF_INET:
                found.add(descriptor)
            probe.detach()
    return found


def _find_sockets(users_sockets: set[int]) -> tuple[socket.socket | None, socket.socket | None]:
    """Return copies of Charm++'s UDP socket and of its connection to charmrun."""
    datagrams = charmrun = None
    charmrun_port = os.environ.get("NETSTART", "").split()[2:3]
    for descriptor in internet_sockets() - users_sockets:
        found = socket.socket(fileno=os.dup(descriptor))
        with contextlib.suppress(OSError):
            if found.type != socket.SOCK_DGRAM:
                if [str(found.getpeername()[1])] == charmrun_port:
                    charmrun = found
            elif not _is_parents(descriptor):
                datagrams = found
        if found not in (datagrams, charmrun):
            found.close()
    return datagrams, charmrun


def _is_parents(descriptor: int) -> bool:
    """Return True for the socket that a forked PE has inherited from its parent PE."""
    try:
        return os.path.samestat(
            os.stat(f"/proc/{os.getppid()}/fd/{descriptor}"), os.fstat(descriptor)
        )
    except OSError:
        return False
