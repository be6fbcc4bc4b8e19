"""Drain, resume and cancel. Each is answered when it has been done, not when it is accepted."""

from collections.abc import Callable
from typing import NamedTuple

from ...base.errors import ControlError
from ...base.model.cluster import names_device, names_host
from ...base.text import printable
from ..messages import Commands, ControlAnswer, ControlRequest
from ..state import trials
from ..state.health import GpuHealth, Health
from ..state.jobs import Jobs
from ..state.runner_records import Runner
from ..state.runners import Runners
from ..state.states import RunnerState
from .outcomes import Outcomes


class _Unanswered(NamedTuple):
    request: object
    is_done: Callable[[], bool]
    message: str
    drained: list[GpuHealth]


class Controls:
    def __init__(
        self, jobs: Jobs, runners: Runners, health: Health, outcomes: Outcomes, out: Commands
    ) -> None:
        self._jobs = jobs
        self._runners = runners
        self._health = health
        self._outcomes = outcomes
        self._out = out
        self._unanswered: list[_Unanswered] = []

    def on_control(self, event: ControlRequest, now: float) -> None:
        try:
            if event.verb == "drain":
                self._drain(event)
            elif event.verb == "resume":
                self._resume(event)
            else:
                self._cancel(event, now)
        except ControlError as error:
            self._answer(event.request, str(error), ok=False)

    def answer_what_is_done(self) -> None:
        if not self._unanswered:
            return
        waiting, self._unanswered = self._unanswered, []
        for control in waiting:
            if not all(gpu.is_out_of_service for gpu in control.drained):
                self._answer(control.request, "It was resumed before it had drained.", ok=False)
            elif control.is_done():
                self._answer(control.request, control.message)
            else:
                self._unanswered.append(control)

    def _drain(self, event: ControlRequest) -> None:
        gpus = self._unless_lost(self._named_gpus(event.target), "be drained")
        names = [gpu.device.id for gpu in gpus]
        for gpu in gpus:
            self._health.drain(gpu)
            self._outcomes.clear_gpu(gpu, event.graceful)

        def on_gpu() -> list[Runner]:
            return [runner for name in names for runner in self._runners.on_device(name)]

        for runner in dict.fromkeys(on_gpu()):
            if runner.first_task and runner.state is not RunnerState.STOPPING:
                self._say_pending(event, runner, runner.first_task.index)
        listing = ", ".join(names)
        self._out.notices.append(f"Draining {listing}.")
        message = f"Drained {listing}."
        self._unanswered.append(_Unanswered(event.request, lambda: not on_gpu(), message, gpus))

    def _resume(self, event: ControlRequest) -> None:
        gpus = self._unless_lost(self._named_gpus(event.target), "resume")
        for gpu in gpus:
            if fault := gpu.latest.fault:
                raise ControlError(f"{gpu.device.id} cannot resume. {fault}.")
        for gpu in gpus:
            self._health.resume(gpu)
        message = f"Resumed {', '.join(gpu.device.id for gpu in gpus)}."
        self._out.notices.append(message)
        self._answer(event.request, message)

    def _cancel(self, event: ControlRequest, now: float) -> None:
        is_id = trials.parse_id(event.target)
        numbers = is_id or self._labelled(event.target)
        name, job = "{}.{}".format(*numbers), self._jobs.get(numbers[0])
        task = job.tasks.get(numbers[1]) if job else None
        if job is None or task is None:
            raise ControlError(f"Task {name} is neither queued nor running.")
        holders = self._outcomes.cancel(job, task, now)
        if holders and not holders[0].isolated and holders[0].has_begun:
            self._say_pending(event, holders[0], task.index)

        def has_left() -> bool:
            return not any(runner.tasks.get(task.index) is task for runner in holders)

        message = f"Cancelled task {name}" + ("." if is_id else f" ({task.label}).")
        self._unanswered.append(_Unanswered(event.request, has_left, message, []))

    def _labelled(self, text: str) -> tuple[int, int]:
        labels = (
            (f"{job.id}.{index}", str(task.label))
            for job in self._jobs
            for index, task in job.tasks.items()
        )
        name = trials.only_match(text, trials.matching(text, labels), "queued or running task")
        job, index = map(int, name.split("."))
        return job, index

    def _named_gpus(self, name: str) -> list[GpuHealth]:
        everything = self._health.gpus
        gpus = [gpu for gpu in everything.values() if names_device(name, gpu.device)]
        if not gpus:
            raise ControlError(
                f"'{printable(name)}' is none of this run's GPUs: {', '.join(everything)}."
            )
        cards = {(gpu.device.host, gpu.device.gpu and gpu.device.gpu.index) for gpu in gpus}
        if len(cards) > 1 and not all(names_host(name.strip(), host) for host, _ in cards):
            choices = ", ".join(gpu.device.id for gpu in gpus)
            raise ControlError(f"'{printable(name)}' could be any of {choices}: name one of them.")
        return gpus

    def _unless_lost(self, gpus: list[GpuHealth], verb: str) -> list[GpuHealth]:
        if left := [gpu for gpu in gpus if not gpu.is_lost]:
            return left
        raise ControlError(f"{gpus[0].device.id} cannot {verb}. {gpus[0].fault}.")

    def _say_pending(self, event: ControlRequest, runner: Runner, index: int) -> None:
        why = "" if runner.isolated else ": it runs with isolate=False, so it cannot be stopped"
        message = f"Waiting for task {runner.loaded_job}.{index} to finish{why}."
        self._answer(event.request, message, pending=True)

    def _answer(
        self, request: object, message: str, ok: bool = True, pending: bool = False
    ) -> None:
        if request is not None:
            self._out.answers.append(ControlAnswer(request, ok, message, pending))
