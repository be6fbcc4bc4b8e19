"""Decides when a GPU moves from one model to another, which costs a load.

A model's *backlog* is the time that its unfinished tasks would take one runner. GPUs move so that
all backlogs end together, but only for a gain that outweighs the loads. A model without any runner
gets one at once, and if there are more models than GPUs, they take long turns.
"""

from itertools import islice
from math import ceil
from typing import NamedTuple

from ..resources import WHOLE, PlacementGroup, Request
from ..state.batching import LOADS_PER_TURN
from ..state.ledger import NO_HINTS
from ..state.runner_records import Runner
from ..state.scheduler_state import SchedulerState
from ..state.states import RunnerState
from ..state.tasks import Job, Model, TaskQueue

_SAMPLE = 32
"""The number of a model's jobs, runners and ended tasks that an estimate looks at."""
_LEAST_GAIN = 0.25
"""The part of a free runner's gain that a move must bring, or a GPU would go back and forth."""


class _Move(NamedTuple):
    """What follows for the *giver* if one of its runners makes way for another model's queue."""

    giver_backlog: float
    reload_seconds: float
    """What it costs the giver to get that runner back."""
    idle_seconds: float
    size_ratio: float
    """How many runners like that one hold as much of the GPUs as one of the queue's."""


def may_replace(state: SchedulerState, runner: Runner, queue: TaskQueue) -> bool:
    """Return True if a runner, which is idle or between two tasks, should make way for a queue."""
    giver, taker = runner.model, queue.job.model
    if giver is taker or runner.state is RunnerState.STOPPING:
        return True
    left, reload = backlog(state, giver, taker.task_seconds), _load_seconds(state, giver)
    idle = 0 if runner.queue or runner.is_loading else state.now - runner.since
    has_idled_too_long = idle > reload + _load_seconds(state, taker)
    if has_idled_too_long or queue.precedence < runner.last_queue.precedence:
        left = reload = 0  # The giver has lost its claim.
    move = _Move(left, reload, idle, _size_ratio(queue.demand.request, runner))
    if _is_served(state, queue):
        return _gains_enough(state, runner, queue, move)
    return _is_takers_turn(state, runner, queue, move)


def _is_takers_turn(state: SchedulerState, runner: Runner, queue: TaskQueue, move: _Move) -> bool:
    """Decide for a queue that no runner serves, and that must therefore get one sooner or later."""
    by_model = state.runners.by_model
    is_unused = not runner.queue and not runner.tasks_run
    can_coexist = len(by_model[runner.model]) > ceil(move.size_ratio)
    if not move.giver_backlog or is_unused or (can_coexist and not by_model[queue.job.model]):
        return True
    has_had_its_turn = state.now - runner.started >= (1 + LOADS_PER_TURN) * move.reload_seconds
    # A shorter pause is only the time that its caller takes to send more.
    return has_had_its_turn or move.idle_seconds >= move.reload_seconds / 10


def _gains_enough(state: SchedulerState, runner: Runner, queue: TaskQueue, move: _Move) -> bool:
    """Return True if the later of the two backlogs would end sooner by more than the loads cost."""
    giver, taker, request = runner.model, queue.job.model, queue.demand.request
    loads_anyway = queue.job.spec.maxtasksperchild or isinstance(request, PlacementGroup)
    if not move.giver_backlog and (taker.task_seconds is None or loads_anyway):
        return True
    givers = len(state.runners.by_model[giver])
    takers = len(state.runners.by_model[taker]) / len(request.bundles)
    kept, gained = givers - ceil(move.size_ratio), max(1, int(1 / move.size_ratio))
    if move.giver_backlog and kept <= 0:
        return False
    need, loads = backlog(state, taker, giver.task_seconds), gained * _load_seconds(state, taker)
    end = max(need / takers, move.giver_backlog / givers)
    end_if_moved = max((need + loads) / (takers + gained), move.giver_backlog / max(kept, 1))
    least_gain = _LEAST_GAIN * need / takers / (takers + gained)
    return end - end_if_moved > move.reload_seconds / givers + least_gain


def backlog(state: SchedulerState, model: Model, guess: float | None = None) -> float:
    """Estimate a model's backlog. Until one of its tasks has ended, each takes `guess` seconds."""
    runners = list(islice(reversed(state.runners.by_model[model]), _SAMPLE))
    running = [state.now - r.since for r in runners if r.tasks and not r.is_loading]
    jobs, usual = list(islice(model.jobs, _SAMPLE)), model.task_seconds or guess or 1
    work = sum(job.tasks_to_come * _task_seconds(job, usual, running) for job in jobs)
    load = model.load_seconds or 0
    loads = sum(max(0, r.started + load - state.now) for r in runners if r.is_loading)
    return work and work * len(model.jobs) / len(jobs) + loads


def gpus_taken_by(request: Request, card_bytes: int) -> float:
    return sum(b.cards * b.share_of(card_bytes or 1) for b in request.bundles) / WHOLE


def _task_seconds(job: Job, usual: float, running: list[float]) -> float:
    """Return a job's mean task. Those that are overdue count too, as they may not end for hours."""
    mean = job.pace.mean_seconds or usual
    overdue = sum(max(0, seconds - mean) for seconds in running)
    return mean + overdue / max(min(job.counts.run, _SAMPLE) + len(running), 1)


def _load_seconds(state: SchedulerState, model: Model) -> float:
    """Return what a new runner costs. Before the first has loaded, that is its time so far."""
    if model.load_seconds is not None:
        return model.load_seconds
    first = next(iter(state.runners.by_model[model]), None)
    return state.now - first.started if first and first.is_loading else 0


def _size_ratio(request: Request, runner: Runner) -> float:
    gpus = runner.grant.gpus
    if not gpus:
        return 1
    return gpus_taken_by(request, gpus[0].size) * WHOLE / (len(gpus) * runner.grant.share) or 1


def _is_served(state: SchedulerState, queue: TaskQueue) -> bool:
    """Return True if a runner is at work that could go on to this queue's tasks."""

    def shape(request: Request) -> list[object]:
        return [(b.gpus, b.gpu_bytes, b.cpus, b.device) for b in request.bundles]

    wanted = shape(queue.demand.request)
    return queue.demand.hints == NO_HINTS and any(
        runner.queue and shape(runner.queue.demand.request) == wanted
        for runner in state.runners.by_model[queue.job.model]
        if runner.state in (RunnerState.PENDING, RunnerState.BUSY)
    )
