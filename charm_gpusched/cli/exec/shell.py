"""Runs one shell command. This is the task behind `charm-gpusched exec`."""

import os
import selectors
import shutil
import subprocess
import sys
import time

from ...base.processes.sessions import has_exited, kill_session, session_members
from ...base.text import describe_exit
from ...values.blobs import write_all

_OUTPUT_KEPT = 64 << 10
"""Enough to hold an out-of-memory error and all that a launcher such as torchrun adds to it."""
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3
"""How long background processes may outlast the shell, as a `>(tee log)` does."""


class CommandError(subprocess.CalledProcessError):
    """A command has failed. The pool looks for GPU errors in its `stdout` and `stderr`."""

    def __str__(self) -> str:
        return f"the command {describe_exit(self.returncode)}"


def find_shell() -> str:
    return shutil.which("bash") or "/bin/sh"


def as_bytes(line: str) -> bytes:
    """Return the bytes that the line had in its file, whatever this host's locale is."""
    return line.encode("utf-8", "surrogateescape")


def command(line: str) -> None:
    """Run a command line, and raise if it fails. Stored checkpoints know this function's name."""
    with subprocess.Popen(
        [find_shell(), "-c", "--", as_bytes(line)],
        # Without this, Python would buffer the command's output, and lose it when killed.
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
            kill_session(shell)
    if shell.returncode:
        raise CommandError(
            shell.returncode, line, *(end.decode(errors="replace") for end in outputs)
        )


def _pass_output_on(shell: "subprocess.Popen[bytes]") -> list[bytes]:
    """Copy the command's output until it ends, and return the last part of each stream."""
    assert shell.stdout and shell.stderr
    kept, last_seen = {1: b"", 2: b""}, time.monotonic()
    with selectors.DefaultSelector() as pipes:
        pipes.register(shell.stdout, selectors.EVENT_READ, 1)
        pipes.register(shell.stderr, selectors.EVENT_READ, 2)
        while pipes.get_map() or _has_processes(shell):
            if not has_exited(shell):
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
    return list(kept.values())


def _has_processes(shell: "subprocess.Popen[bytes]") -> bool:
    return not has_exited(shell) or bool(session_members(shell))
