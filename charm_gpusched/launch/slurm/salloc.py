"""An allocation of the pool's own, asked for from a login node."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence

from ...base.errors import ConfigError
from ...base.text import printable
from .. import processes

# salloc gives the allocation back when its command ends, and this one ends with its input. So the
# allocation cannot outlive the launcher, however that dies.
_HOLD = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"
_OF_THE_SITE = re.compile(r"SLURM_(CONF\w*|JWT|CLUSTERS|TIME_FORMAT)")
_FIRST_LOOK_SECONDS = 1.0
_LONGEST_GAP_SECONDS = 60
_COMMAND_SECONDS = 20


@contextlib.contextmanager
def allocated(options: Sequence[str], tell: Callable[[str], None]) -> Iterator[None]:
    """Inside, this process has the job's variables. `tell` says why the job waits."""
    for name in list(os.environ):  # Of a job in which the caller itself may run.
        if name.startswith(("SLURM_", "SLURMD_")) and not _OF_THE_SITE.fullmatch(name):
            del os.environ[name]
    salloc = _Salloc(options)
    try:
        granted = salloc.wait_until_granted(tell)
        os.environ.update({k: v for k, v in granted.items() if k.startswith("SLURM")})
        try:
            yield
        finally:
            if ending := salloc.why_it_has_ended():
                raise ConfigError(ending)
    finally:
        salloc.give_back()


class _Salloc:
    def __init__(self, options: Sequence[str]) -> None:
        self._said = ""
        self._is_granted = False
        try:
            self._process = subprocess.Popen(
                [
                    "salloc",
                    "--job-name=charm_gpusched",
                    "--no-kill",
                    *options,
                    sys.executable,
                    "-I",
                    "-c",
                    _HOLD,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            raise ConfigError(
                f"slurm= needs SLURM's salloc, which cannot be run here: {error.strerror}. "
                "Start the pool on a login node, or leave slurm= out to use this host."
            ) from None
        self._listener = processes.pump(self._process.stderr, self._note)

    @property
    def _job(self) -> str | None:
        match = re.search(r"job allocation (\d+)", self._said)
        return match[1] if match else None

    def wait_until_granted(self, tell: Callable[[str], None]) -> dict[str, str]:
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
        self._listener.join(1)
        said = "".join(f"\n  {printable(line)}" for line in self._said.splitlines())
        raise ConfigError(f"SLURM gave no allocation. Check the options in slurm=.{said}")

    def why_it_has_ended(self) -> str | None:
        state = self._ask_squeue()[0]
        if state in ("RUNNING", ""):
            return None
        if "time limit" in self._said or state == "TIMEOUT":
            return f"SLURM job {self._job} has reached its time limit. Ask for more with --time."
        how = "it was cancelled or preempted" if state == "COMPLETING" else state
        return f"SLURM job {self._job} has ended: {printable(how)}."

    def give_back(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        if not self._is_granted:
            self._process.terminate()  # That withdraws a request from the queue.
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            if self._job:
                _run("scancel", self._job)

    def _note(self, data: bytes) -> None:
        self._said = (self._said + data.decode(errors="replace"))[:8000]

    def _ask_squeue(self) -> list[str]:
        """The job's state, why it waits, and when it should start."""
        question = "--noheader", "--states=all", "--format=%T|%r|%S", f"--jobs={self._job}"
        answer = _run("squeue", *question).strip().split("|") if self._job else []
        return answer if len(answer) == 3 else ["", "", ""]


def _run(*command: str) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, errors="replace", timeout=_COMMAND_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
