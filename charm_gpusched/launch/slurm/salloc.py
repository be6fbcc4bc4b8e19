"""Gets an allocation of the pool's own from a login node, and gives it back."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

from ...base.errors import ConfigError
from ...base.text import printable

# salloc gives the allocation back when its command ends, and this one ends with its input. So the
# allocation cannot outlive the launcher, however that dies.
_HOLD = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"
_SITE_VARIABLES = re.compile(r"SLURM_(CONF\w*|JWT|CLUSTERS|TIME_FORMAT)")
_FIRST_LOOK_SECONDS = 1.0
_LONGEST_GAP_SECONDS = 60
_COMMAND_SECONDS = 20


@contextlib.contextmanager
def allocated(options: Sequence[str], tell: Callable[[str], None]) -> Iterator[None]:
    """Wait for an allocation, and give this process its variables. `tell` says why it waits."""
    for name in list(os.environ):  # The caller itself may run in a job.
        if name.startswith(("SLURM_", "SLURMD_")) and not _SITE_VARIABLES.fullmatch(name):
            del os.environ[name]
    with tempfile.TemporaryFile() as log, contextlib.closing(_Salloc(options, log)) as salloc:
        granted = salloc.wait_until_granted(tell)
        os.environ.update({k: v for k, v in granted.items() if k.startswith("SLURM")})
        try:
            yield
        finally:
            if ending := salloc.why_it_has_ended():
                raise ConfigError(ending)


class _QueueEntry(NamedTuple):
    state: str = ""
    reason: str = ""
    expected_start: str = ""


class _Salloc:
    """A running salloc command, which writes its messages to `log`."""

    def __init__(self, options: Sequence[str], log: IO[bytes]) -> None:
        self._log = log
        self._is_granted = False
        command = "salloc", "--job-name=charm_gpusched", "--no-kill", *options
        try:
            self._process = subprocess.Popen(
                [*command, sys.executable, "-I", "-c", _HOLD],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        except OSError as error:
            raise ConfigError(
                f"slurm= needs SLURM's salloc, which cannot be run here: {error.strerror}. "
                "Start the pool on a login node, or leave slurm= out to use this host."
            ) from None

    @property
    def _said(self) -> str:
        return os.pread(self._log.fileno(), 8000, 0).decode(errors="replace")

    @property
    def _job(self) -> str | None:
        match = re.search(r"job allocation (\d+)", self._said)
        return match[1] if match else None

    def wait_until_granted(self, tell: Callable[[str], None]) -> dict[str, str]:
        """Return the environment that salloc has given its command."""
        output = self._process.stdout
        assert output is not None
        gap, told = _FIRST_LOOK_SECONDS, ""
        while not select.select([output], [], [], gap)[0]:
            gap = min(1.5 * gap, _LONGEST_GAP_SECONDS)  # Sites ask that squeue be run sparingly.
            state, reason, start = self._ask_squeue()
            if state == "PENDING" and reason not in (told, "None"):
                told = reason
                expected = f" It is expected to start at {start}." if start[:1].isdigit() else ""
                tell(printable(f"SLURM job {self._job} waits in the queue: {reason}.{expected}"))
        for line in output:
            if line.startswith(b"{"):
                self._is_granted = True
                return dict(json.loads(line))
        said = "".join(f"\n  {printable(line)}" for line in self._said.splitlines())
        raise ConfigError(f"SLURM gave no allocation. Check the options in slurm=.{said}")

    def why_it_has_ended(self) -> str | None:
        state = self._ask_squeue().state
        if state in ("RUNNING", ""):
            return None
        if "time limit" in self._said or state == "TIMEOUT":
            return f"SLURM job {self._job} has reached its time limit. Ask for more with --time."
        how = "it was cancelled or preempted" if state == "COMPLETING" else state
        return f"SLURM job {self._job} has ended: {printable(how)}."

    def close(self) -> None:
        """Give the allocation back, or withdraw the request from the queue."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        if not self._is_granted:
            self._process.terminate()
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            if self._job:
                _output_of("scancel", self._job)

    def _ask_squeue(self) -> _QueueEntry:
        question = "--noheader", "--states=all", "--format=%T|%r|%S", f"--jobs={self._job}"
        answer = _output_of("squeue", *question).strip().split("|") if self._job else []
        return _QueueEntry(*answer) if len(answer) == 3 else _QueueEntry()


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, errors="replace", timeout=_COMMAND_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
