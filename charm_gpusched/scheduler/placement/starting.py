"""Finds a runner for resources that a queue was granted: a warm one, a spare, or a new one.

An idle runner books nothing, but its process still holds what it asked for. It stays while new
runners fit beside it. Otherwise a new one stays pending until it has really exited.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from ...base.model.attempts import Place, Rank, RunnerSpec
from ..messages import ActivateSpare
from ..resources import WHOLE, PlacementGroup, Request, units
from ..state.health import LOCKING_POLICIES
from ..state.ledger import Grant, RetryHints
from ..state.runner_records import GroupAttempt, Runner, Spare
from ..state.scheduler_state import SchedulerState
from ..state.states import RunnerState
from ..state.tasks import TaskQueue
from .fitting import place

_PLACES_COMPARED = 32


def place_new(
    state: SchedulerState, request: Request, hints: RetryHints, may_stop: Callable[[Runner], bool]
) -> list[Grant] | None:
    """Place new runners beside the idle ones, or else in the place of those idle for longest.

    Return None if there is no room, and no grants if all room is taken by runners that must stay.
    """
    if shared := state.health.used_by_other_runs - hints.avoid_gpus:
        apart = hints._replace(avoid_gpus=hints.avoid_gpus | shared)
        if grants := place_new(state, request, apart, may_stop):
            return grants
    choices = []
    for grants in islice(_places(state, request, hints), _PLACES_COMPARED):
        if not (idle := [runner for grant in grants for runner in _in_the_way(state, grant)]):
            return grants
        choices.append((grants, idle))
    choices.sort(key=lambda choice: max(runner.since for runner in choice[1]))
    allowed = (grants for grants, idle in choices if all(map(may_stop, idle)))
    return next(allowed, []) if choices else None


def _places(state: SchedulerState, request: Request, hints: RetryHints) -> Iterator[list[Grant]]:
    """Yield the ledger's own choice, and then for a single runner each other card that would do."""
    ledger = state.ledger
    if grants := place(ledger, request, hints):
        yield grants
    if grants and not isinstance(request, PlacementGroup):
        for account in ledger.candidates(request):
            for name in [card.device.id for card in account.cards if request.cards] or [""]:
                grant = ledger.fit(account, request, hints, [name])
                if isinstance(grant, Grant) and name in (*grant.device_ids, ""):
                    yield [grant]


def start_task(state: SchedulerState, queue: TaskQueue, grant: Grant) -> Runner:
    """Give a queue's first task to a runner, and return that runner."""
    runners, job = state.runners, queue.job
    warm = next((r for r in runners.on_host(grant.host) if can_reuse(r, queue, grant)), None)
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


def start_idle(state: SchedulerState, queue: TaskQueue, grant: Grant) -> None:
    """Start a runner that loads its model for tasks that are still to come."""
    (runner,) = _create(state, queue, [grant], is_spare=False)
    runner.since = state.now
    _clear_way_and_launch(state, runner)
    state.runners.load(runner, queue.job)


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


def can_reuse(runner: Runner, queue: TaskQueue, grant: Grant) -> bool:
    spec = queue.job.spec
    return (
        runner.state is RunnerState.IDLE
        and not queue.demand.hints.fresh_runner
        and (runner.model, runner.spec.isolate) == (queue.job.model, spec.isolate)
        # If it has failed to load another job, this one's task would get that failure.
        and (not runner.is_loading or runner.loaded_job == queue.job.id)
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
    for idle in _in_the_way(state, grant, runner):
        runner.blockers.add(idle)
        state.runners.stop(idle, kill=False)
        if not state.runners.by_model[idle.model]:
            for job in islice(idle.model.jobs, _PLACES_COMPARED):
                job.takes_turns = True
    for other in () if runner.started_ahead_for else state.runners.on_host(grant.host):
        is_due = other.spare and not other.spare.follows.queue
        if is_due and _holdings(other.grant).keys() & _holdings(grant).keys() - {"memory"}:
            state.runners.interrupt(other, "another call has taken its place")
    state.runners.launch(runner)


def _in_the_way(state: SchedulerState, grant: Grant, new: Runner | None = None) -> list[Runner]:
    """Return the idle runners that must go for a grant to fit, those idle for longest first."""
    others = [r for r in state.runners.on_host(grant.host) if r is not new and not r.spare]
    idle = [runner for runner in others if not runner.queue]
    if not idle:
        return []
    host, excess = state.ledger.hosts[grant.host].host, _holdings(grant)
    needed = set(excess)
    excess.subtract({"memory": host.memory, "cpus": units(host.cpus)})
    for name in grant.device_ids:
        excess.subtract({name: WHOLE, (name, "bytes"): state.health.gpus[name].room})
    for runner in others:
        if runner.state not in (RunnerState.SUSPENDED, RunnerState.RESUMING):
            excess.update(_holdings(runner.grant))
    chosen = []
    for runner in sorted(idle, key=lambda r: (r.state is not RunnerState.STOPPING, r.since)):
        held = _holdings(runner.grant)
        if any(excess[kind] > 0 for kind in needed & held.keys()):
            chosen.append(runner)
            excess.subtract(held)
    return chosen


def _holdings(grant: Grant) -> Counter[object]:
    """Return what an idle runner with this grant keeps from others.

    Cores count only for a runner without a GPU, because nothing else would limit their number.
    """
    held: Counter[object] = Counter()
    held["memory"], held["cpus"] = grant.host_bytes, 0 if grant.devices else grant.cpu_units
    for name in grant.device_ids:
        held[name], held[name, "bytes"] = grant.share, grant.gpu_bytes
    return +held
