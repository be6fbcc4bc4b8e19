"""Moves the pool's messages between PEs without the help of either PE's main thread.

They are Converse's *immediate* messages. Charm++ hands those over as soon as they come off the
network, and leaves all others in its queue. So a thread that only drives the network receives the
pool's messages, while those of users' chares wait, in order, for the main thread.
"""

import ctypes
import math
import socket
from collections import deque
from collections.abc import Callable, Iterable

from charm4py import charm

from ...base import ports
from ...launch import charmrun
from . import libcharm, node_table, port_guard

# Numbers in Converse's table of handlers, far above those that Charm++ gives out.
_DATA, _WAKE_UP = 2000, 2001
_IMMEDIATE = 0x8000
_SEND_BUFFER = 4 << 20
"""Room for what is sent to a dead host before it is muted. `net.core.wmem_max` caps it."""


class CharmNetwork:
    """Sends and receives the pool's messages on one PE, and holds Charm++'s sockets."""

    def __init__(self, is_launched: bool, first_pe: int, on_wake_up: Callable[[], None]) -> None:
        """`first_pe` is the pool's number for Charm++'s PE 0.

        `on_wake_up` runs on the main thread, when another PE first sends to this one.
        """
        self._pes = range(first_pe, first_pe + charm.numPes())
        self.datagrams = libcharm.copy_of_socket(libcharm.DATA_SOCKET)
        self.charmrun = libcharm.copy_of_socket(libcharm.CHARMRUN_SOCKET)
        """The connection to charmrun, or to the starter that stands in for it."""
        self.has_launcher = is_launched and self.charmrun is not None
        """True if our launcher has charmrun's part, so that the job can outlive a PE's death."""
        self._addresses = node_table.addresses()
        self._sink: socket.socket | None = None
        self._muted: set[int] = set()
        if self.has_launcher:
            # While nobody reads the output, pings would fill the connection, and then block.
            libcharm.variable(libcharm.SECONDS_BETWEEN_PINGS).value = math.inf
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
        """The address at which other PEs reach this one. None in a build that does not use IP."""
        return self._addresses[charm.myPe()][0] if self._addresses else None

    @property
    def has_arrivals(self) -> bool:
        return bool(self._arrived)

    def transmit(self, batches: dict[int, bytes]) -> None:
        for number, data in batches.items():
            pe = self._pes.index(number)
            if pe not in self._woken:
                self._woken.add(pe)
                libcharm.send(pe, libcharm.header_for(_WAKE_UP))
            libcharm.send(pe, self._data_header + data)
        libcharm.drive_network()

    def mute(self, pes: Iterable[int], is_muted: bool = True) -> None:
        """Neither send to these PEs nor take from their ports, which others may have by now.

        If they come back, Charm++ resends what is missing.
        """
        own = [self._pes.index(pe) for pe in pes if pe in self._pes]
        if not (own and self.datagrams and self._addresses):
            return
        if self._sink is None:
            self._sink = ports.udp_socket()
            self._sink.bind((ports.LOOPBACK, 0))  # Never read, so the kernel drops what comes.
        for pe in own:
            (self._muted.add if is_muted else self._muted.discard)(pe)
            node_table.redirect(pe, self._sink.getsockname() if is_muted else self._addresses[pe])
        if port_guard.is_up:
            heard = (address for pe, address in enumerate(self._addresses) if pe not in self._muted)
            ports.admit_only(self.datagrams, heard)

    def tell_launcher(self, kind: str, text: str = "") -> None:
        if self.has_launcher:
            self._tell_charmrun(charmrun.frame(kind, text))

    def end_job(self, code: int, pes: int) -> None:
        """End the job as if all its PEs had exited with this code. They go when charmrun does."""
        self._tell_charmrun(charmrun.frame(charmrun.ENDING, str(code)) * (pes - 1))
        libcharm.exit_alone(code)

    def _tell_charmrun(self, data: bytes) -> None:
        # With the GIL held, or this could land inside a frame that another thread is writing.
        if self.charmrun:
            ctypes.PyDLL(None).send(self.charmrun.fileno(), data, len(data), socket.MSG_NOSIGNAL)

    def take_arrivals(self) -> list[bytes]:
        """Return the pickles that have arrived. Padding may follow each, which pickle ignores."""
        return [libcharm.take_content(self._arrived.popleft()) for _ in range(len(self._arrived))]
