"""A runner that a worker starts before the pool has, guessing what the first call will ask for."""

import os
import re
from dataclasses import dataclass

from ..core.messages import RunnerSpec
from . import environment, protocol
from .loop import Loop
from .process import RunnerProcess
from .script import Script

_SET_BY_LIBRARIES = re.compile(r"(KMP|TORCHINDUCTOR|TF2?|TPU|CUDA_MODULE)_\w+")
"""Importing NumPy, PyTorch or JAX sets these for their own use, in the runner as well."""


@dataclass
class EarlyRunner:
    _process: RunnerProcess | None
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
        return cls(process, script, spec, environment.for_runner(os.environ, spec))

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
            process.loop = loop
        return process

    def discard(self) -> None:
        if self._process:
            self._process.kill()
            self._process.close()
            self._process = None
