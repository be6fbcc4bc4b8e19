"""The Charm++ job behind a `Pool`, as the caller sees it: a launcher process and a socket."""

import os
import shutil
import socket
import tempfile
from collections.abc import Callable

from ...base.loop import Loop
from ...base.ports import is_own_user
from ...launch.request import LaunchRequest
from .launcher_process import LauncherProcess

_LONGEST_SOCKET_PATH = 100
_TERMINATE_AFTER = 10


class LaunchedRun:
    """Starts a launcher, and waits for PE 0 to connect. Its callbacks and methods run in `loop`."""

    def __init__(
        self,
        loop: Loop,
        request: Callable[[str], LaunchRequest],
        on_connected: Callable[[socket.socket], None],
        on_notice: Callable[[str], None],
        on_ended: Callable[[str], None],
    ) -> None:
        """`request` is given the socket's path, and `on_ended` what the launcher said last."""
        self._loop = loop
        self._on_connected, self._on_ended = on_connected, on_ended
        is_short = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_SOCKET_PATH - 40
        self._folder = tempfile.mkdtemp(prefix="charm-gpusched-", dir=None if is_short else "/tmp")
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            path = os.path.join(self._folder, "socket")
            self._listener.bind(path)
            os.chmod(path, 0o600)
            self._listener.listen()
            self.request = request(path)
            self._launcher = LauncherProcess(loop, self.request, on_notice, self._on_launcher_ended)
        except BaseException:
            self._stop_listening()
            raise
        loop.watch(self._listener.fileno(), self._accept)

    def terminate(self) -> None:
        self._launcher.terminate()

    def expect_end(self) -> None:
        """Terminate the launcher if it takes long. Call this once PE 0 is to exit, or has gone."""
        self._loop.call_later(_TERMINATE_AFTER, self.terminate)

    def _accept(self) -> None:
        connected, _ = self._listener.accept()
        if not is_own_user(connected):
            connected.close()  # Root gets past the folder's mode.
            return
        self._stop_listening()  # Nobody else is ever expected.
        self._on_connected(connected)

    def _stop_listening(self) -> None:
        self._loop.unwatch(self._listener.fileno())
        self._listener.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _on_launcher_ended(self, last_words: str) -> None:
        self._stop_listening()
        self._on_ended(last_words)
