"""Runs the commands of `exec` in a `Pool`, and says which have failed."""

import contextlib
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from queue import Empty, Queue
from typing import Any, NamedTuple

from ...api import arguments
from ...api.calls import submitting
from ...api.calls.futures import TaskFuture
from ...api.calls.options import check_keywords
from ...api.plain.pool import Pool
from ...base.errors import ConfigError, GpuSchedError, TaskTimeoutError
from ...base.notices import say
from ...base.text import counted, printable
from ...runs.records.log_text import cut_line, printable_log
from ...runs.records.record import StoredRun
from . import shell
from .command_file import ShellCommand, read_commands

_LAST_LINES = 5
_LONGEST_LINE = 300
_MOST_NAMED = 20
_MOST_QUEUED = 10_000
"""The number of commands that are read from standard input ahead of the GPUs."""
_CHECKPOINT_VERSION = "1"
"""The fixed `checkpoint_version` of `exec`, so that an upgrade runs no finished command again."""


class _FailedCommand(NamedTuple):
    command: ShellCommand
    future: TaskFuture[Any]
    error: BaseException

    @property
    def has_run(self) -> bool:
        return self.future.host is not None

    @property
    def reason(self) -> str:
        return printable(getattr(self.error, "reason", str(self.error)))

    @property
    def headline(self) -> str:
        where = f"line {self.command.number}, task {self.future.task_id}"
        return printable(f"{where}: {cut_line(self.command.label, _LONGEST_LINE)}: {self.reason}")

    def last_lines(self, run: StoredRun) -> Iterator[str]:
        lines = printable_log(run.log_of(self.future.task_id).end(_LAST_LINES)).splitlines()
        # In the log, a burst on standard output can land behind the error that followed it.
        errors = (
            printable_log(getattr(self.error, "stderr", "")).rstrip().splitlines()[-_LAST_LINES:]
        )
        if errors and errors[-1] not in lines:
            lines += errors
        return (cut_line(line, _LONGEST_LINE) for line in lines)


def run(file: str, options: dict[str, Any], is_dry_run: bool) -> int:
    """Run the commands of a file, or of standard input for "-", and return the exit status."""
    check_keywords(options)
    commands = _read(file) if file == "-" else list(_read(file))
    if is_dry_run:
        for command in commands:
            print(printable(command.text), flush=True)
        return 0
    if not commands:
        say(f"{printable(file)} holds no command.")
        return 0
    for number in signal.SIGTERM, signal.SIGHUP:  # So that the failures are still listed.
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    pool = _CommandPool(options)
    try:
        with pool:
            pool.run(commands)
    finally:
        summary = _failure_summary(pool, options.get("checkpoint"))
        sys.stderr.writelines(f"{line}\n" for line in summary)
    return 1 if pool.failures or pool.is_cut_short else 0


class _CommandPool(Pool):
    """A pool that runs shell commands, and keeps a list of those that did not succeed."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self.count = 0
        self.is_cut_short = False
        self.failures: list[_FailedCommand] = []
        self._room = threading.Semaphore(_MOST_QUEUED)
        welcome = self._client().welcome
        self.record = StoredRun(welcome.settings.state_dir, welcome.run_id)
        self._options = dict(options)
        self._options.update(return_exceptions=True, label=lambda args: args[0])
        if "retries" in options:
            self._options["retry_on"] = shell.CommandError, TaskTimeoutError
        if "checkpoint" in options:
            self._options["checkpoint_version"] = _CHECKPOINT_VERSION

    def __exit__(self, *_: object) -> None:
        self.terminate()
        self.join()  # This waits for the callbacks that note what was cut short.

    def run(self, commands: Iterable[ShellCommand]) -> None:
        try:
            if isinstance(commands, list):
                self._start_all(commands)
            else:
                for command in self._while_pool_lives(commands):
                    self._room.acquire()
                    future = self.apply_async(shell.command, [command.text], **self._options)
                    self._watch(command, future)
        except GpuSchedError as error:  # A bad line must not cost the commands before it.
            self.is_cut_short = True
            say(f"{error} The rest is not read." if self.count else str(error))
        self.close()
        self.join()

    def _while_pool_lives(self, commands: Iterable[ShellCommand]) -> Iterator[ShellCommand]:
        """Yield commands until the pool ends. A thread reads them, as the next may never come."""
        arrived: Queue[ShellCommand | Exception | None] = Queue(1)

        def read() -> None:
            try:
                for command in commands:
                    arrived.put(command)
                arrived.put(None)
            except Exception as error:
                arrived.put(error)

        threading.Thread(target=read, daemon=True).start()
        while not (ending := self._client().ending):
            with contextlib.suppress(Empty):
                if (command := arrived.get(timeout=0.2)) is None:
                    return
                if isinstance(command, Exception):
                    raise command
                yield command
        raise GpuSchedError(ending.message)

    def _start_all(self, commands: list[ShellCommand]) -> None:
        """Submit the commands as one call, which knows its total and so can show the time left."""
        work = self._work(shell.command, "apply", self._options)
        items = [arguments.call_item([command.text], None) for command in commands]
        for command, future in zip(commands, submitting.start_tasks(work, items), strict=True):
            self._watch(command, future)

    def _watch(self, command: ShellCommand, future: TaskFuture[Any]) -> None:
        def on_ended(error: BaseException | None) -> None:
            self._room.release()
            if error is None:
                return
            failure = _FailedCommand(command, future, error)
            self.failures.append(failure)
            if failure.has_run:
                say(failure.headline)

        self.count += 1
        future._set_callbacks(on_ended, None)


def _failure_summary(pool: _CommandPool, checkpoint: str | None) -> Iterator[str]:
    failures = sorted(pool.failures, key=lambda failure: failure.command)
    if not failures:
        return
    yield f"\n{len(failures):,} of {counted(pool.count, 'command')} did not succeed:"
    left_out: defaultdict[str, list[str]] = defaultdict(list)
    for failure in failures:
        if failure.has_run:
            yield f"\n{failure.headline}"
            yield from (f"    {line}" for line in failure.last_lines(pool.record))
        else:
            left_out[failure.reason].append(str(failure.command.number))
    for reason, numbers in left_out.items():
        named = ", ".join(numbers[:_MOST_NAMED]) + ", ..." * (len(numbers) > _MOST_NAMED)
        lines = f"lines {named}" if numbers[1:] else f"line {named}"
        yield f"\n{counted(len(numbers), 'command')} did not run to the end ({lines}): {reason}"
    if checkpoint:
        yield "\nThe same command line runs only these again."
    else:
        yield "\nWith --checkpoint DIR, a rerun leaves out what has succeeded."


def _read(file: str) -> Iterator[ShellCommand]:
    name = "Standard input" if file == "-" else printable(file)
    try:
        with open(0 if file == "-" else file, "rb", closefd=file != "-") as stream:
            yield from read_commands(stream)
    except OSError as error:
        raise ConfigError(f"{name} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{name} is not text. Save the commands in UTF-8.") from None
