"""Prints what one task has printed, for the command `logs`."""

import codecs
import sys
import time
from collections import defaultdict
from collections.abc import Iterable

from ...base.errors import ControlError
from ...base.text import format_size
from ...scheduler.task_names import TaskId, matching, only_match, parse_id
from ..records.events import Event
from ..records.log_text import LogText, printable_log
from ..records.record import Status, StoredRun
from ..records.trials import read_trials

_POLL_SECONDS = 0.25
_SETTLE_SECONDS = 1.5
"""How long after a task's end the last of its output may reach the record."""


def print_log(run: StoredRun, name: str, follow: bool) -> None:
    """Print the log of the task with this id or label. With `follow`, go on until it ends."""
    try:
        task = _TaskHistory(run, parse_id(name) or _find_by_label(run, name))
        log, printer = run.log_of(str(task.id)), _LogPrinter()
        if follow:
            _check_before_waiting(task, run.status())
            last_seen = time.monotonic()
            while (status := run.status())["state"] == "running":
                printer.show(log.read())
                if not task.is_over(status):
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > _SETTLE_SECONDS:
                    break
                time.sleep(_POLL_SECONDS)
        status = run.status()
        printer.show(log.read())
        printer.end()
        task.catch_up()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ControlError(f"The log cannot be read: {error}.") from error
    for attempt in task.setbacks:
        heading = f"attempt {attempt['attempt']} {attempt['outcome']}: {attempt['message']}"
        _note(f"{heading}\n{attempt['traceback']}".rstrip())
    if not printer.has_shown:
        _explain_silence(task, status)


def _find_by_label(run: StoredRun, text: str) -> TaskId:
    trials = read_trials(run.status(), run.events())
    found = matching(text, ((task, trial.label) for task, trial in trials.items()), loosely=True)
    started = {task: label for task, label in found.items() if trials[task].ranks}
    return only_match(text, started or found, "task")


def _check_before_waiting(task: "_TaskHistory", status: Status) -> None:
    if status["state"] != "running" or task.is_running(status) or task.is_over(status):
        return
    number, index = task.id
    for job in status["jobs"]:
        if job["id"] == number and job["total"] is not None and index >= job["total"]:
            raise ControlError(f"There is no task {task.id}: job {number} has {job['total']:,}.")
    _note(f"task {task.id} is not running; waiting for it to start")


def _explain_silence(task: "_TaskHistory", status: Status) -> None:
    if status.get("format") == 1:
        raise ControlError(f"Run {status['run']} was recorded by a release that kept no logs.")
    if not task.has_ended and not task.setbacks and not task.is_running(status):
        raise ControlError(f"Run {status['run']} has no record that task {task.id} has started.")
    _note(f"task {task.id} has printed nothing, or its log has had to make room for others")


def _note(text: str) -> None:
    """Print to standard error, so that standard output has only the task's own text."""
    sys.stdout.flush()
    print(printable_log(f"--- {text}"), file=sys.stderr, flush=True)


class _TaskHistory:
    """Follows what the run's events say of one task."""

    def __init__(self, run: StoredRun, task_id: TaskId) -> None:
        self.id = task_id
        self.has_ended = False
        self.setbacks: list[Event] = []
        self._has_job = False
        self._events = run.event_reader()

    def is_running(self, status: Status) -> bool:
        return any(row["task"] == str(self.id) for row in status["running"])

    def is_over(self, status: Status) -> bool:
        if self.is_running(status):
            return False
        self.catch_up()
        # A full log, or one of an older format, lacks the task's end, so its job's counts too.
        is_open = status.get("more_jobs") or any(job["id"] == self.id.job for job in status["jobs"])
        return self.has_ended or (self._has_job and not is_open)

    def catch_up(self) -> None:
        for event in self._events.read():
            if event.get("job") != self.id.job:
                continue
            self._has_job = True
            if event["event"] == "ran":
                self.has_ended |= self.id.item in event["indices"]
            elif event["event"] == "span":
                self.has_ended |= 0 <= self.id.item - event["index"] < event["count"]
            elif event["event"] == "ended":
                self.has_ended |= event["index"] == self.id.item
            elif event["event"] == "attempt" and event["index"] == self.id.item:
                self.setbacks.append(event)
                self.has_ended |= event["outcome"] in ("failed", "cancelled")


class _LogPrinter:
    """Prints pieces of a log, with a heading wherever the attempt or the rank changes."""

    def __init__(self) -> None:
        self.has_shown = False
        self._stream = 0, 0
        self._mid_line = False
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders: dict[tuple[int, int], codecs.IncrementalDecoder] = defaultdict(
            lambda: decoder("replace")
        )

    def show(self, texts: Iterable[LogText]) -> None:
        for text in texts:
            stream = text.attempt, text.rank
            if stream != self._stream:
                self.end()
                has_ranks = text.rank or self._stream[1]
                _note(f"attempt {text.attempt}" + (f", rank {text.rank}" if has_ranks else ""))
            if text.skipped:
                self.end()
                _note(f"{format_size(text.skipped)} left out")
            self._stream, self.has_shown = stream, True
            self._mid_line = not text.data.endswith(b"\n")
            shown = printable_log(self._decoders[stream].decode(text.data))
            sys.stdout.buffer.write(shown.encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.flush()

    def end(self) -> None:
        if self._mid_line:
            self._mid_line = False
            print(flush=True)
