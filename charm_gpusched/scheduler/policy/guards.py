"""Holds work back when a GPU, a host or a caller is short of room, and explains long waits."""

from itertools import islice

from ...base.model.readings import GpuReading, MemoryReading
from ...base.text import format_size, printable
from ..messages import GpuObserved, JobThrottled, MemoryObserved, NoRoomForRunner, RunnerExited
from ..placement.dispatch import LOOK_AHEAD, attainable_hints
from ..placement.fitting import place, why_not_now
from ..resources import Request, Resources
from ..state.health import GpuHealth
from ..state.runner_records import Runner
from ..state.scheduler_state import SchedulerState
from ..state.states import RunnerState
from ..state.tasks import Job
from . import bad_gpus, history, outcomes

_EVICTION_PAUSE = 0.5
"""Seconds for the readings to show what stopping one task has freed."""
_EXPLAIN_BLOCKED_AFTER = 1.0
_EXPLAIN_QUEUED_AFTER = 30.0
_WARN_OF_UNTOUCHED_AFTER = 60.0
_LONGEST_READING_GAP = 5.0
"""Seconds between two readings that still count. A longer gap may be a stop of the whole run."""


def on_gpu_observed(state: SchedulerState, event: GpuObserved) -> None:
    gpu = state.health.gpus[event.device]
    runners = state.runners.on_gpu(gpu)
    _warn_if_untouched(state, gpu, event.reading, any(runner.tasks for runner in runners))
    history.note_gpu_memory(state, runners, event)
    left_meanwhile = gpu.last_exit > state.now - event.seconds
    state.health.observe_gpu(gpu, event.reading, pool_is_on_it=bool(runners) or left_meanwhile)
    if event.reading.fault:
        bad_gpus.quarantine(state, gpu, event.reading.fault)
    _stop_feeding(state, [r for r in runners if not gpu.admits(bool(r.grant.gpu_bytes))])


def on_memory_observed(state: SchedulerState, event: MemoryObserved) -> None:
    """Start nothing on a host that is short of memory, and stop its youngest task if critical."""
    host = state.health.hosts[event.host]
    state.health.observe_memory(host, event.reading)
    if not event.reading.short:
        return
    runners = state.runners.on_host(host)
    if len(runners) > 1:
        _stop_feeding(state, runners)
    if not event.reading.critical or state.now - host.last_eviction < _EVICTION_PAUSE:
        return
    working = [runner for runner in runners if runner.tasks and runner.spec.isolate]
    is_one_task = len({runner.group or runner for runner in working}) <= 1
    if not is_one_task and not any(runner.state is RunnerState.STOPPING for runner in runners):
        youngest = max(working, key=lambda runner: (runner.since, runner.id))
        state.health.limit_runners(host, len(working) - 1)
        state.step.say(_eviction_notice(youngest, event.reading, len(working) - 1))
        state.runners.interrupt(youngest, f"{event.host} was short of memory")


def on_no_room(state: SchedulerState, event: NoRoomForRunner) -> None:
    """Have the task wait for the host's other runners to make room, or fail it if it has none."""
    runner = state.runners[event.runner]
    host, ranks = runner.grant.host, runner.ranks
    others = [r for r in state.runners.on_host(host) if r.spec.isolate and r not in ranks]
    if others and runner.queue:
        state.health.limit_runners(host, max(1, sum(bool(other.queue) for other in others)))
        _stop_feeding(state, [other for other in others if not other.queue])
        why = printable(event.failure.message)
        notice = f"{host.name} has no room for more runners, so further tasks wait: {why}"
        state.jobs.say_once(runner.job, "no room", notice)
    outcomes.on_exited(state, RunnerExited(runner.id, None, None if others else event.failure))


def on_job_throttled(state: SchedulerState, job: Job, event: JobThrottled) -> None:
    job.starts_below = event.below
    state.jobs.mark_changed(job)
    for runner in state.runners.of_job(job) if event.below is not None else ():
        state.runners.recall(runner)


def stop_idle_runners(state: SchedulerState) -> None:
    idle = state.runners.idle_by_model
    for runner in [runner for model in idle for runner in idle[model]]:
        if runner.since <= state.now - state.settings.idle_timeout:
            state.runners.stop(runner, kill=False)


def explain_long_waits(state: SchedulerState) -> None:
    """Say once why a job waits, unless it is merely queued behind others like itself."""
    for job in islice(state.jobs.waiting, LOOK_AHEAD):
        queue = job.next_queues()[0]
        waited = state.now - queue.unserved_since
        if "wait" in job.said or queue.runners or waited < _EXPLAIN_BLOCKED_AFTER:
            continue
        if not any(host.workers and host.term.is_open for host in state.health.hosts.values()):
            return  # The notices about SLURM jobs say why.
        request, hints = queue.demand.request, attainable_hints(state, queue)
        is_overdue = waited >= _EXPLAIN_QUEUED_AFTER and _is_unusual(state, request)
        if is_overdue or not place(state.idle_ledger, request, hints):
            state.jobs.say_once(job, "wait", f"{why_not_now(state.ledger, request, hints)}.")


def _is_unusual(state: SchedulerState, request: Request) -> bool:
    served = (runner.queue.demand.request for runner in state.runners if runner.queue)
    return request != Resources() and request not in served


def _stop_feeding(state: SchedulerState, runners: list[Runner]) -> None:
    """Let running tasks finish, but take back the prefetched ones and stop runners without any."""
    for runner in runners:
        if runner.state is RunnerState.IDLE:
            state.runners.stop(runner, kill=False)
        elif runner.state is RunnerState.SPARE:
            state.runners.interrupt(runner, "there was no room for it")
        else:
            state.runners.recall(runner)


def _warn_if_untouched(
    state: SchedulerState, gpu: GpuHealth, reading: GpuReading, has_tasks: bool
) -> None:
    """Say once if tasks have held a GPU for a minute, and no task has put anything on any GPU."""
    before, gpu.seen_untouched_at = gpu.seen_untouched_at, None
    if not state.watches_for_untouched_gpus or reading.free is None:
        return
    if reading.own or (has_tasks and not reading.attributed):
        state.watches_for_untouched_gpus = False  # A task has, or NVML cannot tell.
    elif has_tasks:
        gpu.seen_untouched_at = state.now
        if before is not None:
            gpu.untouched_seconds += min(state.now - before, _LONGEST_READING_GAP)
        if gpu.untouched_seconds >= _WARN_OF_UNTOUCHED_AFTER:
            state.watches_for_untouched_gpus = False
            state.step.say(
                "Tasks have run for a minute, and none has touched its GPU. A global such as "
                'DEVICE = "cpu" reaches them as the caller has worked it out, so choose the '
                "device inside the task. If they need no GPU, say resources=Resources(gpus=0)."
            )


def _eviction_notice(runner: Runner, memory: MemoryReading, limit: int) -> str:
    task = runner.first_task
    assert task is not None
    enough = 1.25 * (memory.largest_runner or memory.limit / limit)
    return (
        f"{runner.place.host} has only {format_size(max(0, memory.available))} of memory left, so "
        f"task {runner.job.id}.{task.index} was stopped and will run again, with at most "
        f"{limit} at once there. To avoid that, declare Resources(memory='{format_size(enough)}')."
    )
