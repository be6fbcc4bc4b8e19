"""The Charm++ job behind a `Pool`, as the caller sees it: a launcher process and a socket."""

import contextlib
import os
import pickle
import re
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable

from ...base.loop import Loop
from ...base.ports import is_own_user
from ...base.processes import commands, ulimits
from ...base.text import describe_exit
from ...launch.request import LaunchRequest

_DIAGNOSTICS_KEPT = 6000
_LONGEST_SOCKET_PATH = 100
_TERMINATE_AFTER, _KILL_AFTER = 10, 30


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
        ulimits.require_room(processes=6, descriptors=16)
        self._loop = loop
        self._on_connected, self._on_notice, self._on_ended = on_connected, on_notice, on_ended
        self._diagnostics = b""
        is_short = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_SOCKET_PATH - 40
        self._folder = tempfile.mkdtemp(prefix="charm-gpusched-", dir=None if is_short else "/tmp")
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            path = os.path.join(self._folder, "socket")
            self._listener.bind(path)
            os.chmod(path, 0o600)
            self._listener.listen()
            order = pickle.dumps(request(path))
            self._launcher = subprocess.Popen(
                commands.running_main("charm_gpusched.launch.launcher"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except BaseException:
            self._stop_listening()
            raise
        launcher = self._launcher
        assert launcher.stdin and launcher.stdout and launcher.stderr
        with contextlib.suppress(BrokenPipeError), launcher.stdin:  # Its end will say why.
            launcher.stdin.write(order)
        self._notices, self._errors = launcher.stdout, launcher.stderr
        loop.watch(self._listener.fileno(), self._accept)
        loop.watch(self._notices.fileno(), self._read_notices)
        loop.watch(self._errors.fileno(), self._read_diagnostics)

    def terminate(self) -> None:
        self._launcher.terminate()
        self._loop.call_later(_KILL_AFTER, self._launcher.kill)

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

    def _read_notices(self) -> None:
        if data := os.read(self._notices.fileno(), 65536):
            self._on_notice(data.decode(errors="replace"))
        else:
            self._loop.unwatch(self._notices.fileno())

    def _read_diagnostics(self) -> None:
        if data := os.read(self._errors.fileno(), 65536):
            self._diagnostics = (self._diagnostics + data)[-_DIAGNOSTICS_KEPT:]
            return
        code = self._launcher.wait()
        self._stop_listening()
        for pipe in self._notices, self._errors:
            self._loop.unwatch(pipe.fileno())
            pipe.close()
        said = self._diagnostics.decode(errors="replace")
        said = re.sub(r"^charm[-_]gpusched: ", "", said, flags=re.MULTILINE).strip()
        self._on_ended(said or f"Its launcher {describe_exit(code)}.")
