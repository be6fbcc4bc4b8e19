"""Finds a runner for resources that a queue was granted: a warm one, a spare, or a new one.

An idle runner books nothing, but its process may still hold memory. So a new runner stays pending
until the idle ones in its way have really exited.
"""

from collections.abc import Sequence

from ...base.model.attempts import Place, Rank, RunnerSpec
from ..messages import ActivateSpare
from ..resources import WHOLE, PlacementGroup
from ..state.health import LOCKING_POLICIES
from ..state.ledger import Grant
from ..state.runner_records import GroupAttempt, Runner, Spare
from ..state.scheduler_state import SchedulerState
from ..state.states import RunnerState
from ..state.tasks import TaskQueue


def start_task(state: SchedulerState, queue: TaskQueue, grant: Grant) -> Runner:
    """Give a queue's first task to a runner, and return that runner."""
    runners, job = state.runners, queue.job
    warm = next((r for r in runners.on_host(grant.host) if _can_reuse(r, queue, grant)), None)
    (runner,) = [warm] if warm else _fresh_runners(state, queue, [grant])
    is_loaded = runner.loaded_job == job.id and runner.grant.cores == grant.cores
    runners.attach(runner, queue, grant)
    if warm:
        runners.move(runner, RunnerState.BUSY)
    else:
        _clear_way_and_launch(state, runner)
    if not is_loaded:
        runners.load(runner, job)
    runners.feed(runner, 1)
    return runner


def start_group(state: SchedulerState, queue: TaskQueue, grants: Sequence[Grant]) -> None:
    """Give a queue's first task to fresh runners, which are sent it once all have met."""
    ranks, task = _fresh_runners(state, queue, grants), queue.tasks[queue.first_index]
    for runner, grant in zip(ranks, grants, strict=True):
        assert runner.group is not None
        runner.group.task = runner.tasks[task.index] = task
        state.runners.attach(runner, queue, grant)
    state.jobs.take(queue, 1)
    for runner in ranks:
        _clear_way_and_launch(state, runner)


def start_spare(state: SchedulerState, follows: Runner) -> None:
    """Start a successor for a runner, or for its whole group, on the same GPUs."""
    queue = follows.queue
    assert queue is not None
    ranks = _create(state, queue, [runner.grant for runner in follows.ranks], is_spare=True)
    spare = Spare(queue.job, queue.demand.request, follows, ranks)
    state.runners.spares.add(queue.job, spare)
    for runner, model in zip(ranks, follows.ranks, strict=True):
        runner.spare, runner.started_ahead_for, runner.start_up = spare, queue.job, model.start_up
        model.has_successor = True
        state.runners.launch(runner)
        if not runner.group:
            state.runners.load(runner, queue.job)


def _can_reuse(runner: Runner, queue: TaskQueue, grant: Grant) -> bool:
    spec = queue.job.spec
    return (
        runner.state is RunnerState.IDLE
        and not queue.demand.hints.fresh_runner
        and (runner.setup_key, runner.spec.isolate) == (spec.setup_key, spec.isolate)
        and _is_same_place(runner.grant, grant)
        and (spec.maxtasksperchild is None or runner.tasks_run < spec.maxtasksperchild)
    )


def _is_same_place(old: Grant, new: Grant) -> bool:
    """Return True if the grants agree in all that is fixed when a process starts."""
    same_amounts = (old.host, old.share, old.threads) == (new.host, new.share, new.threads)
    return same_amounts and old.device_ids == new.device_ids


def _fresh_runners(
    state: SchedulerState, queue: TaskQueue, grants: Sequence[Grant]
) -> list[Runner]:
    """Return a pending runner for each grant: those of a spare that fits, or new ones."""
    # After a failed setup the next try must come after a delay, which a spare has not had.
    for spare in () if queue.job.setups.failed_tries else state.runners.spares[queue.job]:
        places = (runner.grant for runner in spare.runners)
        if spare.request == queue.demand.request and all(map(_is_same_place, places, grants)):
            spare.follows.has_successor = False
            for runner in spare.runners:
                state.runners.move(runner, RunnerState.PENDING)
                runner.spare, runner.start_up, runner.started = None, None, state.now
                runner.held_commands.append(ActivateSpare(runner.id))
            return spare.runners
    return _create(state, queue, grants, is_spare=False)


def _create(
    state: SchedulerState, queue: TaskQueue, grants: Sequence[Grant], is_spare: bool
) -> list[Runner]:
    job, request = queue.job, queue.demand.request
    if not isinstance(request, PlacementGroup):
        return [state.runners.create(job, grants[0], _spec_for(queue, grants[0]), is_spare)]
    group, spans_hosts = GroupAttempt(job, []), len({grant.host for grant in grants}) > 1
    for number, grant in enumerate(grants):
        spec = _spec_for(queue, grant, Rank(number, len(grants), request.mpi, spans_hosts))
        runner = state.runners.create(job, grant, spec, is_spare)
        runner.group, runner.loaded_job = group, job.id
        group.runners.append(runner)
    return group.runners


def _spec_for(queue: TaskQueue, grant: Grant, rank: Rank | None = None) -> RunnerSpec:
    gpus = [device.gpu for device in grant.devices if device.gpu]
    return RunnerSpec(
        Place(grant.host, grant.device_ids, tuple(gpu.index for gpu in gpus)),
        tuple(gpu.uuid for gpu in gpus),
        tuple(grant.devices[0].cuda_names[gpu.uuid] for gpu in gpus),
        grant.share / WHOLE,
        grant.cores,
        grant.threads,
        queue.job.spec.isolate,
        any(device.policy in LOCKING_POLICIES for device in grant.devices),
        rank,
        queue.job.setups.delay_on(grant.host),
    )


def _clear_way_and_launch(state: SchedulerState, runner: Runner) -> None:
    """Stop the idle runners that hold what this one needs. It goes ahead once they have exited."""
    grant = runner.grant
    others = [other for other in state.runners.on_host(grant.host) if other.queue is None]
    held = sum(other.grant.host_bytes for other in others if not other.spare)
    lacks_memory = held > state.ledger.hosts[grant.host].free_bytes
    for other in others:
        if not _is_in_the_way(other.grant, grant, lacks_memory):
            continue
        if not other.spare:
            runner.blockers.add(other)
            state.runners.stop(other, kill=False)
        elif not runner.started_ahead_for and not other.spare.follows.queue:
            state.runners.interrupt(other, "another call has taken its place")
    state.runners.launch(runner)


def _is_in_the_way(idle: Grant, new: Grant, host_lacks_memory: bool) -> bool:
    if host_lacks_memory and idle.host_bytes:
        return True
    if not idle.devices and not new.devices:
        return True  # Otherwise runners without a GPU would pile up, one for each kind of request.
    return not set(idle.device_ids).isdisjoint(new.device_ids)
