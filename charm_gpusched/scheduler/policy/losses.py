"""Handles lost PEs: their GPUs leave the pool, and their tasks run again."""

from collections.abc import Callable
from typing import NamedTuple

from ...base.model.attempts import Cause, Failure, Place
from ...base.model.cluster import Host
from ...base.text import counted
from ..messages import PesGone, ResultsLost
from ..state.runner_records import Runner
from ..state.scheduler_state import SchedulerState
from ..state.states import RunnerState
from ..state.tasks import Job, Task
from . import bad_gpus, giving_up, history, outcomes

MOST_LOSSES = 3
"""A task that has been on so many lost workers may well be what kills them."""


class LostAttempt(NamedTuple):
    """A task that has gone with a worker."""

    job: Job
    task: Task
    message: str
    place: Place | None
    began: float
    """The time at which it began, or that of the loss if it was not running."""
    time: float


Blamer = Callable[[SchedulerState, LostAttempt], None]


def on_pes_gone(state: SchedulerState, event: PesGone) -> None:
    host = state.cluster.host_of(event.pes[0])
    message = describe_loss(host, event)
    state.health.record_loss(host, event.pes, message)
    runners = [runner for runner in state.runners.on_host(host.name) if runner.worker in event.pes]
    tasks = {task for runner in runners for task in runner.tasks.values()}
    again = f", and runs {counted(len(tasks), 'task')} again" if tasks else ""
    gpus = state.health.gpus.values()
    left = sum(not gpu.is_lost and gpu.device.pe not in event.pes for gpu in gpus)
    rest = f"The run goes on with {counted(left, 'worker')}{again}"
    state.step.out.notices.append(f"{message}. {rest if left else 'No worker is left'}.")
    remove_pes(state, host, event._replace(reason=message), "lost", count_loss)


def remove_pes(
    state: SchedulerState, host: Host, event: PesGone, outcome: str, blame: Blamer
) -> None:
    """Take PEs out of the pool, and restart their tasks once `blame` has been told of each."""
    gpus = state.health.lose(host, event.pes, event.reason)
    for ledger in state.ledgers:
        account = ledger.hosts[host.name]
        account.workers = [pe for pe in account.workers if pe not in event.pes]
    runners = [runner for runner in state.runners.on_host(host.name) if runner.worker in event.pes]
    # Another worker's runner may use a lost GPU beside its own. If it is still pending, it must be
    # stopped before the runners in its way are removed, which would launch it.
    for gpu in gpus:
        bad_gpus.vacate(state, gpu, graceful=True)
    for runner in runners:
        _remove_runner(state, runner, event, outcome, blame)


def on_results_lost(state: SchedulerState, job: Job, event: ResultsLost) -> None:
    restart_undelivered(state, job, event, count_loss)


def restart_undelivered(state: SchedulerState, job: Job, event: ResultsLost, blame: Blamer) -> None:
    for task in state.jobs.undo_delivery(job, event.indices):
        blame(state, LostAttempt(job, task, "Its result was lost too", None, state.now, state.now))
        state.jobs.restart(job, task)


def describe_loss(host: Host, event: PesGone) -> str:
    if event.is_whole_host:
        return f"Host {host.name} is lost: {event.reason}"
    roles = {device.pe: device.id for device in host.devices} | {host.agent_pe: "the agent"}
    names = ", ".join(f"{pe} ({roles.get(pe, 'spare')})" for pe in event.pes)
    many = len(event.pes) > 1
    return f"PE{'s' * many} {names} on {host.name} {'are' if many else 'is'} lost: {event.reason}"


def _remove_runner(
    state: SchedulerState, runner: Runner, event: PesGone, outcome: str, blame: Blamer
) -> None:
    message, time = event.reason, event.time
    if runner.queue is None or not runner.has_process:
        state.runners.interrupt(runner, message)
        if runner.has_process:  # The engine removes those that were never started.
            state.runners.remove(runner)
        return
    job, first = runner.job, runner.first_task
    began = runner.since if runner.tasks_run else runner.started
    if first and runner.has_begun:
        start, failure = time - (state.now - runner.since), Failure(Cause.CRASH, message)
        history.log_attempt(state, runner, first, outcome, start, time, failure)
        outcomes.count_busy_time(state, runner, state.now - runner.since)
    if group := runner.group:
        # Failures of other ranks may well have come from this loss, so they cost no retry.
        is_first_loss = not group.has_lost_rank and not group.is_complete
        group.has_lost_rank = group.was_interrupted = True
        state.runners.interrupt(runner, message)
        state.runners.remove(runner)
        if is_first_loss:
            blame(state, LostAttempt(job, group.task, message, runner.place, began, state.now))
        outcomes.on_rank_exited(state, runner, group)
        return
    was_running = runner.state is not RunnerState.STOPPING
    for task in reversed(state.runners.remove(runner)):  # Any of them may have begun.
        if was_running:
            since = began if task is first else state.now
            blame(state, LostAttempt(job, task, message, runner.place, since, state.now))
        state.jobs.restart(job, task)


def count_loss(state: SchedulerState, lost: LostAttempt) -> None:
    """Count a lost worker against a task, and fail the task if that was one too many."""
    job, task, message, place, *_ = lost
    if task.has_ended:
        return
    task.losses += 1
    # It runs alone from now on, so that a task which kills workers takes no others with it.
    alone = task.demand.hints._replace(unbatched=True)
    state.jobs.set_demand(job, task, task.demand._replace(hints=alone))
    if task.losses >= MOST_LOSSES:
        why = f"it has been on {MOST_LOSSES} workers that were lost, and may be why. {message}"
        giving_up.evict_task(state, job, task)
        giving_up.fail_task(state, job, task, Failure(Cause.CRASH, why, place=place))
