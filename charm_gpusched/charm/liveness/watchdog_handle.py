"""An agent's end of its host's watchdog."""

import contextlib
import json
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence

from ...base.errors import GpuSchedError
from ...base.loop import Loop
from . import watchdog
from .verdicts import Loss, Silence

_MOST_STARTS = 10
_ENTRY = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from charm_gpusched.charm.liveness.watchdog import main; main(*map(int, sys.argv[2:]))"
)


class WatchdogHandle:
    def __init__(
        self,
        loop: Loop,
        plan: watchdog.Plan,
        datagrams: socket.socket,
        charmrun: socket.socket,
        on_news: Callable[[Loss | Silence], None],
    ) -> None:
        self._loop = loop
        self._sockets = datagrams, charmrun
        self._on_news = on_news
        # In a container of its own, another PE's pid means nothing here.
        seen = [each for each in plan.processes if watchdog.start_time(each[1]) == each[2]]
        self._orders: list[object] = [plan._replace(processes=seen)]
        self._starts = 0
        self._start()

    def condemn(self, pes: Sequence[int], reason: str) -> None:
        if (order := (list(pes), reason)) not in self._orders:
            self._orders.append(order)
            self._send(order)

    def _start(self) -> None:
        self._starts += 1
        self._socket, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with far_end:
            descriptors = [each.fileno() for each in (far_end, *self._sockets)]
            path = json.dumps(list(map(str, sys.path)))
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-c", _ENTRY, path, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
            )
        for order in self._orders:
            self._send(order)
        self._loop.watch(self._socket.fileno(), self._on_readable)

    def _send(self, order: object) -> None:
        with contextlib.suppress(OSError):  # Its successor gets them all.
            self._socket.send(json.dumps(order).encode(), socket.MSG_NOSIGNAL)

    def _on_readable(self) -> None:
        try:
            data = self._socket.recv(watchdog.MESSAGE_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if data:
            kind, *fields = json.loads(data)
            self._on_news(Loss(*fields) if kind == "Loss" else Silence(*fields))
            return
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        if self._starts >= _MOST_STARTS:
            raise GpuSchedError(f"The watchdog of {socket.gethostname()} keeps dying.")
        self._loop.call_later(0.1 * self._starts, self._start)
