"""Runs the commands of `exec` in a `Pool`, and says which have failed."""

import contextlib
import functools
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...api import arguments
from ...api.calls import submitting
from ...api.calls.futures import TaskFuture
from ...api.calls.options import check_keywords
from ...api.plain import hosts
from ...api.plain.pool import Pool
from ...base.background import on_thread
from ...base.errors import ConfigError, GpuSchedError
from ...base.notices import say
from ...base.text import counted, first_few, printable, shortened
from ...base.text_files import as_text
from ...runs.records.log_text import printable_log
from ...runs.records.record import StoredRun
from . import shell, successes
from .lines import Line, read_lines
from .refusals import LineChecker, is_plain_command
from .script import EndOfScript, ScriptReader, ShellCommand

_LAST_LINES = 5
_LONGEST_LINE = 300
_MOST_NAMED = 20
_MOST_QUEUED = 10_000
"""The number of commands that are read ahead of the GPUs."""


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
        where = f"line {self.command.line.number}, task {self.future.task_id}"
        return printable(f"{where}: {shortened(self.command.label, _LONGEST_LINE)}: {self.reason}")

    def last_lines(self, run: StoredRun) -> Iterator[str]:
        lines = printable_log(run.log_of(self.future.task_id).end(_LAST_LINES)).splitlines()
        # In the log, a burst on standard output can land behind the error that followed it.
        errors = (
            printable_log(getattr(self.error, "stderr", "")).rstrip().splitlines()[-_LAST_LINES:]
        )
        if errors and errors[-1] not in lines:
            lines += errors
        return (shortened(line, _LONGEST_LINE) for line in lines)


def run(
    file: str, options: dict[str, Any], is_dry_run: bool, slurm: str | None, allocations: int | None
) -> int:
    """Run the commands of a file, or of standard input for "-", and return the exit status."""
    check_keywords(options)
    hosts.choose(None, None, slurm, allocations)  # The pool may start late, or in a dry run never.
    is_stream, checker = file == "-", LineChecker()
    lines = _read(file) if is_stream else list(_read(file))
    for line in () if is_stream else lines:
        checker.check(line)
    if is_dry_run:
        return _show(file, lines, checker.check if is_stream else None)
    for number in signal.SIGTERM, signal.SIGHUP:  # So that the failures are still listed.
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    # Without debug, since a command's task reaps all children of its process.
    new_pool = functools.partial(Pool, slurm=slurm, allocations=allocations, debug=False)
    this = _FileRun(new_pool, options, is_stream)
    try:
        with ScriptReader(file, this.add, this.wait) as reader, contextlib.closing(this):
            this.run(reader, lines)
    finally:
        sys.stderr.writelines(f"{line}\n" for line in _failure_summary(this))
    if this.successes and this.successes.count:
        say(f"The checkpoint had {counted(this.successes.count, 'command')} done already.")
    elif not this.count and not this.has_bad_line:
        say(f"{printable(file)} holds no command.")
    return 1 if this.failures or this.has_bad_line else 0


def _show(file: str, lines: Iterable[Line], check: Callable[[Line], None] | None) -> int:
    def show(text: str) -> bool:
        print(printable(text), flush=True)
        return True

    reader = ScriptReader(file, lambda command: show(command.label), lambda: show("wait"))
    with reader, contextlib.suppress(EndOfScript):
        for line in lines:
            if check:
                check(line)
            reader.read(line)
    return 0


class _FileRun:
    """Runs the commands of one file in a pool, and keeps a list of those that did not succeed.

    A file's commands are gathered up to each `wait`, so that a bad line is met before they start.
    """

    def __init__(
        self, new_pool: Callable[[], Pool], options: dict[str, Any], is_stream: bool
    ) -> None:
        self.count = 0
        self.has_bad_line = False
        self.failures: list[_FailedCommand] = []
        directory = options.get("checkpoint")
        self.successes = successes.Successes(directory) if directory else None
        self._is_stream = is_stream
        self._new_pool = new_pool
        self._pool: Pool | None = None
        self._gathered: list[ShellCommand] = []
        self._unfinished = 0
        self._changed = threading.Condition()
        self._options = shell.call_options(options)
        if directory:
            self._options["checkpoint_version"] = successes.VERSION

    def run(self, reader: ScriptReader, lines: Iterable[Line]) -> None:
        try:
            if self._is_stream:
                self._while_pool_lives(lambda: self._follow(reader, lines))
            else:
                for line in lines:
                    reader.read(line)
        except EndOfScript:
            pass
        except GpuSchedError as error:  # A bad line must not cost the commands that have started.
            self.has_bad_line, self._gathered = True, []
            say(f"{error} The rest is not run." if self.count else str(error))
        self.wait()

    def add(self, command: ShellCommand) -> None:
        self._gathered.append(command)
        if self._is_stream or len(self._gathered) == _MOST_QUEUED:
            self._wait_until_below(_MOST_QUEUED)
            self._start_gathered()

    def wait(self) -> bool:
        """Wait for all commands so far, and return True if none has failed."""
        self._start_gathered()
        self._wait_until_below(1)
        if self.successes:
            self.successes.pass_wait()
        return not self.failures and not self.has_bad_line

    def close(self) -> None:
        if self._pool:
            self._pool.terminate()
            self._pool.join()  # This waits for the callbacks that note what was cut short.

    def _started_pool(self) -> Pool:
        if self._pool is None:
            self._pool = self._new_pool()
            welcome = self._pool._client().welcome
            self.record = StoredRun(welcome.settings.state_dir, welcome.run_id)
        return self._pool

    def _follow(self, reader: ScriptReader, lines: Iterable[Line]) -> None:
        """Read lines as they come. A bad command fails alone, unless later lines depend on it."""
        checker = LineChecker()
        for line in lines:
            try:
                checker.check(line)
            except ConfigError as error:
                if not is_plain_command(line):
                    raise
                self.has_bad_line = True
                say(str(error))
            else:
                reader.read(line)

    def _while_pool_lives(self, read: Callable[[], None]) -> None:
        """Call `read` on a thread, as the next line may never come, and raise if the pool ends."""
        client, outcome = self._started_pool()._client(), on_thread(read)
        while not outcome.done():
            if client.has_ended.wait(0.05) and client.ending:
                raise GpuSchedError(client.ending.message)
        outcome.result()

    def _start_gathered(self) -> None:
        gathered, self._gathered = self._gathered, []
        missing: Sequence[tuple[ShellCommand, object]] = [(each, None) for each in gathered]
        if self.successes:
            missing = list(self.successes.missing(gathered))
        if not missing:
            return
        pool = self._started_pool()
        items = [(command.label, command.script, note) for command, note in missing]
        if self._is_stream:
            futures = [pool.apply_async(shell.command, item, **self._options) for item in items]
        else:  # One call knows its total, and so can show the time left.
            work = pool._work(shell.command, "apply", self._options)
            futures = submitting.start_tasks(work, [arguments.call_item(i, None) for i in items])
        for (command, _), future in zip(missing, futures, strict=True):
            self._watch(command, future)

    def _watch(self, command: ShellCommand, future: TaskFuture[Any]) -> None:
        def on_ended(result: Any) -> None:
            if isinstance(result, BaseException):
                self.failures.append(failure := _FailedCommand(command, future, result))
                if failure.has_run:
                    say(failure.headline)
            elif self.successes:
                self.successes.add(result)
            self._count_unfinished(-1)

        self.count += 1
        self._count_unfinished(1)
        future._set_callbacks(on_ended, on_ended)

    def _count_unfinished(self, change: int) -> None:
        with self._changed:
            self._unfinished += change
            self._changed.notify_all()

    def _wait_until_below(self, number: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._unfinished < number)


def _failure_summary(run: _FileRun) -> Iterator[str]:
    failures = sorted(run.failures, key=lambda failure: failure.command.line.number)
    if not failures:
        return
    yield f"\n{len(failures):,} of {counted(run.count, 'command')} did not succeed:"
    left_out: defaultdict[str, list[str]] = defaultdict(list)
    for failure in failures:
        if failure.has_run:
            yield f"\n{failure.headline}"
            yield from (f"    {line}" for line in failure.last_lines(run.record))
        else:
            left_out[failure.reason].append(str(failure.command.line.number))
    for reason, numbers in left_out.items():
        named = ", ".join(first_few(numbers, _MOST_NAMED))
        lines = f"lines {named}" if numbers[1:] else f"line {named}"
        yield f"\n{counted(len(numbers), 'command')} did not run to the end ({lines}): {reason}"
    if run.successes:
        yield "\nThe same command line runs only these again, and what has waited for them."
    else:
        yield "\nWith --checkpoint DIR, a rerun leaves out what has succeeded."


def _read(file: str) -> Iterator[Line]:
    name = "Standard input" if file == "-" else printable(file)
    try:
        with open(0 if file == "-" else file, "rb", closefd=file != "-") as stream:
            yield from read_lines(as_text(stream), is_stream=file == "-")
    except OSError as error:
        raise ConfigError(f"{name} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{name} is not text. Save the commands in UTF-8.") from None
