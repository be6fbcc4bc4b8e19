"""Stands between the PEs and charmrun, which would end the job when any one connection closes.

The relay also notices a host that has gone silent, where no watchdog can: any host before the pool
has started, and afterwards PE 0's own.
"""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable

from ..base.processes import descriptors, ulimits
from . import charmrun_frames as frames
from .outcome import HostUnreachable, PeConnected, PoolNotice

_EXIT_SECONDS = 3
_NO_ANSWER = errno.ETIMEDOUT, errno.EHOSTUNREACH
_PROBES = 4
_LONGEST_TIMEOUT = 86_400


class CharmrunRelay:
    """Passes each PE's connection on to charmrun, and delivers what it learns from them."""

    def __init__(self, pes: int, host_timeout: float, deliver: Callable[[object], None]) -> None:
        self.hides_losses = False
        """True while charmrun is not to learn that a PE other than 0 has gone."""
        self._pes = pes
        self._host_timeout = host_timeout
        self._deliver = deliver
        self._probed: set[socket.socket] = set()
        self._not_ended: set[asyncio.StreamWriter] = set()
        descriptors.raise_limit()
        ulimits.require_room(processes=0, descriptors=2 * pes + 8)

    def open(self, charmrun_contact: str) -> str:
        """Start to listen. Return the contact that the PEs are given in the place of charmrun's."""
        address, port, *rest = charmrun_contact.split()
        # As charmrun does: CHARMRUN_IP may name an address that is translated on the way here.
        interface = address if address.startswith("127.") else ""
        listener = socket.create_server((interface, 0), backlog=self._pes)
        listener.setblocking(False)
        self._serving = asyncio.create_task(self._serve(listener, int(port)))
        return " ".join([address, str(listener.getsockname()[1]), *rest])

    async def _serve(self, listener: socket.socket, charmrun_port: int) -> None:
        links = []
        with listener:
            for _ in range(self._pes):
                connection, (address, _) = await asyncio.get_running_loop().sock_accept(listener)
                self._probe(connection)
                links.append(asyncio.create_task(self._link(connection, address, charmrun_port)))
        await asyncio.wait(links)

    async def _link(self, connection: socket.socket, address: str, charmrun_port: int) -> None:
        from_pe, to_pe = await asyncio.open_connection(sock=connection)
        with contextlib.closing(to_pe), contextlib.suppress(OSError):
            from_charmrun, to_charmrun = await asyncio.open_connection("127.0.0.1", charmrun_port)
            upward = asyncio.create_task(self._pass_up(connection, address, from_pe, to_charmrun))
            try:
                while data := await from_charmrun.read(65536):
                    to_pe.write(data)
            finally:
                upward.cancel()
                to_charmrun.close()

    async def _pass_up(
        self,
        connection: socket.socket,
        address: str,
        from_pe: asyncio.StreamReader,
        to_charmrun: asyncio.StreamWriter,
    ) -> None:
        """Pass a PE's frames on, but only whole: charmrun would hang on a half of one."""
        pe = None
        self._not_ended.add(to_charmrun)
        with contextlib.suppress(OSError, EOFError):
            while True:
                header = await from_pe.readexactly(frames.HEADER.size)
                length, field = frames.HEADER.unpack(header)
                kind, data = frames.text_of(field), await from_pe.readexactly(length)
                if kind in (frames.WATCHED, frames.SURVIVE, frames.ABSENT):
                    self._on_notice(PoolNotice(kind, frames.text_of(data)), connection)
                    continue
                if kind == frames.FIRST:
                    self._deliver(PeConnected(pe := frames.pe_number(data)))
                elif kind == frames.ENDING:
                    self._not_ended.discard(to_charmrun)
                    asyncio.get_running_loop().call_later(_EXIT_SECONDS, self._end_the_rest)
                to_charmrun.write(header + data)
                await to_charmrun.drain()
        is_silent = getattr(from_pe.exception(), "errno", None) in _NO_ANSWER
        if is_silent and pe is not None and connection in self._probed:
            self._deliver(HostUnreachable(pe, address, self._host_timeout))
        if pe == 0 or not self.hides_losses:
            to_charmrun.close()

    def _on_notice(self, notice: PoolNotice, scheduler_connection: socket.socket) -> None:
        if notice.kind == frames.WATCHED:
            while self._probed:
                with contextlib.suppress(OSError):
                    self._probed.pop().setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
            self._host_timeout = float(notice.text)
            with contextlib.suppress(OSError):
                self._probe(scheduler_connection)
        elif notice.kind == frames.SURVIVE:
            self.hides_losses = True
        self._deliver(notice)

    def _probe(self, connection: socket.socket) -> None:
        """Turn on TCP keepalive. The other host's kernel answers even when its PE is busy."""
        seconds = max(1, round(min(self._host_timeout, _LONGEST_TIMEOUT) / (_PROBES + 1)))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._probed.add(connection)

    def _end_the_rest(self) -> None:
        """Tell charmrun that every PE has ended. One may have been lost during the exit."""
        while self._not_ended:
            self._not_ended.pop().write(frames.frame(frames.ENDING, "0"))
