"""Starts a host's watchdog from its agent, talks to it, and starts it again if it dies."""

import contextlib
import json
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable

from ...base.errors import GpuSchedError
from ...base.loop import Loop
from ...base.processes.ulimits import naming_limits
from .verdicts import LossFinding, Silence
from .watchdog import MESSAGE_BYTES, Condemn, WatchdogPlan

_MOST_STARTS = 10
_ENTRY = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from charm_gpusched.charm.liveness.watchdog import main; main(*map(int, sys.argv[2:]))"
)


class WatchdogHandle:
    def __init__(
        self,
        loop: Loop,
        plan: WatchdogPlan,
        datagrams: socket.socket,
        charmrun: socket.socket,
        on_news: Callable[[LossFinding | Silence], None],
    ) -> None:
        self._loop = loop
        self._sockets = datagrams, charmrun
        self._on_news = on_news
        # A PE in a container of its own cannot be watched, and must not be taken for dead.
        visible = {pe: process for pe, process in plan.processes.items() if process.find()}
        self._orders: list[WatchdogPlan | Condemn] = [plan._replace(processes=visible)]
        """All that was ever sent, which a watchdog that is started again gets too."""
        self._starts = 0
        self._start()

    def condemn(self, order: Condemn) -> None:
        if order not in self._orders:
            self._orders.append(order)
            self._send(order)

    @naming_limits()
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

    def _send(self, order: WatchdogPlan | Condemn) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(pickle.dumps(order), socket.MSG_NOSIGNAL)

    def _on_readable(self) -> None:
        try:
            data = self._socket.recv(MESSAGE_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if data:
            self._on_news(pickle.loads(data))
            return
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        if self._starts >= _MOST_STARTS:
            raise GpuSchedError(f"The watchdog of {socket.gethostname()} keeps dying.")
        self._loop.call_later(0.1 * self._starts, self._start)
