"""Shows whether the PEs' network still works, until the pool's watchdogs do that.

ssh and srun may use another network, and a PE's own silence proves nothing: it may be computing.
So each starter sends datagrams to the starter of PE 0's host, which sends them back.
"""

import asyncio
import contextlib
import os
import socket

from ...base import ports
from .. import messages as m
from .pe_process import Outbox


class EchoSocket:
    """Sends datagrams back on PE 0's host. On another it sends them, and reports missing echoes."""

    def __init__(self, outbox: Outbox, echo_at: m.EchoAt | None = None) -> None:
        """Without `echo_at` this is PE 0's host, and the launcher is told its port."""
        self._outbox = outbox
        self._loop = asyncio.get_running_loop()
        self._token = echo_at.token if echo_at else os.urandom(16)
        self._silent_seconds = 0
        self._socket = ports.udp_socket()
        self._socket.setblocking(False)
        with contextlib.suppress(OSError):  # Then the PEs refuse to start, unless they are trusted.
            ports.admit_only_with(self._socket, self._token)
        self._socket.bind(("", 0))
        self._loop.add_reader(self._socket, self._receive, echo_at is None)
        if echo_at:
            self._probe((echo_at.address, echo_at.port))
        else:
            outbox.send(m.EchoAt("", self._socket.getsockname()[1], self._token))

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _receive(self, answers: bool) -> None:
        with contextlib.suppress(OSError):
            data, sender = self._socket.recvfrom(len(self._token))
            if data == self._token:
                self._silent_seconds = 0
                if answers:
                    self._socket.sendto(data, sender)

    def _probe(self, address: ports.Address) -> None:
        """Count in steps, as time for which this process is stopped must not count."""
        if self._socket.fileno() < 0:
            return
        if self._silent_seconds:
            self._outbox.send(m.NoEcho(socket.gethostname(), self._silent_seconds))
        self._silent_seconds += m.PULSE_SECONDS
        with contextlib.suppress(OSError):  # Without a route there is no echo, as it should be.
            self._socket.sendto(self._token, address)
        self._loop.call_later(m.PULSE_SECONDS, self._probe, address)
