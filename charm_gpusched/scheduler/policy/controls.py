"""Carries out users' commands. Each is answered once it is done, not when it arrives.

A command that must wait for runners is a generator, which yields until they have done their part.
"""

from collections.abc import Callable, Iterator
from typing import Any

from ...base.errors import ControlError
from ...base.model.attempts import Cause, Failure
from ...base.model.cluster import names_device, names_host
from ...base.text import printable
from .. import status
from ..messages import ControlAnswer, ControlRequest, DumpStack, StackDumped
from ..state.health import GpuHealth
from ..state.runner_records import Runner
from ..state.scheduler_state import SchedulerState
from ..state.states import GpuState, RunnerState, TaskState
from ..state.tasks import Job, Task
from ..task_names import matching, only_match, parse_id
from . import bad_gpus, giving_up


def on_request(state: SchedulerState, event: ControlRequest) -> None:
    steps = _carry_out(state, event)
    if next(steps, False):
        state.pending_controls.append(steps)


def answer_finished(state: SchedulerState) -> None:
    state.pending_controls = [steps for steps in state.pending_controls if next(steps, False)]


def answer(state: SchedulerState, event: ControlRequest, message: str, **more: Any) -> None:
    if event.request is not None:
        state.step.out.answers.append(ControlAnswer(event.request, True, message)._replace(**more))


def _carry_out(state: SchedulerState, event: ControlRequest) -> Iterator[bool]:
    try:
        yield from _VERBS[event.verb](state, event) or ()
    except ControlError as error:
        answer(state, event, str(error), ok=False)


def _drain(state: SchedulerState, event: ControlRequest) -> Iterator[bool]:
    gpus = _named_gpus(state, event.target, "be drained")
    for gpu in gpus:
        if not gpu.is_broken:
            state.health.move(gpu, GpuState.DRAINED)
        bad_gpus.vacate(state, gpu, event.graceful)
    for runner in dict.fromkeys(runner for gpu in gpus for runner in state.runners.on_gpu(gpu)):
        if runner.first_task and runner.state is not RunnerState.STOPPING:
            _say_waiting_for(state, event, runner, runner.first_task)
    names = ", ".join(gpu.id for gpu in gpus)
    state.step.say(f"Draining {names}.")
    while any(map(state.runners.on_gpu, gpus)):
        yield True
        if not all(gpu.is_out_of_service for gpu in gpus):
            raise ControlError("It was resumed before it had drained.")
    answer(state, event, f"Drained {names}.")


def _resume(state: SchedulerState, event: ControlRequest) -> None:
    gpus = _named_gpus(state, event.target, "resume")
    for gpu in gpus:
        if fault := gpu.latest.fault:
            raise ControlError(f"{gpu.id} cannot resume. {fault}.")
    for gpu in gpus:
        state.health.resume(gpu)
    state.step.say(message := f"Resumed {', '.join(gpu.id for gpu in gpus)}.")
    answer(state, event, message)


def _cancel(state: SchedulerState, event: ControlRequest) -> Iterator[bool]:
    job, task = _find_task(state, event.target)
    holders = giving_up.evict_task(state, job, task)
    if holders and not holders[0].spec.isolate and holders[0].has_begun:
        _say_waiting_for(state, event, holders[0], task)
    giving_up.fail_task(state, job, task, Failure(Cause.CANCELLED, "the task was cancelled"))
    while any(runner.tasks.get(task.index) is task for runner in holders):
        yield True
    label = "" if parse_id(event.target) else f" ({task.label})"
    answer(state, event, f"Cancelled task {job.id}.{task.index}{label}.")


def _set_priority(state: SchedulerState, event: ControlRequest) -> None:
    job, task = _find_task(state, event.target)
    name, runners = f"{job.id}.{task.index}", state.runners.of_job(job)
    if any(runner.first_task is task for runner in runners):
        raise ControlError(f"Task {name} is running, and only a waiting one's priority can change.")
    state.jobs.set_demand(job, task, task.demand._replace(priority=event.priority))
    for runner in runners:
        if task.index in runner.tasks:
            state.runners.recall(runner)
    state.step.log("priority", job=job.id, index=task.index, priority=event.priority)
    answer(state, event, f"Task {name} ({task.label}) now has priority {event.priority}.")


def _list_waiting(state: SchedulerState, event: ControlRequest) -> None:
    answer(state, event, "", tasks=status.waiting_tasks(state))


def _stack(state: SchedulerState, event: ControlRequest) -> Iterator[bool]:
    job, task = _find_task(state, event.target)
    name = f"Task {job.id}.{task.index}"
    holders = [r for r in state.runners.of_job(job) if r.first_task is task and r.has_begun]
    if not holders:
        raise ControlError(f"{name} is waiting for its turn, so it has no stack.")
    ranks = [rank for rank in holders[0].ranks if rank in holders]
    for runner in ranks:
        runner.stack = None
        state.runners.send(runner, DumpStack(runner.id))
    while any(runner.stack is None and runner.first_task is task for runner in ranks):
        yield True

    def describe(runner: Runner) -> str:
        where = f"{name}{f', rank {runner.spec.rank.rank},' if runner.spec.rank else ''}"
        if runner.first_task is not task:
            return f"{where} has just ended on {runner.place}."
        silence = "It does not respond: it is starting, stopped, or stuck in a driver or a disk."
        return f"{where} on {runner.place}:\n{runner.stack or silence}"

    answer(state, event, "\n\n".join(map(describe, ranks)))


def on_stack_dumped(state: SchedulerState, event: StackDumped) -> None:
    if runner := state.runners.get(event.runner):
        runner.stack = event.stack


def _check_queued(state: SchedulerState, event: ControlRequest) -> None:
    _require_unstarted(state, event.target)
    answer(state, event, f"Task {event.target} has not started.")


def _withdraw(state: SchedulerState, event: ControlRequest) -> Iterator[bool]:
    """Cancel a task only if it has not started."""
    _require_unstarted(state, event.target)
    return _cancel(state, event)


def _require_unstarted(state: SchedulerState, name: str) -> None:
    _, task = _find_task(state, name)
    if task.state is not TaskState.QUEUED or task.attempt:
        raise ControlError(f"Task {name} has started.")


def _find_task(state: SchedulerState, name: str) -> tuple[Job, Task]:
    labels = (
        (f"{job.id}.{index}", task.label) for job in state.jobs for index, task in job.tasks.items()
    )
    task_id = parse_id(name) or only_match(name, matching(name, labels), "queued or running task")
    job = state.jobs.get(task_id.job)
    if job is None or task_id.item not in job.tasks:
        raise ControlError(f"Task {task_id} is neither queued nor running.")
    return job, job.tasks[task_id.item]


def _named_gpus(state: SchedulerState, name: str, verb: str) -> list[GpuHealth]:
    """Return the GPUs that a user's word means, without the lost ones."""
    gpus = [gpu for gpu in state.health.gpus.values() if names_device(name, gpu.device)]
    if not gpus:
        known = ", ".join(state.health.gpus) or "it has none at the moment"
        raise ControlError(f"'{printable(name)}' is none of this run's GPUs: {known}.")
    cards = {(gpu.device.host, gpu.device.gpu and gpu.device.gpu.index) for gpu in gpus}
    if len(cards) > 1 and not all(names_host(name.strip(), host) for host, _ in cards):
        choices = ", ".join(gpu.id for gpu in gpus)
        raise ControlError(f"'{printable(name)}' could be any of {choices}: name one of them.")
    if all(gpu.is_lost for gpu in gpus):
        raise ControlError(f"{gpus[0].id} cannot {verb}. {gpus[0].fault}.")
    return [gpu for gpu in gpus if not gpu.is_lost]


def _say_waiting_for(
    state: SchedulerState, event: ControlRequest, runner: Runner, task: Task
) -> None:
    why = "" if runner.spec.isolate else ": it runs with isolate=False, so it cannot be stopped"
    message = f"Waiting for task {runner.job.id}.{task.index} to finish{why}."
    answer(state, event, message, pending=True)


_VERBS: dict[str, Callable[[SchedulerState, ControlRequest], Iterator[bool] | None]] = {
    "drain": _drain,
    "resume": _resume,
    "cancel": _cancel,
    "priority": _set_priority,
    "waiting": _list_waiting,
    "stack": _stack,
    "check_queued": _check_queued,
    "withdraw": _withdraw,
}
