"""Ends tasks and jobs without a result: for failures, cancellations and impossible requests."""

from dataclasses import replace

from ...base.model.attempts import Cause, Failure
from ...base.model.metrics import describe_metrics
from ...base.text import counted
from ..messages import JobCancelled, TaskRejected
from ..placement.fitting import place, why_never
from ..resources import Resources
from ..state.jobs import EARLY_FAILURES
from ..state.ledger import RetryHints
from ..state.runner_records import Runner
from ..state.scheduler_state import SchedulerState
from ..state.states import TaskState
from ..state.tasks import Job, Task, TaskQueue


def on_task_rejected(state: SchedulerState, job: Job, event: TaskRejected) -> None:
    state.jobs.add_failed(job, event.task, event.failure)
    _abort_if_too_many_failed(state, job)


def on_job_cancelled(state: SchedulerState, job: Job, _: JobCancelled) -> None:
    abort_job(state, job, Failure(Cause.CANCELLED, "the call was cancelled"))


def fail_task(state: SchedulerState, job: Job, task: Task, failure: Failure) -> None:
    metrics = describe_metrics({"step": task.step, "metrics": task.metrics or {}})
    trial = "; ".join(filter(None, [task.label, metrics]))
    state.jobs.fail(job, task, replace(failure, trial=trial))
    _abort_if_too_many_failed(state, job)


def evict_task(state: SchedulerState, job: Job, task: Task) -> list[Runner]:
    """Get a task that is about to fail out of the runners that hold it, and return those."""
    holders = [
        runner
        for runner in (state.runners.of_job(job) if task.state is TaskState.ASSIGNED else ())
        if runner.tasks.get(task.index) is task
        or (runner.group and runner.group.task is task and not runner.group.is_complete)
    ]
    if holders:
        state.runners.evict(holders[0], [task.index])
    return holders


def abort_job(state: SchedulerState, job: Job, failure: Failure) -> None:
    if state.jobs.get(job.id):
        state.jobs.abort(job, failure)
        for runner in state.runners.of_job(job):
            state.runners.evict(runner, list(runner.tasks))


def fail_if_impossible(state: SchedulerState, queue: TaskQueue) -> None:
    """Fail the tasks of a queue that could not run even if every drain were lifted."""
    job, request, ledger = queue.job, queue.demand.request, state.best_ledger
    hints, failure = RetryHints(hosts_failing_setup=job.setups.left_out), job.setups.last_failure
    if queue.tasks and (reason := why_never(ledger, request)):
        failure = Failure(Cause.UNSCHEDULABLE, reason)
        if all(gpu.is_broken for gpu in state.health.gpus.values()):
            abort_job(state, job, replace(failure, message=f"No GPU is left. {reason}"))
    elif failure is None or place(ledger, request, hints):
        return
    elif not place(ledger, Resources(), hints):
        abort_job(state, job, failure)  # Its setup fails on every host.
    fail_queue(state, queue, failure)


def fail_queue(state: SchedulerState, queue: TaskQueue, failure: Failure) -> None:
    while queue.tasks:
        fail_task(state, queue.job, queue.tasks[queue.first_index], failure)


def _abort_if_too_many_failed(state: SchedulerState, job: Job) -> None:
    limit, failed = job.spec.max_failures, job.counts["failed"]
    if limit is not None and failed >= limit:
        why = f"cancelled after {counted(failed, 'failure')} (max_failures)"
        abort_job(state, job, Failure(Cause.CANCELLED, why))
    elif job.spec.stop_early and job.early_failures == EARLY_FAILURES and not job.counts.succeeded:
        why = f"cancelled because the first {EARLY_FAILURES} tasks all failed"
        abort_job(state, job, Failure(Cause.CANCELLED, why))
