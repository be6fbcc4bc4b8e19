"""`read_results()`: a run's tasks as the rows of a table."""

import time
from typing import Any

from ...base.errors import ControlError
from ...base.notices import say
from ...scheduler.task_names import TaskId
from ..trials.summaries import DESCRIBED_TASKS
from .events import Event
from .lookup import find_run
from .record import Status, StoredRun
from .trials import Trial, describe_lost_origins, load_trials

Row = dict[str, Any]

_PATIENCE_SECONDS = 2
_POLL_SECONDS = 0.05

_own_run: StoredRun | None = None


def set_own_run(run: StoredRun) -> None:
    """Make this run the default of `read_results`, as the latest may be another program's."""
    global _own_run
    _own_run = run


def read_results(run: str | None = None) -> list[Row]:
    """Return a dict for each task of the run with this id or name.

    The default is this program's last run, or if it has started none, the latest of all.
    `pandas.DataFrame` takes the list. Nothing is unpickled. docs/results.md lists the keys.
    """
    stored = _own_run if run is None and _own_run else find_run(run, prefer_live=False)
    if not stored.folder.exists():
        raise ControlError(
            f"This program's run {stored.id} has no record: debug is set, or state_dir cannot be "
            "written. To read another run, give its name or id."
        )
    status = _fresh_status(stored)
    try:
        events = list(stored.events())
    except OSError as error:
        raise ControlError(f"The record of run {stored.id} cannot be read: {error}.") from error
    trials = load_trials(stored, status, events)
    if gap := _describe_gap(status, events, trials):
        say(f"Run {stored.id} {gap}")
    if lost := describe_lost_origins(trials.values()):
        say(lost)
    return [_row(task, trial) for task, trial in trials.items()]


def _fresh_status(run: StoredRun) -> Status:
    """Wait until a live run has written down all that has happened, such as a map's last result."""
    status, deadline = run.status(), time.monotonic() + _PATIENCE_SECONDS
    seen = {status["time"]}
    # The very next status may have been on its way to the disk already.
    while status["state"] == "running" and len(seen) < 3 and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        status = run.status()
        seen.add(status["time"])
    return status


def _row(task: str, trial: Trial) -> Row:
    job, index = TaskId.of(task)
    return {
        "task": task,
        "job": job,
        "index": index,
        "function": trial.function,
        "label": trial.label,
        "outcome": "stopped" if trial.outcome == "done" and trial.was_stopped else trial.outcome,
        "error": trial.error or None,
        "attempt": trial.attempt,
        "start": trial.start,
        "seconds": trial.seconds,
        "host": trial.host,
        "gpu": ",".join(trial.gpus) or None,
        "peak_gpu_memory": trial.gpu_memory,
        **trial.parameters,
        "step": trial.step,
        **{
            f"metric.{name}": float(value) if value in ("nan", "inf", "-inf") else value
            for name, value in trial.metrics.items()
        },
        **trial.result,
    }


def _describe_gap(status: Status, events: list[Event], trials: dict[str, Trial]) -> str | None:
    """Say what the table lacks, so that nobody takes its best row for the best of all."""
    if status.get("format", 3) < 3:
        return "was recorded by a release that kept no parameters, results or restored tasks."
    if any(event["event"] == "tasks_full" for event in events):
        return "has filled its record, so its later tasks lack parameters and results, or a row."
    ended = sum(status["tasks"].get(name, 0) for name in ("done", "restored", "failed"))
    if (missing := ended - sum(trial.is_described for trial in trials.values())) > 0:
        return (
            f"has parameters and results only for the first {DESCRIBED_TASKS:,} tasks of a call. "
            f"{missing:,} more lack those, or a row."
        )
    return None
