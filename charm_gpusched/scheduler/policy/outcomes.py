"""Handles the end of an attempt: a result, an exception, or the exit of its runner."""

from collections.abc import Sequence
from dataclasses import replace

from ...base.model.attempts import Cause
from ..messages import RunnerExited, TaskFailed, TasksFinished, TasksReturned
from ..placement.dispatch import refill
from ..state.runner_records import GroupAttempt, Runner
from ..state.scheduler_state import SchedulerState
from ..state.states import RunnerState
from ..state.tasks import Task
from . import bad_gpus, history, retries, setups, spares


def on_finished(state: SchedulerState, event: TasksFinished) -> None:
    runner, seconds = state.runners[event.runner], sum(event.ends) - sum(event.starts)
    job = runner.job
    setups.note_success(state, runner)
    bad_gpus.clear_evidence(runner)
    tasks = _take_ended(state, runner, event.indices, seconds)
    job.pace.add_durations(seconds / len(tasks), len(tasks))
    job.model.task_seconds = job.pace.mean_seconds
    history.log_successes(state, runner, tasks, event)
    if group := runner.group:
        group.results[runner] = event.values[0]
        group.keeps_values |= event.keeps_values
        if len(group.results) < len(group.runners):
            spares.start_if_due(state, runner)
            return
        by_rank = _complete_group(state, group)
        event = event._replace(values=[by_rank], keeps_values=group.keeps_values)
    were_first = runner.tasks_run - runner.tasks_run_before_job == len(tasks)
    job.pace.add_successes(len(tasks), state.now - seconds, were_first, job.counts.run)
    retried = [task for task in tasks if task.attempt and not task.has_ended]
    results = zip(tasks, event.values, strict=True)
    keeper = runner.grant.host.term if event.keeps_values else None
    state.jobs.finish(job, results, runner.ranks[0].place, keeper)
    for task in retried:
        bad_gpus.blame_earlier_gpus(state, job, task)
    refill(state, runner)
    spares.start_if_due(state, runner)


def on_failed(state: SchedulerState, event: TaskFailed) -> None:
    runner = state.runners[event.runner]
    if event.failure.cause.spoils_runner:
        state.runners.stop(runner)
    _fail_attempt(state, runner, event)
    refill(state, runner)


def on_returned(state: SchedulerState, event: TasksReturned) -> None:
    if event.indices:
        runner = state.runners[event.runner]
        runner.may_prefetch = False
        state.jobs.requeue(runner.job, state.runners.take(runner, event.indices))
        refill(state, runner)


def on_exited(state: SchedulerState, event: RunnerExited) -> None:
    runner = state.runners[event.runner]
    for gpu in runner.grant.gpus:
        gpu.last_exit = state.now
    if runner.was_spare and not runner.tasks_run and runner.state is not RunnerState.STOPPING:
        # Its imports have failed or taken GPU memory, perhaps because they came too early.
        runner.job.setups.has_failed_in_spare = True
    if runner.queue is None:
        state.runners.remove(runner)
        return
    job, index, first = runner.job, event.task, runner.first_task
    if index is None and event.failure and first and (runner.group or not runner.tasks_run):
        index = first.index  # Otherwise a runner that dies as it starts is replaced for ever.
    if index is not None and event.failure:
        failed = TaskFailed(runner.id, index, event.failure, event.start, event.end)
        _fail_attempt(state, runner, failed)
    elif index is not None:
        if not runner.group:
            setups.note_success(state, runner)
        (task,) = _take_ended(state, runner, [index], event.end - event.start)
        history.log_attempt(state, runner, task, "interrupted", event.start, event.end, event.stack)
        if not runner.group:
            state.jobs.restart(job, task)
    unstarted = state.runners.remove(runner)
    if runner.group:
        on_rank_exited(state, runner, runner.group)
    else:
        state.jobs.requeue(job, unstarted)


def on_rank_exited(state: SchedulerState, runner: Runner, group: GroupAttempt) -> None:
    """Stop the other ranks. Once all have exited, restart, retry or fail the group's task."""
    if group.is_complete:
        return
    if runner not in group.results and not group.task.has_ended:
        state.runners.interrupt(runner, "another rank was stopped")
    if any(rank.state is not RunnerState.EXITED for rank in group.runners):
        return
    state.step.out.unwanted += group.results.values()
    if group.was_interrupted:
        state.jobs.restart(runner.job, group.task)
    elif group.failures:
        culprit = min(group.failures, key=lambda rank: group.failures[rank].cause)
        failure = group.failures[culprit]
        retry = retries.plan(state, group.task, culprit, failure)
        message = f"{failure.message} (rank {group.runners.index(culprit)})"
        failure = replace(failure, message=message)
        retries.retry_or_fail(state, group.task, culprit, failure, retry)


def _complete_group(state: SchedulerState, group: GroupAttempt) -> list[object]:
    """Stop a group whose ranks have all succeeded, and return their results by rank."""
    group.is_complete = True
    for rank in group.runners:
        state.runners.stop(rank, kill=False)
        state.runners.detach(rank)  # All at once, so that the next group can have the same GPUs.
    return [group.results.pop(rank) for rank in group.runners]


def _fail_attempt(state: SchedulerState, runner: Runner, event: TaskFailed) -> None:
    failure = replace(event.failure, place=runner.place)
    seconds, is_setup = event.end - event.start, failure.cause is Cause.SETUP
    if not runner.group and not is_setup:
        setups.note_success(state, runner)
        bad_gpus.quarantine_if_on_probation(state, runner, failure)
    (task,) = _take_ended(state, runner, [event.task], seconds)
    retry = retries.plan(state, task, runner, failure)
    if not runner.group and not is_setup and bad_gpus.count_error(runner, task, seconds):
        retry = retry or retries.plan_cross_check(state, task, runner, failure)
    sets_up_again = is_setup and not runner.group and setups.may_try_again(state, runner)
    outcome = "retried" if retry or sets_up_again else "failed"
    history.log_attempt(state, runner, task, outcome, event.start, event.end, failure)
    if runner.group:
        # This is settled when all ranks have exited: the first to fail is often a bystander.
        runner.group.failures[runner] = failure
        state.runners.interrupt(runner, "another rank failed")
    else:
        retries.retry_or_fail(state, task, runner, failure, retry)


def count_busy_time(runner: Runner, seconds: float) -> None:
    for gpu in runner.grant.gpus:
        gpu.busy_seconds += seconds * runner.spec.gpu_fraction


def _take_ended(
    state: SchedulerState, runner: Runner, indices: Sequence[int], seconds: float
) -> list[Task]:
    """Take tasks from the runner in which their attempts have ended, after `seconds` in all."""
    count_busy_time(runner, seconds)
    runner.tasks_run += len(indices)
    runner.since, runner.may_prefetch, runner.is_loading = state.now, True, False
    return state.runners.take(runner, indices)
