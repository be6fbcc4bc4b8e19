"""Drain, resume and cancel. Each is answered when it has been done, not when it is accepted."""

import re
from collections.abc import Callable
from typing import NamedTuple

from .cluster import names_device, names_host
from .errors import ControlError
from .health import GpuHealth
from .messages import Answer, Control
from .outcomes import Outcomes
from .runners import Runner
from .state import State
from .text import printable


class _Promise(NamedTuple):
    ticket: object
    is_kept: Callable[[], bool]
    message: str
    gpus: list[GpuHealth]


class Controls:
    def __init__(self, state: State, outcomes: Outcomes) -> None:
        self._state = state
        self._outcomes = outcomes
        self._promises: list[_Promise] = []

    def on_control(self, event: Control) -> None:
        verbs = {"drain": self._drain, "resume": self._resume, "cancel": self._cancel}
        try:
            verbs[event.verb](event)
        except ControlError as error:
            self._answer(event.ticket, str(error), ok=False)

    def answer_what_is_done(self) -> None:
        for promise in list(self._promises):
            if not all(gpu.drained for gpu in promise.gpus):
                self._answer(promise.ticket, "It was resumed before it had drained.", ok=False)
            elif promise.is_kept():
                self._answer(promise.ticket, promise.message)
            else:
                continue
            self._promises.remove(promise)

    def _drain(self, event: Control) -> None:
        gpus = self._named_gpus(event.target)
        names = [gpu.device.id for gpu in gpus]
        for gpu in gpus:
            gpu.drained = True
            self._outcomes.note_gpu_state(gpu)
            self._outcomes.clear_gpu(gpu.device.id, event.graceful)

        def residents() -> list[Runner]:
            return [runner for name in names for runner in self._state.fleet.on_device(name)]

        for runner in dict.fromkeys(residents()):
            if runner.first_task and not runner.stopping:
                self._say_pending(event, runner, runner.first_task.index)
        listing = ", ".join(names)
        self._state.out.notices.append(f"Draining {listing}.")
        promise = _Promise(event.ticket, lambda: not residents(), f"Drained {listing}.", gpus)
        self._promises.append(promise)

    def _resume(self, event: Control) -> None:
        gpus = self._named_gpus(event.target)
        for gpu in gpus:
            if gpu.latest.fault:
                raise ControlError(f"{gpu.device.id} cannot resume. {gpu.latest.fault}.")
        for gpu in gpus:
            gpu.drained, gpu.quarantined = False, None
            gpu.note_success()
            self._outcomes.note_gpu_state(gpu)
        message = f"Resumed {', '.join(gpu.device.id for gpu in gpus)}."
        self._state.out.notices.append(message)
        self._answer(event.ticket, message)

    def _cancel(self, event: Control) -> None:
        match = re.fullmatch(r"(\d{1,30})\.(\d{1,30})", event.target.strip())
        if not match:
            raise ControlError(f"'{printable(event.target)}' is not a task id, such as 1.3.")
        job = self._state.jobs.get(int(match[1]))
        task = job.tasks.get(int(match[2])) if job else None
        if job is None or task is None:
            raise ControlError(f"Task {match[0]} is neither queued nor running.")
        holders = [task.runner] if task.runner else []
        if task.runner and task.runner.gang:
            holders = task.runner.gang.runners
        elif task.runner and not task.runner.isolated:
            self._say_pending(event, task.runner, task.index)
        self._outcomes.cancel(job, task)

        def has_left() -> bool:
            return not any(runner.tasks.get(task.index) is task for runner in holders)

        self._promises.append(_Promise(event.ticket, has_left, f"Cancelled task {match[0]}.", []))

    def _named_gpus(self, name: str) -> list[GpuHealth]:
        everything = self._state.gpus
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

    def _say_pending(self, event: Control, runner: Runner, index: int) -> None:
        why = "" if runner.isolated else ": it runs with isolate=False, so it cannot be stopped"
        message = f"Waiting for task {runner.job}.{index} to finish{why}."
        self._state.out.answers.append(Answer(event.ticket, True, message, pending=True))

    def _answer(self, ticket: object, message: str, ok: bool = True) -> None:
        self._state.out.answers.append(Answer(ticket, ok, message))
