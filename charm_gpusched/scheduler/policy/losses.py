"""Handles lost PEs: their GPUs leave the pool, and their tasks run again."""

from ...base.model.attempts import Cause, Failure
from ...base.model.cluster import Host
from ...base.text import counted
from ..messages import PesGone, ResultsLost
from ..state.health import HostHealth
from ..state.runner_records import LostAttempt, Runner
from ..state.scheduler_state import SchedulerState
from ..state.states import RunnerState
from ..state.tasks import Job
from . import bad_gpus, giving_up, history, outcomes

MOST_LOSSES = 3
"""A task that has been on so many lost workers may well be what kills them."""


def on_pes_gone(state: SchedulerState, event: PesGone) -> None:
    host = state.health.host_of(event.pes[0])
    message = describe_loss(host.bound, event)
    state.health.record_loss(host, event.pes, message)
    attempts = remove_pes(state, host, event._replace(reason=message), "lost")
    again = f", and runs {counted(len(attempts), 'task')} again" if attempts else ""
    left = sum(not gpu.is_lost for gpu in state.health.gpus.values())
    rest = f"The run goes on with {counted(left, 'worker')}{again}"
    state.step.say(f"{message}. {rest if left else 'No worker is left'}.")
    for lost in attempts:
        count_loss(state, lost)


def remove_pes(
    state: SchedulerState, host: HostHealth, event: PesGone, outcome: str
) -> list[LostAttempt]:
    """Take PEs out of the pool, and restart their tasks. Return those that may be to blame."""
    # Another worker's runner may use a lost GPU beside its own. If it is still pending, it must be
    # stopped before the runners in its way are removed, which would launch it.
    for gpu in state.health.lose(host, event.pes, event.reason):
        bad_gpus.vacate(state, gpu, graceful=True)
    runners = [runner for runner in state.runners.on_host(host) if runner.worker in event.pes]
    return [lost for runner in runners for lost in _remove_runner(state, runner, event, outcome)]


def on_results_lost(state: SchedulerState, job: Job, event: ResultsLost) -> None:
    for lost in restart_undelivered(state, job, event):
        count_loss(state, lost)


def restart_undelivered(state: SchedulerState, job: Job, event: ResultsLost) -> list[LostAttempt]:
    tasks, now = state.jobs.undo_delivery(job, event.indices), state.now
    for task in tasks:
        state.jobs.restart(job, task)
    return [LostAttempt(job, task, "Its result was lost too", None, now, now) for task in tasks]


def describe_loss(host: Host, event: PesGone) -> str:
    if event.is_whole_host:
        return f"Host {host.name} is lost: {event.reason}"
    roles = {device.pe: device.id for device in host.devices} | {host.agent_pe: "the agent"}
    names = ", ".join(f"{pe} ({roles.get(pe, 'spare')})" for pe in event.pes)
    many = len(event.pes) > 1
    return f"PE{'s' * many} {names} on {host.name} {'are' if many else 'is'} lost: {event.reason}"


def _remove_runner(
    state: SchedulerState, runner: Runner, event: PesGone, outcome: str
) -> list[LostAttempt]:
    message, time, now = event.reason, event.time, state.now
    if runner.queue is None or not runner.has_process:
        state.runners.interrupt(runner, message)
        if runner.has_process:  # The engine removes those that were never started.
            state.runners.remove(runner)
        return []
    job, first = runner.job, runner.first_task
    began = runner.since if runner.tasks_run else runner.started
    if first and runner.has_begun:
        start, failure = time - (now - runner.since), Failure(Cause.CRASH, message)
        history.log_attempt(state, runner, first, outcome, start, time, failure)
        outcomes.count_busy_time(runner, now - runner.since)
    if group := runner.group:
        # Failures of other ranks may well have come from this loss, so they cost no retry.
        blamed, first = [] if group.has_lost_rank else [group.task], group.task
        group.has_lost_rank = group.was_interrupted = True
        state.runners.interrupt(runner, message)
        state.runners.remove(runner)
        outcomes.on_rank_exited(state, runner, group)
    else:
        blamed = [] if runner.state is RunnerState.STOPPING else list(runner.tasks.values())
        for task in reversed(state.runners.remove(runner)):  # Any of them may have begun.
            state.jobs.restart(job, task)
    return [
        LostAttempt(job, task, message, runner.place, began if task is first else now, now)
        for task in reversed(blamed)
    ]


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
