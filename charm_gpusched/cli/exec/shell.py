"""Runs one command until all that it has started has ended: the task behind `exec` and `add`."""

import contextlib
import operator
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ...base.errors import TaskTimeoutError
from ...base.processes import reaper
from ...base.text import describe_exit, first_few
from ...runs.trials.context import context
from ...values.blobs import write_all
from .bash import as_bytes, find_bash
from .named_files import NamedFiles

_OUTPUT_KEPT = 64 << 10
"""Enough to hold an out-of-memory error and all that a launcher such as torchrun adds to it."""
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3
"""How long a program's helpers may take to end after it, as a `>(tee log)` does."""
_HELPERS = Path(__file__).with_name("command.bash").read_text()
_MOST_NAMED = 3


class CommandError(subprocess.CalledProcessError):
    """A command has failed. The pool looks for GPU errors in its `stdout` and `stderr`."""

    def __str__(self) -> str:
        return f"{self.cmd} {describe_exit(self.returncode)}"


class ShellScript(NamedTuple):
    """A command of a file, with the state in which the lines before it have left the shell."""

    file: str
    number: int
    text: str
    directory: str
    definitions: str
    options: str
    is_chore: bool


def call_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the options of a call whose tasks run commands, and take their label first."""
    options = {**given, "return_exceptions": True, "label": operator.itemgetter(0)}
    options["chunksize"] = 1  # No worker holds a command in advance, so that the order is exact.
    if "retries" in given:
        options["retry_on"] = CommandError, TaskTimeoutError
    return options


def command(_label: str, script: ShellScript, note: dict[str, Any] | None) -> dict[str, Any] | None:
    """Run a file's command, and complete its `note` for the checkpoint, which knows this name."""
    # Blank lines make bash's messages name the right line.
    text = "\n" * (script.number - 2) + script.text.replace("'", "'\\''")
    code = [script.definitions, _HELPERS, f"_gpusched_text='{text}'", "set -o pipefail"]
    files = NamedFiles(shows_trace="set -o xtrace" in script.options)
    code += script.options, files.START_TRACE if note else ""
    notes, its_end = os.pipe()
    # The code may hold secrets, which every user could read in the shell's arguments.
    with tempfile.TemporaryFile() as source, open(notes, "rb"), open(its_end, "wb"):
        write_all(source.fileno(), as_bytes("\n".join(code)))
        start = '. /dev/stdin; eval "$_gpusched_text"'
        words = [find_bash(), "-c", start, script.file, str(its_end)]
        options = {"stdin": source, "pass_fds": [its_end]}
        run(words, as_bytes(script.directory), os.environ, {notes: files.read_trace}, **options)
    if note is None:
        return None
    digests = files.as_they_are_now() if script.is_chore else files.inputs()
    return {**note, "files": digests, "ended": time.time()}


def run(
    words: Sequence[str],
    directory: str | bytes,
    variables: Mapping[str, str],
    notes: Mapping[int, Callable[[bytes], bool]] = {},
    **options: Any,
) -> None:
    """Run a program, pass its output on, and raise CommandError if any part of it fails.

    `notes` has a reader for each further pipe, which returns True once only leftovers remain.
    If the task is killed, the runner's reaper ends all of its processes.
    """
    reaper.adopt_orphans()
    with subprocess.Popen(
        words,
        cwd=directory,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        **{"stdin": subprocess.DEVNULL, **options},
    ) as process:
        family = _Family(process.pid)
        outputs = _pass_output_on(process, family, notes)
        process.returncode = family.codes[process.pid]
    if code := process.returncode or family.failure_of_leftover():
        who = "the command" if process.returncode else "a process that it left in the background"
        raise CommandError(code, who, *(end.decode(errors="replace") for end in outputs))


class _Family:
    """Reaps a command's first process and the orphans of the others, and notes how each ended."""

    def __init__(self, first: int) -> None:
        self.codes: dict[int, int] = {}
        self.first_ended: float | None = None
        self._first, self._started = first, time.monotonic()
        self._ended: dict[int, float] = {}
        self._has_said = False

    def is_alive(self) -> bool:
        is_alive, now = reaper.reap(self.codes), time.monotonic()
        self._ended |= dict.fromkeys(self.codes.keys() - self._ended.keys(), now)
        self.first_ended = self.first_ended or self._ended.get(self._first)
        if is_alive and not self._has_said and now > (self.first_ended or now) + _GRACE_SECONDS:
            self._has_said = True
            self._say_what_is_left()
        return is_alive

    def failure_of_leftover(self) -> int:
        """Return the code of an orphan that has failed, or 0.

        The helpers of a long program, such as Ray's workers, often end badly along with it.
        """
        assert self.first_ended is not None
        was_long = self.first_ended > self._started + _GRACE_SECONDS
        since = self.first_ended + _GRACE_SECONDS if was_long else 0
        codes = (code for pid, code in self.codes.items() if self._ended[pid] > since)
        return next((code for code in codes if code not in (0, -signal.SIGPIPE)), 0)

    def _say_what_is_left(self) -> None:
        names = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.pid != self._first:
                    names.append(f"{process.name()} (pid {process.pid})")
        left = ", ".join(first_few(names, _MOST_NAMED))
        context().report(only_leftovers_remain=left)
        print(f"charm-gpusched: it keeps its GPU until these have ended: {left}", file=sys.stderr)


def _pass_output_on(
    process: "subprocess.Popen[bytes]",
    family: _Family,
    notes: Mapping[int, Callable[[bytes], bool]],
) -> list[bytes]:
    """Copy the command's output until it ends, and return the last part of each stream."""
    assert process.stdout and process.stderr
    streams, kept = {process.stdout.fileno(): 1, process.stderr.fileno(): 2}, {1: b"", 2: b""}
    with selectors.DefaultSelector() as pipes:
        for descriptor in *streams, *notes:
            pipes.register(descriptor, selectors.EVENT_READ)
        pause = _POLL_SECONDS
        # A server outside may hold a pipe for ever, so its end is not waited for.
        while (is_alive := family.is_alive()) or pipes.select(0):
            pause = min(2 * pause, _POLL_SECONDS)
            for pipe, _ in pipes.select(pause if is_alive else 0):
                if not (data := os.read(pipe.fd, 1 << 20)):
                    pipes.unregister(pipe.fd)
                    pause = _POLL_SECONDS / 200  # The process is about to end.
                elif stream := streams.get(pipe.fd):
                    write_all(stream, data)
                    kept[stream] = (kept[stream] + data)[-_OUTPUT_KEPT:]
                elif notes[pipe.fd](data):
                    family.first_ended = time.monotonic()
    return list(kept.values())
