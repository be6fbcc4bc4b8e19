"""Decides when a *spare* runner is started ahead, so that no GPU waits for a new one's imports.

Only runners that will be replaced get one: the ranks of a group, and those near `maxtasksperchild`.
"""

from dataclasses import replace
from math import inf

from ..messages import RunnerReady
from ..placement import starting
from ..state.runner_records import Runner
from ..state.scheduler_state import SchedulerState
from ..state.states import RunnerState


def on_runner_ready(state: SchedulerState, event: RunnerReady) -> None:
    runner = state.runners[event.runner]
    runner.start_up, runner.reaper = event, event.reaper
    start_if_due(state, runner)


def start_if_due(state: SchedulerState, runner: Runner) -> None:
    if not runner.queue or runner.has_successor or not _ends_soon(runner):
        return
    job, next_job = runner.job, next(iter(state.jobs.waiting), None)
    tasks_for_each = 1 if runner.group else job.spec.maxtasksperchild or 1
    provided_for = len(state.runners.spares[job]) * tasks_for_each
    if (
        state.settings.spare_runners
        and (not job.closed or len(runner.queue.tasks) > provided_for)
        and not (job.setups.has_failed_in_spare or job.setups.failed_tries)
        and all(rank.state is RunnerState.BUSY for rank in runner.ranks)
        and all(rank.start_up and not rank.start_up.is_on_gpu for rank in runner.ranks)
        and (next_job is None or next_job.active)  # A job without any runner gets these GPUs next.
        and _has_room(state, runner.ranks, are_new=True)
    ):
        starting.start_spare(state, runner.ranks)


def stop_unwanted(state: SchedulerState) -> None:
    spares = state.runners.spares
    for spare in [spare for job in spares for spare in spares[job]]:
        if not _may_be_used(state, spare) or not _has_room(state, spare.ranks):
            state.runners.interrupt(spare, "it was not needed")


def _ends_soon(runner: Runner) -> bool:
    """Return True if the runner may be replaced sooner than a new one could start."""
    limit, task_seconds = runner.job.spec.maxtasksperchild, runner.job.pace.task_seconds
    if runner.group or limit is None:
        return runner.group is not None
    before_last = limit - runner.tasks_run - 1
    if before_last <= 0 or runner.start_up is None or task_seconds is None:
        return before_last <= 0
    return before_last * task_seconds <= runner.start_up.seconds


def _may_be_used(state: SchedulerState, spare: Runner) -> bool:
    job, follows = spare.job, spare.follows
    has_work = state.jobs.get(job.id) and (job.waiting or not job.closed)
    unused = state.now - follows.since if follows and not follows.queue else -inf
    return bool(has_work) and unused < state.settings.idle_timeout


def _has_room(state: SchedulerState, runners: list[Runner], are_new: bool = False) -> bool:
    """Return True if spares like these runners have usable GPUs, and memory beside all else."""
    for runner in runners:
        host, memory = runner.grant.host, runner.grant.host.memory
        spares = [r for r in state.runners.on_host(host) if r.state is RunnerState.SPARE]
        spares += [r for r in runners if are_new and r.grant.host is host]
        needed = sum(spare.start_up.memory for spare in spares if spare.start_up)
        if memory and are_new:  # The reading may be older than the imports of all the spares.
            memory = replace(memory, available=memory.available - needed)
        if (
            needed + state.ledger.booked[host].host_bytes > host.bound.memory
            or (memory and memory.short)
            or host.runner_limit is not None
            or not runner.gpus_admit
        ):
            return False
    return True
