"""Decides what the run's record says of each attempt. docs/run-records.md lists the events."""

from collections.abc import Sequence

from ...base.model.attempts import Failure
from ...base.model.metrics import as_json, merged
from ..messages import MetricsReported, TasksFinished, ToldToStop
from ..state.runner_records import Runner
from ..state.scheduler_state import SchedulerState
from ..state.tasks import Job, Task

_ALWAYS_LABELLED = 1000
_SLOW_SECONDS = 0.1


def log_successes(
    state: SchedulerState, runner: Runner, tasks: Sequence[Task], event: TasksFinished
) -> None:
    """Record tasks that have succeeded. Only a job's first tasks and its slow ones get labels."""
    where = {"job": runner.job.id, "host": runner.place.host, "gpus": runner.place.devices}
    times = {"indices": event.indices, "starts": event.starts, "ends": event.ends}
    state.step.out.log.append({"event": "ran", **where, **times})
    labelled = [
        task
        for task, start, end in zip(tasks, event.starts, event.ends, strict=True)
        if task.index < _ALWAYS_LABELLED or end - start >= _SLOW_SECONDS
    ]
    if labelled:
        _log_labels(state, runner.job, labelled)


def log_attempt(
    state: SchedulerState,
    runner: Runner,
    task: Task,
    outcome: str,
    start: float,
    end: float,
    failure: Failure | None = None,
) -> None:
    """Record an attempt that did not succeed."""
    _log_labels(state, runner.job, [task])
    state.step.out.log.append(
        {
            "event": "attempt",
            "job": runner.job.id,
            "index": task.index,
            "attempt": task.attempt,
            "host": runner.place.host,
            "gpus": runner.place.devices,
            "outcome": "cancelled" if task.has_ended else outcome,
            "start": start,
            "end": end,
            "message": failure.message if failure else runner.stop_reason,
            "traceback": failure.traceback if failure else "",
        }
    )


def on_metrics_reported(state: SchedulerState, event: MetricsReported) -> None:
    runner = state.runners.get(event.runner)
    task = runner.tasks.get(event.task) if runner and runner.queue else None
    if not runner or not task or (runner.job.id, task.attempt) != (event.job, event.attempt):
        return  # A task's thread may still report when the attempt is over.
    if task.metrics is None:
        _log_labels(state, runner.job, [task])
    if event.latest.step is not None:
        task.step = event.latest.step
    task.metrics = merged(task.metrics or {}, as_json(event.latest.metrics))
    where = {"job": event.job, "index": task.index, "attempt": task.attempt, "rank": event.rank}
    state.step.out.log += (
        {"event": "report", "time": time, **where, "step": step, "metrics": as_json(metrics)}
        for time, step, metrics in event.to_record
    )


def on_told_to_stop(state: SchedulerState, event: ToldToStop) -> None:
    where = {"job": event.job, "index": event.task, "attempt": event.attempt}
    state.step.out.log.append({"event": "stop", **where, "step": event.step})


def _log_labels(state: SchedulerState, job: Job, tasks: Sequence[Task]) -> None:
    indices, labels = [task.index for task in tasks], [task.label for task in tasks]
    entry = {"event": "labels", "job": job.id, "indices": indices, "labels": labels}
    state.step.out.log.append(entry)
