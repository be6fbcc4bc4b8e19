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
from ..state.runner_records import GroupAttempt, Runner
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
        for host in ledger.candidates(request):
            for preferred in [[gpu] for gpu in host.gpus] if request.cards else [[]]:
                grant = ledger.fit(host, request, hints, preferred)
                if isinstance(grant, Grant) and all(gpu in grant.gpus for gpu in preferred):
                    yield [grant]


def start_task(state: SchedulerState, queue: TaskQueue, grant: Grant) -> Runner:
    """Give a queue's first task to a runner, and return that runner."""
    runners, tasks = state.runners, state.jobs.take(queue, 1)
    warm = next((r for r in runners.on_host(grant.host) if can_reuse(r, queue, grant)), None)
    (runner,) = [warm] if warm else _fresh_runners(state, queue, [grant])
    is_loaded = runner.has_process and (runner.job, runner.grant.cores) == (queue.job, grant.cores)
    runners.attach(runner, queue, grant)
    if warm:
        runners.move(runner, RunnerState.BUSY)
    else:
        _clear_way_and_launch(state, runner)
    if not is_loaded:
        runners.load(runner)
    runners.feed(runner, tasks)
    return runner


def start_group(state: SchedulerState, queue: TaskQueue, grants: Sequence[Grant]) -> None:
    """Give a queue's first task to fresh runners, which are sent it once all have met."""
    ranks, (task,) = _fresh_runners(state, queue, grants), state.jobs.take(queue, 1)
    for runner, grant in zip(ranks, grants, strict=True):
        assert runner.group is not None
        runner.group.task = runner.tasks[task.index] = task
        state.runners.attach(runner, queue, grant)
    for runner in ranks:
        _clear_way_and_launch(state, runner)


def start_idle(state: SchedulerState, queue: TaskQueue, grant: Grant) -> None:
    """Start a runner that loads its model for tasks that are still to come."""
    (runner,) = _create(state, queue, [grant], is_spare=False)
    _clear_way_and_launch(state, runner)
    state.runners.load(runner, at_once=True)


def start_spare(state: SchedulerState, ranks: list[Runner]) -> None:
    """Start a successor for a runner, or for each of a group, on the same GPUs."""
    queue = ranks[0].last_queue
    spares = _create(state, queue, [runner.grant for runner in ranks], is_spare=True)
    state.runners.spares.add(queue.job, spares[0])
    for spare, runner in zip(spares, ranks, strict=True):
        spare.follows, spare.was_spare, spare.start_up = runner, True, runner.start_up
        runner.has_successor = True
        state.runners.launch(spare)
        if not spare.group:
            state.runners.load(spare)


def can_reuse(runner: Runner, queue: TaskQueue, grant: Grant) -> bool:
    spec = queue.job.spec
    return (
        runner.state is RunnerState.IDLE
        and not queue.demand.hints.fresh_runner
        and (runner.model, runner.spec.isolate) == (queue.job.model, spec.isolate)
        # If it has failed to load another job, this one's task would get that failure.
        and (not runner.is_loading or runner.job is queue.job)
        and _is_same_place(runner.grant, grant)
        and (spec.maxtasksperchild is None or runner.tasks_run < spec.maxtasksperchild)
    )


def _is_same_place(old: Grant, new: Grant) -> bool:
    """Return True if the grants agree in all that is fixed when a process starts."""
    same_amounts = (old.share, old.threads) == (new.share, new.threads)
    return same_amounts and (old.host, old.gpus) == (new.host, new.gpus)


def _fresh_runners(
    state: SchedulerState, queue: TaskQueue, grants: Sequence[Grant]
) -> list[Runner]:
    """Return a pending runner for each grant: those of a spare that fits, or new ones."""
    # After a failed setup the next try must come after a delay, which a spare has not had.
    for spare in () if queue.job.setups.failed_tries else state.runners.spares[queue.job]:
        places, request = (rank.grant for rank in spare.ranks), spare.last_queue.demand.request
        if request == queue.demand.request and all(map(_is_same_place, places, grants)):
            for runner in spare.ranks:
                assert runner.follows is not None
                runner.follows.has_successor = False
                state.runners.move(runner, RunnerState.PENDING)
                runner.follows, runner.start_up, runner.started = None, None, state.now
                runner.held_commands.append(ActivateSpare(runner.id))
            return spare.ranks
    return _create(state, queue, grants, is_spare=False)


def _create(
    state: SchedulerState, queue: TaskQueue, grants: Sequence[Grant], is_spare: bool
) -> list[Runner]:
    request = queue.demand.request
    if not isinstance(request, PlacementGroup):
        return [state.runners.create(queue, grants[0], _spec_for(queue, grants[0]), is_spare)]
    group, spans_hosts = GroupAttempt([]), len({grant.host for grant in grants}) > 1
    for number, grant in enumerate(grants):
        spec = _spec_for(queue, grant, Rank(number, len(grants), request.mpi, spans_hosts))
        group.runners.append(state.runners.create(queue, grant, spec, is_spare))
        group.runners[-1].group = group
    return group.runners


def _spec_for(queue: TaskQueue, grant: Grant, rank: Rank | None = None) -> RunnerSpec:
    devices = [gpu.device for gpu in grant.gpus]
    cards = [device.gpu for device in devices if device.gpu]
    return RunnerSpec(
        Place(grant.host.name, tuple(d.id for d in devices), tuple(card.index for card in cards)),
        tuple(card.uuid for card in cards),
        tuple(devices[0].cuda_names[card.uuid] for card in cards),
        grant.share / WHOLE,
        grant.cores,
        grant.threads,
        queue.job.spec.isolate,
        any(device.policy in LOCKING_POLICIES for device in devices),
        rank,
        queue.job.setups.delay_on(grant.host.name),
    )


def _clear_way_and_launch(state: SchedulerState, runner: Runner) -> None:
    """Stop the idle runners that hold what this one needs. It goes ahead once they have exited."""
    grant = runner.grant
    for idle in _in_the_way(state, grant, runner):
        runner.blockers.add(idle)
        state.runners.stop(idle, kill=False)
        if not state.runners.by_model[idle.model]:
            idle.model.displaced_at = state.now
    for other in () if runner.was_spare else state.runners.on_host(grant.host):
        is_due = other.follows and not other.follows.queue
        if is_due and _holdings(other.grant).keys() & _holdings(grant).keys() - {"memory"}:
            state.runners.interrupt(other, "another call has taken its place")
    state.runners.launch(runner)


def _in_the_way(state: SchedulerState, grant: Grant, new: Runner | None = None) -> list[Runner]:
    """Return the idle runners that must go for a grant to fit, those idle for longest first."""
    others = [r for r in state.runners.on_host(grant.host) if r is not new and not r.follows]
    idle = [runner for runner in others if not runner.queue]
    if not idle:
        return []
    budget, excess = grant.host.bound, _holdings(grant)
    needed = set(excess)
    excess.subtract({"memory": budget.memory, "cpus": units(budget.cpus)})
    for gpu in grant.gpus:
        excess.subtract({gpu: WHOLE, (gpu, "bytes"): gpu.room})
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
    held["memory"], held["cpus"] = grant.host_bytes, 0 if grant.gpus else grant.cpu_units
    for gpu in grant.gpus:
        held[gpu], held[gpu, "bytes"] = grant.share, grant.gpu_bytes
    return +held
