"""The command `logs`: what one task has printed."""

import argparse
import codecs
import sys
import time
from collections import defaultdict
from typing import TYPE_CHECKING

from ..base.errors import ControlError
from ..base.text import format_size
from ..runs.records.log_text import LogText, as_text

if TYPE_CHECKING:
    from ..runs.records.events import Event
    from ..runs.records.record import Status, StoredRun

_POLL_SECONDS = 0.25
_SETTLE_SECONDS = 1.5
"""How long after a task's end the last of its output may reach the record."""


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    purpose = "print what one task has printed, in each attempt"
    parser = subparsers.add_parser("logs", help=purpose, description=purpose)
    parser.add_argument("task", metavar="TASK", help="its id, such as 1.3, or words of its label")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the task ends")
    parser.add_argument("--run", metavar="ID", help="which run, by its id or its SLURM job's")
    parser.set_defaults(handler=_logs)


def _logs(args: argparse.Namespace) -> int:
    from ..runs.records.control import choose_run

    run = choose_run(args.run)
    try:
        task = _Task(run, _find(run, args.task))
        log, printer = run.log_of(task.id), _Printer()
        if args.follow:
            _check_before_waiting(task, run.status())
            last_seen = time.monotonic()
            while (status := run.status())["state"] == "running":
                printer.show(*log.read())
                if not task.is_over(status):
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > _SETTLE_SECONDS:
                    break
                time.sleep(_POLL_SECONDS)
        status = run.status()
        printer.show(*log.read())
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
    return 0


def _find(run: "StoredRun", text: str) -> str:
    from ..runs.records.trials import read_trials
    from ..scheduler.task_names import matching, only_match, parse_id

    if numbers := parse_id(text):
        return "{}.{}".format(*numbers)
    labels = (event for event in run.events() if event["event"] == "labels")
    pairs = [(task, trial.label) for task, trial in read_trials(run.status(), labels).items()]
    return str(only_match(text, matching(text, pairs, loosely=True), "task that has started"))


def _check_before_waiting(task: "_Task", status: "Status") -> None:
    if status["state"] != "running" or task.is_running(status) or task.is_over(status):
        return
    number, index = map(int, task.id.split("."))
    for job in status["jobs"]:
        if job["id"] == number and job["total"] is not None and index >= job["total"]:
            raise ControlError(f"There is no task {task.id}: job {number} has {job['total']:,}.")
    _note(f"task {task.id} is not running; waiting for it to start")


def _explain_silence(task: "_Task", status: "Status") -> None:
    if status.get("format") == 1:
        raise ControlError(f"Run {status['run']} was recorded by a release that kept no logs.")
    if not task.has_ended and not task.setbacks and not task.is_running(status):
        raise ControlError(f"Run {status['run']} has no record that task {task.id} has started.")
    _note(f"task {task.id} has printed nothing, or its log has had to make room for others")


def _note(text: str) -> None:
    """Standard output has the task's own text alone."""
    sys.stdout.flush()
    print(as_text(f"--- {text}"), file=sys.stderr, flush=True)


class _Task:
    """What the events say of it."""

    def __init__(self, run: "StoredRun", task_id: str) -> None:
        self.id = task_id
        self.has_ended = False
        self.setbacks: list[Event] = []
        self._job, self._index = map(int, task_id.split("."))
        self._has_job = False
        self._events = run.event_reader()

    def is_running(self, status: "Status") -> bool:
        return any(row["task"] == self.id for row in status["running"])

    def is_over(self, status: "Status") -> bool:
        """A task that is cancelled while it waits leaves no event, so that takes its job's end."""
        if self.is_running(status):
            return False
        self.catch_up()
        is_open = status.get("more_jobs") or any(job["id"] == self._job for job in status["jobs"])
        return self.has_ended or (self._has_job and not is_open)

    def catch_up(self) -> None:
        for event in self._events.read():
            if event.get("job") != self._job:
                continue
            self._has_job = True
            if event["event"] == "ran":
                self.has_ended |= self._index in event["indices"]
            elif event["event"] == "span":
                self.has_ended |= 0 <= self._index - event["index"] < event["count"]
            elif event["event"] == "attempt" and event["index"] == self._index:
                self.setbacks.append(event)
                self.has_ended |= event["outcome"] in ("failed", "cancelled")


class _Printer:
    def __init__(self) -> None:
        self.has_shown = False
        self._stream = 0, 0
        self._mid_line = False
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders: dict[tuple[int, int], codecs.IncrementalDecoder] = defaultdict(
            lambda: decoder("replace")
        )

    def show(self, *texts: LogText) -> None:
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
            shown = as_text(self._decoders[stream].decode(text.data))
            sys.stdout.buffer.write(shown.encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.flush()

    def end(self) -> None:
        if self._mid_line:
            self._mid_line = False
            print(flush=True)
