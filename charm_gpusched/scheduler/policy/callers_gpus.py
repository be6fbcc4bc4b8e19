"""Treats the GPU memory that the caller holds as the run's own, which no task waits for."""

from itertools import islice

from ...base.model.attempts import Cause, Failure
from ...base.text import format_size
from ..messages import AskCallersGpus, CallerOnGpus
from ..placement.dispatch import LOOK_AHEAD
from ..placement.fitting import place
from ..state.health import NOTICEABLE, GpuHealth
from ..state.ledger import RetryHints
from ..state.scheduler_state import SchedulerState
from ..state.tasks import TaskQueue
from . import giving_up

_PATIENCE = 10
"""Seconds for which a task waits for its caller to free memory, which it may be about to do."""
_BESIDE_CALLER = RetryHints(beside_caller=True)


def on_tick(state: SchedulerState) -> None:
    gpus = state.health.gpus.values()
    if any(map(_may_be_the_callers, gpus)):
        jobs = (job for job in state.jobs if not job.spec.nesting)
        state.step.out.for_callers += [AskCallersGpus(job.id) for job in islice(jobs, 1)]
    held = [gpu for gpu in gpus if gpu.caller]
    while held and (queue := _crowded_out(state)):
        reason = f"{queue.demand.request!r} cannot run. {describe(held)}"
        giving_up.fail_queue(state, queue, Failure(Cause.UNSCHEDULABLE, reason))


def on_answer(state: SchedulerState, event: CallerOnGpus) -> None:
    for gpu in state.health.gpus.values():
        if card := gpu.device.gpu:
            gpu.has_callers_context |= card.uuid.replace("-", "").endswith(tuple(event.uuids))


def crowded(gpus: list[GpuHealth]) -> list[GpuHealth]:
    """Return those GPUs of which the caller holds enough to be blamed for a lack of memory."""
    return [gpu for gpu in gpus if gpu.caller > gpu.size * NOTICEABLE]


def describe(gpus: list[GpuHealth]) -> str:
    """Say what the caller holds, and how to keep it off the GPUs."""
    held = [
        f"{format_size(gpu.caller)} of the {format_size(gpu.size)} on GPU {gpu.id}"
        if gpu.caller < gpu.size
        else f"all of GPU {gpu.id}"
        for gpu in gpus
    ]
    return (
        f"The program that calls the pool holds {' and '.join(held)} itself. Keep it on the CPU, "
        "as JAX_PLATFORMS=cpu does for JAX, or free that memory before the call."
    )


def _may_be_the_callers(gpu: GpuHealth) -> bool:
    is_in_use = gpu.taken or gpu.too_full or gpu.room < gpu.attainable - gpu.size * NOTICEABLE
    return bool(is_in_use) and not gpu.latest.attributed and not gpu.has_callers_context


def _crowded_out(state: SchedulerState) -> TaskQueue | None:
    """Return a queue that has waited long, and would not fit even if all other users left."""
    for job in islice(state.jobs.waiting, LOOK_AHEAD):
        for queue in islice(job.waiting, LOOK_AHEAD):
            if queue.runners or not queue.tasks or state.now - queue.unserved_since < _PATIENCE:
                continue
            if not place(state.best_ledger, queue.demand.request, _BESIDE_CALLER):
                return queue
    return None
