"""Finds a GPU on which tasks fail that succeed elsewhere, and quarantines it.

After three such tasks in a row the GPU is on probation. A short outage of storage looks the same,
so unless the error was CUDA's, one more task must fail there before it is quarantined.
"""

from ...base.model.attempts import Cause, Failure
from ..state.health import FaultEvidence, GpuHealth
from ..state.runner_records import Runner
from ..state.scheduler_state import SchedulerState
from ..state.states import GpuState
from ..state.tasks import Job, Task

MAY_BE_THE_GPUS_FAULT = (Cause.ERROR, Cause.RETRY_ON, Cause.CRASH, Cause.BROKEN_CONTEXT)
_FAULTS_TO_ACT_ON = 3
_FAILS_ALONE = f"{_FAULTS_TO_ACT_ON} tasks in a row failed on it and not elsewhere"
_AT_ONCE_SECONDS = 10


def clear_evidence(runner: Runner) -> None:
    """Forget what spoke against the GPUs of a runner in which a task has succeeded."""
    for gpu in runner.grant.gpus:
        gpu.evidence = FaultEvidence()


def count_error(runner: Runner, task: Task, seconds: float) -> bool:
    """Count a task that failed at once. Return True if several in a row have, on this GPU."""
    if task.suspect_gpu and task.suspect_gpu not in runner.grant.gpus:
        # It has now failed on two GPUs, so the items are at fault.
        task.suspect_gpu.evidence.errors_in_a_row = 0
    gpu = _only_gpu(runner)
    if not gpu or seconds >= max(_AT_ONCE_SECONDS, (runner.job.pace.task_seconds or 0) / 10):
        return False
    gpu.evidence.errors_in_a_row += 1
    return gpu.evidence.errors_in_a_row >= _FAULTS_TO_ACT_ON


def suspect(task: Task, runner: Runner, failure: Failure) -> None:
    """Remember where a task failed that is tried again, in case it succeeds elsewhere."""
    if gpu := _only_gpu(runner):
        gpu.evidence.suspects.add((runner.job.id, task.index))
        gpu.evidence.blames_cuda = failure.cause is Cause.BROKEN_CONTEXT


def blame_earlier_gpus(state: SchedulerState, job: Job, task: Task) -> None:
    """Count a task's success against the GPUs on which it had failed."""
    gpus = [gpu for gpus in task.failed_on for gpu in gpus]
    for gpu in dict.fromkeys([*gpus, task.suspect_gpu] if task.suspect_gpu else gpus):
        evidence = gpu.evidence
        evidence.confirmed += (job.id, task.index) in evidence.suspects
        evidence.suspects.discard((job.id, task.index))
        if evidence.confirmed >= _FAULTS_TO_ACT_ON:
            evidence.on_probation_since = min(evidence.on_probation_since, state.now)
            if evidence.blames_cuda:
                quarantine(state, gpu, _FAILS_ALONE)


def quarantine_if_on_probation(state: SchedulerState, runner: Runner, failure: Failure) -> None:
    """Quarantine the runner's GPU if it was on probation when the failed task began."""
    gpu = _only_gpu(runner) if failure.cause in MAY_BE_THE_GPUS_FAULT else None
    if gpu and gpu.evidence.on_probation_since <= runner.since:
        quarantine(state, gpu, _FAILS_ALONE)


def quarantine(state: SchedulerState, gpu: GpuHealth, fault: str) -> None:
    if not gpu.is_broken:
        undo = f"`charm-gpusched resume {gpu.id}` tries it again."
        state.step.say(f"GPU {gpu.id} is quarantined: {fault}. {undo}")
        state.health.move(gpu, GpuState.QUARANTINED, fault)
        vacate(state, gpu, graceful=False)


def vacate(state: SchedulerState, gpu: GpuHealth, graceful: bool) -> None:
    """Get every runner off a GPU. Their tasks run again elsewhere, and spend no retry."""
    for runner in state.runners.on_gpu(gpu):
        if runner.queue and runner.has_begun and (graceful or not runner.spec.isolate):
            state.runners.recall(runner)  # It is stopped when its task has ended.
        else:
            state.runners.interrupt(runner, f"{gpu.id} was {gpu.state.value}")


def _only_gpu(runner: Runner) -> GpuHealth | None:
    return runner.grant.gpus[0] if len(runner.place.gpu_ids) == 1 else None
