"""Decides what the run's record says of each attempt. runs/records lists the events."""

from collections.abc import Iterable, Sequence
from typing import Any

from ...base.model.attempts import Cause, Failure
from ...base.model.metrics import as_json, merged
from ..messages import GpuObserved, MetricsReported, TasksFinished, ToldToStop
from ..state.runner_records import Runner
from ..state.scheduler_state import SchedulerState
from ..state.tasks import Job, Task

_SLOW_SECONDS = 0.1


def log_successes(
    state: SchedulerState, runner: Runner, tasks: Sequence[Task], event: TasksFinished
) -> None:
    """Record tasks that have succeeded. Slow ones get labels, however late in their call."""
    fields = _close_attempt(runner)
    if group := runner.group:
        left = len(group.runners) - len(group.results) - 1
        fields |= {"attempt": group.task.attempt, "ranks_left": left}
    times = {"indices": event.indices, "starts": event.starts, "ends": event.ends}
    state.step.log("ran", **fields, **times, results=event.summaries)
    if event.ends[-1] - event.starts[0] >= _SLOW_SECONDS:
        spans = zip(tasks, event.starts, event.ends, strict=True)
        if slow := [task for task, start, end in spans if end - start >= _SLOW_SECONDS]:
            _log_labels(state, runner.job, slow)


def log_attempt(
    state: SchedulerState,
    runner: Runner,
    task: Task,
    outcome: str,
    start: float,
    end: float,
    failure: Failure | str,
) -> None:
    """Record an attempt that did not succeed, with its failure, or its stack if it was stopped."""
    if isinstance(failure, str):
        failure = Failure(Cause.CANCELLED, runner.stop_reason or "the task was cancelled", failure)
    _log_labels(state, runner.job, [task])
    state.step.log(
        "attempt",
        **_close_attempt(runner),
        index=task.index,
        attempt=task.attempt,
        outcome="cancelled" if task.has_ended else outcome,
        start=start,
        end=end,
        message=failure.message,
        traceback=failure.traceback,
        exit_status=failure.exit_status,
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
    for time, step, metrics in event.to_record:
        state.step.log("report", time=time, **where, step=step, metrics=as_json(metrics))


def on_told_to_stop(state: SchedulerState, event: ToldToStop) -> None:
    state.step.log("stop", job=event.job, index=event.task, attempt=event.attempt, step=event.step)


def note_gpu_memory(state: SchedulerState, runners: Iterable[Runner], event: GpuObserved) -> None:
    """Raise the peak of each running task, if the reading was taken wholly within its time."""
    for runner in runners:
        is_listed = runner.reaper or not runner.spec.isolate
        if is_listed and runner.tasks and runner.since <= state.now - event.seconds:
            runner.gpu_peak = max(runner.gpu_peak, event.reading.by_runner.get(runner.reaper, 0))


def _close_attempt(runner: Runner) -> dict[str, Any]:
    """Return where an attempt ran and how much memory it held, and begin the next one's peak."""
    fields = {"job": runner.job.id, "host": runner.place.host, "gpus": runner.place.devices}
    if runner.spec.rank:
        fields["rank"] = runner.spec.rank.rank
    if runner.gpu_peak:
        fields["gpu_memory"], runner.gpu_peak = runner.gpu_peak, 0
    return fields


def _log_labels(state: SchedulerState, job: Job, tasks: Sequence[Task]) -> None:
    indices, labels = [task.index for task in tasks], [task.label for task in tasks]
    state.step.log("labels", job=job.id, indices=indices, labels=labels)
