"""A launcher process, as the caller that has started it sees it."""

import contextlib
import os
import pickle
import re
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from ...base.framing import FrameReader
from ...base.loop import Loop
from ...base.processes import commands, ulimits
from ...base.text import describe_exit
from ...launch.request import LaunchRequest

_DIAGNOSTICS_KEPT = 6000
_KILL_AFTER = 30


class LauncherProcess:
    """Starts a launcher and reads what it says. Its callbacks and methods run in `loop`."""

    def __init__(
        self,
        loop: Loop,
        request: LaunchRequest,
        on_message: Callable[[Any], None],
        on_ended: Callable[[str], None],
        directory: str | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """`on_message` gets notices and `SlurmNews`, and `on_ended` what it said last."""
        ulimits.require_room(processes=6, descriptors=16)
        self._loop = loop
        self._on_message, self._on_ended = on_message, on_ended
        self._frames = FrameReader()
        self._diagnostics = b""
        order = pickle.dumps(request)
        self._process = process = subprocess.Popen(
            commands.running_main("charm_gpusched.launch.launcher"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=directory,
            env=environment,
            start_new_session=True,
        )
        assert process.stdin and process.stdout and process.stderr
        with contextlib.suppress(BrokenPipeError), process.stdin:  # Its end will say why.
            process.stdin.write(order)
        self._messages, self._errors = process.stdout, process.stderr
        os.set_blocking(self._messages.fileno(), False)
        loop.watch(self._messages.fileno(), self._read_messages)
        loop.watch(self._errors.fileno(), self._read_diagnostics)

    def terminate(self) -> None:
        self._process.terminate()
        self._loop.call_later(_KILL_AFTER, self._process.kill)

    def _read_messages(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._messages.fileno(), 65536):
                for content in self._frames.feed(data):
                    self._on_message(pickle.loads(content))
            self._loop.unwatch(self._messages.fileno())

    def _read_diagnostics(self) -> None:
        if data := os.read(self._errors.fileno(), 65536):
            self._diagnostics = (self._diagnostics + data)[-_DIAGNOSTICS_KEPT:]
            return
        code = self._process.wait()
        self._read_messages()
        for pipe in self._messages, self._errors:
            self._loop.unwatch(pipe.fileno())
            pipe.close()
        said = self._diagnostics.decode(errors="replace")
        said = re.sub(r"^charm[-_]gpusched: ", "", said, flags=re.MULTILINE).strip()
        self._on_ended(said or f"Its launcher {describe_exit(code)}.")
