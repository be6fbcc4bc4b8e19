"""Starts the stages of a pipeline together, each on its part of the GPUs.

In `imap(second, imap(first, items))` the first call would load its model on every GPU, a moment
before the second is made. So such a call starts no runner until its caller waits for a result.
"""

from ..messages import StageOpened
from ..placement import balance, starting
from ..resources import Resources
from ..state.ledger import NO_HINTS
from ..state.scheduler_state import SchedulerState
from ..state.tasks import Demand, Job, TaskQueue

_LONGEST_HOLD = 0.5
"""Seconds after which the stages start all the same: their caller may have other work."""


def on_opened(state: SchedulerState, job: Job, event: StageOpened) -> None:
    state.held_stages[job] = event.request


def start_if_overdue(state: SchedulerState) -> None:
    if any(state.now - job.opened >= _LONGEST_HOLD for job in state.held_stages):
        start_all(state)


def start_all(state: SchedulerState) -> None:
    """Let the held stages start runners. Those that wait for another's results load meanwhile."""
    stages, state.held_stages = state.held_stages, {}
    state.step.needs_pass = True
    sharing = {job.model for job, r in stages.items() if not isinstance(r, Resources) or r.cards}
    for job, request in stages.items():
        # In a runner for one task, the initializer draws that task's random numbers.
        may_load = not job.counts["expected"] and job.spec.maxtasksperchild != 1
        if may_load and isinstance(request, Resources) and request.cards:
            _load_ahead(state, TaskQueue(job, Demand(request), state.now, state.now), len(sharing))


def _load_ahead(state: SchedulerState, queue: TaskQueue, parts: int) -> None:
    job, request = queue.job, queue.demand.request
    gpus = [gpu for gpu in state.health.gpus.values() if gpu.admits(declares_memory=False)]
    part = int(sum(1 / balance.gpus_taken_by(request, gpu.size) for gpu in gpus) / parts)
    wanted = min(part, job.tasks_to_come, job.spec.ncores or part)
    for _ in range(wanted - len(state.runners.by_model[job.model])):
        grants = starting.place_new(
            state, request, NO_HINTS, lambda idle: not balance.backlog(state, idle.model)
        )
        if grants:
            starting.start_idle(state, queue, grants[0])
