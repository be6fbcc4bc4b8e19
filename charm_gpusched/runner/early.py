"""A runner that a worker starts before the pool has, guessing what the first call will ask for."""

import os
import re
import threading
from collections.abc import Callable
from functools import partial

from ..core.attempts import RunnerSpec
from . import environment, protocol
from .loop import Loop
from .process import RunnerProcess
from .script import Script

_SET_BY_LIBRARIES = re.compile(r"(KMP|TORCHINDUCTOR|TF2?|TPU|CUDA_MODULE)_\w+")
"""Importing NumPy, PyTorch or JAX sets these for their own use, in the runner as well."""
_MEMORY_SECONDS = 0.2


class EarlyRunner:
    """While it waits, a thread looks after it, as the PE's loop may not turn yet."""

    def __init__(self, boot: protocol.Boot, memory_is_short: Callable[[], bool]) -> None:
        self._boot, self._loop = boot, Loop()
        self._variables = environment.for_runner(os.environ, boot.spec)
        self._process = RunnerProcess.start(self._loop, boot)
        self._is_waiting, self._was_killed = True, False
        # The top level's output is dropped. A full pipe would stop it, maybe while it holds a lock.
        for pipe in self._process.stdout, self._process.stderr:
            self._loop.watch(pipe, partial(os.read, pipe, 1 << 16))
        self._loop.every(_MEMORY_SECONDS, lambda: self._kill() if memory_is_short() else None)
        self._thread = threading.Thread(target=self._wait, name="gpusched-early", daemon=True)
        self._thread.start()

    def discard_unless_it_runs(self, script: Script | None) -> None:
        """A runner starts with the variables that the top level sets, and this one has not."""
        wanted = environment.for_runner(os.environ, self._boot.spec)
        changed = {name for name, _ in wanted.items() ^ self._variables.items()}
        if script != self._boot.script or not all(map(_SET_BY_LIBRARIES.fullmatch, changed)):
            self.discard()

    def take(self, spec: RunnerSpec, loop: Loop) -> RunnerProcess | None:
        """Its process, if the guess was right. Either way there is no second chance."""
        if not self._stop_waiting():
            return None
        if spec == self._boot.spec and not self._was_killed and not self._process.has_exited():
            self._process.loop = loop
            return self._process
        self._kill()
        self._process.close()
        return None

    def discard(self) -> None:
        if self._stop_waiting():
            self._kill()
            self._process.close()

    def _wait(self) -> None:
        while self._is_waiting and not self._was_killed:
            self._loop.turn(60)

    def _stop_waiting(self) -> bool:
        """False if it has been taken or discarded before."""
        was_waiting, self._is_waiting = self._is_waiting, False
        if was_waiting:
            self._loop.wake()
            self._thread.join()
            self._loop.close()
        return was_waiting

    def _kill(self) -> None:
        self._was_killed = True
        self._process.kill()
