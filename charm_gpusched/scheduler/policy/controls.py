"""Carries out users' commands. Each is answered once it is done, not when it arrives."""

from ...base.errors import ControlError
from ...base.model.attempts import Cause, Failure
from ...base.model.cluster import names_device, names_host
from ...base.text import printable
from .. import status
from ..messages import ControlAnswer, ControlRequest, DumpStack, StackDumped
from ..state.health import GpuHealth
from ..state.runner_records import Runner
from ..state.scheduler_state import PendingControl, SchedulerState
from ..state.states import GpuState, RunnerState, TaskState
from ..state.tasks import Job, Task
from ..task_names import matching, only_match, parse_id
from . import bad_gpus, giving_up


def on_request(state: SchedulerState, event: ControlRequest) -> None:
    try:
        _VERBS[event.verb](state, event)
    except ControlError as error:
        _answer(state, ControlAnswer(event.request, False, str(error)))


def answer_finished(state: SchedulerState) -> None:
    pending, state.pending_controls = state.pending_controls, []
    for control in pending:
        if not all(gpu.is_out_of_service for gpu in control.drained):
            message = "It was resumed before it had drained."
            _answer(state, ControlAnswer(control.request, False, message))
        elif control.is_done():
            text = control.answer if isinstance(control.answer, str) else control.answer()
            _answer(state, ControlAnswer(control.request, True, text))
        else:
            state.pending_controls.append(control)


def _drain(state: SchedulerState, event: ControlRequest) -> None:
    gpus = _named_gpus(state, event.target, "be drained")
    for gpu in gpus:
        if not gpu.is_broken:
            state.health.move(gpu, GpuState.DRAINED)
        bad_gpus.vacate(state, gpu, event.graceful)

    def occupants() -> list[Runner]:
        names = [gpu.device.id for gpu in gpus if gpu.device.id in state.health.gpus]
        return [runner for name in names for runner in state.runners.on_device(name)]

    for runner in dict.fromkeys(occupants()):
        if runner.first_task and runner.state is not RunnerState.STOPPING:
            _say_waiting_for(state, event, runner, runner.first_task)
    names = ", ".join(gpu.device.id for gpu in gpus)
    state.step.out.notices.append(f"Draining {names}.")
    control = PendingControl(event.request, lambda: not occupants(), f"Drained {names}.", gpus)
    state.pending_controls.append(control)


def _resume(state: SchedulerState, event: ControlRequest) -> None:
    gpus = _named_gpus(state, event.target, "resume")
    for gpu in gpus:
        if fault := gpu.latest.fault:
            raise ControlError(f"{gpu.device.id} cannot resume. {fault}.")
    for gpu in gpus:
        state.health.resume(gpu)
    message = f"Resumed {', '.join(gpu.device.id for gpu in gpus)}."
    state.step.out.notices.append(message)
    _answer(state, ControlAnswer(event.request, True, message))


def _cancel(state: SchedulerState, event: ControlRequest) -> None:
    job, task = _find_task(state, event.target)
    holders = giving_up.evict_task(state, job, task)
    if holders and not holders[0].spec.isolate and holders[0].has_begun:
        _say_waiting_for(state, event, holders[0], task)
    giving_up.fail_task(state, job, task, Failure(Cause.CANCELLED, "the task was cancelled"))

    def has_left() -> bool:
        return not any(runner.tasks.get(task.index) is task for runner in holders)

    message = f"Cancelled task {job.id}.{task.index}"
    message += "." if parse_id(event.target) else f" ({task.label})."
    state.pending_controls.append(PendingControl(event.request, has_left, message))


def _set_priority(state: SchedulerState, event: ControlRequest) -> None:
    job, task = _find_task(state, event.target)
    name, runners = f"{job.id}.{task.index}", state.runners.of_job(job)
    if any(runner.first_task is task for runner in runners):
        raise ControlError(f"Task {name} is running, and only a waiting one's priority can change.")
    state.jobs.set_demand(job, task, task.demand._replace(priority=event.priority))
    for runner in runners:
        if task.index in runner.tasks:
            state.runners.recall(runner)
    entry = {"event": "priority", "job": job.id, "index": task.index, "priority": event.priority}
    state.step.out.log.append(entry)
    message = f"Task {name} ({task.label}) now has priority {event.priority}."
    _answer(state, ControlAnswer(event.request, True, message))


def _list_waiting(state: SchedulerState, event: ControlRequest) -> None:
    _answer(state, ControlAnswer(event.request, True, "", tasks=status.waiting_tasks(state)))


def _stack(state: SchedulerState, event: ControlRequest) -> None:
    job, task = _find_task(state, event.target)
    name = f"Task {job.id}.{task.index}"
    holders = [r for r in state.runners.of_job(job) if r.first_task is task and r.has_begun]
    if not holders:
        raise ControlError(f"{name} is waiting for its turn, so it has no stack.")
    ranks = [rank for rank in holders[0].ranks if rank in holders]
    for runner in ranks:
        runner.stack = None
        state.runners.send(runner, DumpStack(runner.id))

    def have_answered() -> bool:
        return all(runner.stack is not None or runner.first_task is not task for runner in ranks)

    def describe(runner: Runner) -> str:
        where = f"{name}{f', rank {runner.spec.rank.rank},' if runner.spec.rank else ''}"
        if runner.first_task is not task:
            return f"{where} has just ended on {runner.place}."
        silence = "It does not respond: it is starting, stopped, or stuck in a driver or a disk."
        return f"{where} on {runner.place}:\n{runner.stack or silence}"

    def answer() -> str:
        return "\n\n".join(map(describe, ranks))

    state.pending_controls.append(PendingControl(event.request, have_answered, answer))


def on_stack_dumped(state: SchedulerState, event: StackDumped) -> None:
    if runner := state.runners.get(event.runner):
        runner.stack = event.stack


def _check_queued(state: SchedulerState, event: ControlRequest) -> None:
    _require_unstarted(state, event.target)
    _answer(state, ControlAnswer(event.request, True, f"Task {event.target} has not started."))


def _withdraw(state: SchedulerState, event: ControlRequest) -> None:
    """Cancel a task only if it has not started."""
    _require_unstarted(state, event.target)
    _cancel(state, event)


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
        choices = ", ".join(gpu.device.id for gpu in gpus)
        raise ControlError(f"'{printable(name)}' could be any of {choices}: name one of them.")
    if all(gpu.is_lost for gpu in gpus):
        raise ControlError(f"{gpus[0].device.id} cannot {verb}. {gpus[0].fault}.")
    return [gpu for gpu in gpus if not gpu.is_lost]


def _say_waiting_for(
    state: SchedulerState, event: ControlRequest, runner: Runner, task: Task
) -> None:
    why = "" if runner.spec.isolate else ": it runs with isolate=False, so it cannot be stopped"
    message = f"Waiting for task {runner.loaded_job}.{task.index} to finish{why}."
    _answer(state, ControlAnswer(event.request, True, message, pending=True))


def _answer(state: SchedulerState, answer: ControlAnswer) -> None:
    if answer.request is not None:
        state.step.out.answers.append(answer)


_VERBS = {
    "drain": _drain,
    "resume": _resume,
    "cancel": _cancel,
    "priority": _set_priority,
    "waiting": _list_waiting,
    "stack": _stack,
    "check_queued": _check_queued,
    "withdraw": _withdraw,
}
