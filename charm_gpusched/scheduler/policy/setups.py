"""Decides what follows when a runner cannot load a job's script, function or initializer.

A setup that has worked nowhere is wrong, and ends the call. One that has worked is tried again
after growing delays, until the host is left out of the call.
"""

from ...base.model.attempts import Failure
from ...base.text import printable
from ..state.runner_records import Runner
from ..state.scheduler_state import SchedulerState
from ..state.states import RunnerState
from ..state.tasks import SETUP_DELAYS, Job, Task
from . import giving_up


def note_success(state: SchedulerState, runner: Runner) -> None:
    """Note that a runner has got as far as a task. Call this before that task is counted."""
    job = runner.job
    job.setups.has_worked = True
    job.model.has_worked = bool(job.spec.setup_key)
    if not runner.tasks_run and job.setups.failed_tries.pop(runner.place.host, 0):
        state.jobs.mark_changed(job)


def may_try_again(state: SchedulerState, runner: Runner) -> bool:
    """Return True if the setup has worked, or may yet in another of the job's first runners."""
    return _has_worked(runner.job) or any(
        other.tasks and other.setup_try == 1 and other is not runner
        for other in state.runners.of_job(runner.job)
        if other.state is not RunnerState.STOPPING
    )


def on_failure(state: SchedulerState, task: Task, runner: Runner, failure: Failure) -> None:
    job = runner.job
    if not may_try_again(state, runner):
        giving_up.abort_job(state, job, failure)
        return
    host, why, tries = runner.place.host, printable(failure.message), job.setups.failed_tries
    tries[host] = max(runner.setup_try, tries.get(host, 0))
    job.setups.last_failure = failure
    state.jobs.requeue(job, [task])  # The task itself has not begun, so this is no new attempt.
    if host in job.setups.left_out:
        notice = f"{host} is left out of this call, after {len(SETUP_DELAYS)} tries: {why}"
        state.jobs.say_once(job, f"left out {host}", notice)
    elif runner.setup_try > 1 or _has_worked(job):
        state.jobs.say_once(job, "setup", f"trying again on {host}, where {why}")


def _has_worked(job: Job) -> bool:
    return job.setups.has_worked or job.model.has_worked
