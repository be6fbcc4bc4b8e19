"""The Charm++ job behind a `Pool`, as the caller sees it: a launcher process and a socket."""

import socket
from collections.abc import Callable

from ...base.loop import Loop
from ...launch.request import LaunchRequest
from .launcher_process import LauncherProcess
from .local_sockets import LocalListener, new_path

_TERMINATE_AFTER = 10


class LaunchedRun(LauncherProcess):
    """The launcher of the job that holds the scheduler. It also waits for PE 0 to connect."""

    def __init__(
        self,
        loop: Loop,
        request: Callable[[str], LaunchRequest],
        on_connected: Callable[[socket.socket], None],
        on_notice: Callable[[str], None],
        on_ended: Callable[[str], None],
    ) -> None:
        """`request` is given the socket's path, and `on_ended` what the launcher said last."""

        def connected(connection: socket.socket) -> None:
            listener.close()  # Nobody else is ever expected.
            on_connected(connection)

        def ended(last_words: str) -> None:
            listener.close()
            on_ended(last_words)

        self.request = request(path := new_path())
        listener = LocalListener(loop, path, connected)
        try:
            super().__init__(loop, self.request, on_notice, ended)
        except BaseException:
            listener.close()
            raise

    def expect_end(self) -> None:
        """Terminate the launcher if it takes long. Call this once PE 0 is to exit, or has gone."""
        self._loop.call_later(_TERMINATE_AFTER, self.terminate)
