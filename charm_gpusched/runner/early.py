"""A runner that a worker starts before the pool has, guessing what the first call will ask for."""

import os
import re
import threading
from dataclasses import dataclass
from functools import partial

from ..core.messages import RunnerSpec
from . import environment, protocol
from .loop import Loop
from .process import RunnerProcess
from .script import Script

_SET_BY_LIBRARIES = re.compile(r"(KMP|TORCHINDUCTOR|TF2?|TPU|CUDA_MODULE)_\w+")
"""Importing NumPy, PyTorch or JAX sets these for their own use, in the runner as well."""


class _Drain:
    """Drops what the top level prints. A full pipe would stop it, maybe while it holds a lock."""

    def __init__(self, process: RunnerProcess) -> None:
        self._loop, self._is_wanted = process.loop, True
        for pipe in process.stdout, process.stderr:
            self._loop.watch(pipe, partial(os.read, pipe, 1 << 16))
        self._thread = threading.Thread(target=self._run, name="gpusched-drain", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_wanted = False
        self._loop.wake()
        self._thread.join()
        self._loop.close()

    def _run(self) -> None:
        while self._is_wanted:
            self._loop.turn(60)


@dataclass
class EarlyRunner:
    _process: RunnerProcess | None
    _drain: _Drain
    _script: Script | None
    _spec: RunnerSpec
    _variables: dict[str, str]

    @classmethod
    def start(
        cls, script: Script | None, spec: RunnerSpec, pe: int, pes: int
    ) -> "EarlyRunner | None":
        try:
            process = RunnerProcess.start(Loop(), protocol.Boot(script, spec, pe, pes, "", True))
        except OSError:
            return None  # The start that follows will say why.
        return cls(process, _Drain(process), script, spec, environment.for_runner(os.environ, spec))

    def discard_unless_it_runs(self, script: Script | None) -> None:
        """A runner starts with the variables that the top level sets, and this one has not."""
        changed = environment.for_runner(os.environ, self._spec).items() ^ self._variables.items()
        if script != self._script or not all(_SET_BY_LIBRARIES.fullmatch(n) for n, _ in changed):
            self.discard()

    def take(self, spec: RunnerSpec, loop: Loop) -> RunnerProcess | None:
        """Its process, if the guess was right. Either way there is no second chance."""
        if self._process and (spec != self._spec or self._process.has_exited()):
            self.discard()
        process, self._process = self._process, None
        if process:
            self._drain.stop()
            process.loop = loop
        return process

    def discard(self) -> None:
        if self._process:
            self._drain.stop()
            self._process.kill()
            self._process.close()
            self._process = None
