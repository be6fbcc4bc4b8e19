"""Stands between the PEs and charmrun, which would end the job when any one connection closes."""

import asyncio
import contextlib
import errno
import resource
import socket
from collections.abc import Callable
from typing import NamedTuple

from . import charmrun_frames as frames
from . import processes

_SPARE_DESCRIPTORS = 256
_EXIT_SECONDS = 3
_NO_ANSWER = errno.ETIMEDOUT, errno.EHOSTUNREACH
_PROBES = 4
_LONGEST_TIMEOUT = 86_400


class Announced(NamedTuple):
    """A frame that tells the launcher how the job stands."""

    kind: str
    text: str


class HostUnreachable(NamedTuple):
    """A PE's host has not answered for the timeout, before the pool had started."""

    address: str


class CharmrunRelay:
    def __init__(
        self, contact: str, pes: int, timeout: float, deliver: Callable[[object], None]
    ) -> None:
        """`contact` is charmrun's, and `self.contact` what the PEs are given in its place."""
        self.hides_losses = False
        address, port, *rest = contact.split()
        self._charmrun = address, int(port)
        self._deliver = deliver
        self._timeout = timeout
        self._probed: list[socket.socket] = []
        self._not_ended: set[asyncio.StreamWriter] = set()
        _allow_descriptors(2 * pes + _SPARE_DESCRIPTORS)
        # As charmrun does: CHARMRUN_IP may name an address that is translated on the way here.
        own = address if address.startswith("127.") else ""
        self._listener = socket.create_server((own, 0), backlog=pes)
        self._listener.setblocking(False)
        self.contact = " ".join([address, str(self._listener.getsockname()[1]), *rest])
        processes.in_background(lambda: asyncio.run(self._serve(pes)))

    async def _serve(self, pes: int) -> None:
        loop, links = asyncio.get_running_loop(), []
        with self._listener:
            for _ in range(pes):
                connection, _ = await loop.sock_accept(self._listener)
                _probe(connection, self._timeout)
                self._probed.append(connection)
                links.append(asyncio.create_task(self._link(connection)))
        await asyncio.wait(links)

    async def _link(self, connection: socket.socket) -> None:
        from_pe, to_pe = await asyncio.open_connection(sock=connection)
        with contextlib.closing(to_pe), contextlib.suppress(OSError):
            address = connection.getpeername()[0]
            from_charmrun, to_charmrun = await asyncio.open_connection(
                "127.0.0.1", self._charmrun[1]
            )
            upward = asyncio.create_task(self._pass_frames(from_pe, to_charmrun, address))
            try:
                while data := await from_charmrun.read(65536):
                    to_pe.write(data)
            finally:
                upward.cancel()
                to_charmrun.close()

    async def _pass_frames(
        self, pe: asyncio.StreamReader, charmrun: asyncio.StreamWriter, address: str
    ) -> None:
        """Only whole ones: charmrun would stop to wait for the rest of a lost PE's last."""
        is_scheduler = False
        self._not_ended.add(charmrun)
        with contextlib.suppress(OSError, EOFError):
            while True:
                header = await pe.readexactly(frames.HEADER.size)
                length, field = frames.HEADER.unpack(header)
                kind, data = frames.text_of(field), await pe.readexactly(length)
                if kind == frames.WATCHED:
                    self._stop_probing()
                elif kind == frames.SURVIVE:
                    self.hides_losses = is_scheduler = True
                elif kind == frames.ENDING:
                    self._not_ended.discard(charmrun)
                    asyncio.get_running_loop().call_later(_EXIT_SECONDS, self._end_the_rest)
                if kind in (frames.WATCHED, frames.SURVIVE, frames.ABSENT):
                    self._deliver(Announced(kind, frames.text_of(data)))
                else:
                    charmrun.write(header + data)
                    await charmrun.drain()
        if self._probed and getattr(pe.exception(), "errno", None) in _NO_ANSWER:
            self._deliver(HostUnreachable(address))
        if is_scheduler or not self.hides_losses:
            charmrun.close()

    def _stop_probing(self) -> None:
        """The program may have set a longer `host_timeout` than the launcher knows of."""
        while self._probed:
            with contextlib.suppress(OSError):
                self._probed.pop().setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)

    def _end_the_rest(self) -> None:
        """charmrun waits to hear it from every PE, and one may have been lost in mid-exit."""
        while self._not_ended:
            self._not_ended.pop().write(frames.frame(frames.ENDING, "0"))


def _probe(connection: socket.socket, timeout: float) -> None:
    """The other host's kernel answers, however busy its PE is."""
    seconds = max(1, round(min(timeout, _LONGEST_TIMEOUT) / (_PROBES + 1)))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
