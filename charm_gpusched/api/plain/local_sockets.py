"""The Unix sockets between a caller, its PE 0 and its allocations, which admit only this user.

They are abstract: they have no file that a kill would leave, or that a cleaner of /tmp would take.
So they have no mode either, and each end checks who is at the other.
"""

import os
import socket
from collections.abc import Callable

from ...base.errors import GpuSchedError
from ...base.loop import Loop
from ...base.ports import is_own_user


def new_path() -> str:
    return f"\0charm-gpusched-{os.urandom(16).hex()}"


def connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    if not is_own_user(connection):  # The path is anybody's once its listener has gone.
        raise GpuSchedError("The pool has ended.")
    return connection


class LocalListener:
    """Hands each connection of this user's to `on_connected`, in the loop."""

    def __init__(
        self, loop: Loop, path: str, on_connected: Callable[[socket.socket], None]
    ) -> None:
        self._loop = loop
        self._on_connected = on_connected
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(path)
        self._socket.listen(socket.SOMAXCONN)
        loop.watch(self._socket.fileno(), self._accept)

    def close(self) -> None:
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()

    def _accept(self) -> None:
        connection, _ = self._socket.accept()
        if is_own_user(connection):
            self._on_connected(connection)
        else:
            connection.close()
