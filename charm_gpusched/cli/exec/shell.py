"""The task behind `charm-gpusched exec`: one shell command."""

import contextlib
import os
import selectors
import shutil
import signal
import subprocess
import sys
import time

from ...base.text import describe_exit
from ...values.blobs import write_all

_OUTPUT_KEPT = 64 << 10
"""Enough to hold an out-of-memory error and all that a launcher such as torchrun adds to it."""
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3
"""For what ends just after the shell, as a `>(tee log)` does."""


class CommandError(subprocess.CalledProcessError):
    """It has the end of both streams, in which the pool looks for GPU errors."""

    def __str__(self) -> str:
        return f"the command {describe_exit(self.returncode)}"


def find_shell() -> str:
    return shutil.which("bash") or "/bin/sh"


def as_bytes(line: str) -> bytes:
    """Those that its file had, whatever this host's locale is."""
    return line.encode("utf-8", "surrogateescape")


def command(line: str) -> None:
    """Checkpoints and `status` know it by this name."""
    with subprocess.Popen(
        [find_shell(), "-c", "--", as_bytes(line)],
        # Or Python would hold its output back from the log, and lose it when it is killed.
        env={"PYTHONUNBUFFERED": "1", **os.environ},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as shell:
        try:
            outputs = _pass_output_on(shell)
        finally:
            # What it has left in the background would share the GPU with the next command.
            with contextlib.suppress(OSError):
                os.killpg(shell.pid, signal.SIGKILL)
    if shell.returncode:
        raise CommandError(
            shell.returncode, line, *(end.decode(errors="replace") for end in outputs)
        )


def _pass_output_on(shell: "subprocess.Popen[bytes]") -> list[bytes]:
    """Until the shell has ended. Gives the end of standard output, and that of standard error."""
    assert shell.stdout and shell.stderr
    kept, last_seen = {1: b"", 2: b""}, time.monotonic()
    with selectors.DefaultSelector() as pipes:
        pipes.register(shell.stdout, selectors.EVENT_READ, 1)
        pipes.register(shell.stderr, selectors.EVENT_READ, 2)
        while pipes.get_map() or _has_processes(shell):
            if shell.poll() is None:
                last_seen = time.monotonic()
            is_last_round = time.monotonic() > last_seen + _GRACE_SECONDS
            for pipe, _ in pipes.select(_POLL_SECONDS if pipes.get_map() else _POLL_SECONDS / 20):
                if data := os.read(pipe.fd, 1 << 20):
                    write_all(pipe.data, data)
                    kept[pipe.data] = (kept[pipe.data] + data)[-_OUTPUT_KEPT:]
                else:
                    pipes.unregister(pipe.fileobj)
            if is_last_round and (pipes.get_map() or _has_processes(shell)):
                print("charm-gpusched: killing what it left in the background", file=sys.stderr)
                break
    shell.wait()
    return list(kept.values())


def _has_processes(shell: "subprocess.Popen[bytes]") -> bool:
    """In its process group, which it leads."""
    shell.poll()
    try:
        os.killpg(shell.pid, 0)
    except OSError:
        return False
    return True
