"""The scheduler's one entry point, and the table of what handles each event."""

from collections.abc import Callable, Iterable
from typing import Any

from ..base.model.attempts import Cause, Failure
from ..base.model.cluster import Cluster
from ..base.settings.fields import Settings
from . import messages as m
from . import status
from .allocations.provisioner import Provisioner
from .placement import dispatch
from .policy import (
    callers_gpus,
    controls,
    giving_up,
    guards,
    history,
    losses,
    outcomes,
    spares,
    stages,
)
from .state.scheduler_state import SchedulerState
from .state.tasks import Job

_Handler = Callable[[SchedulerState, Any], None]


class Engine:
    """Turns events and the time into commands."""

    def __init__(
        self, cluster: Cluster, settings: Settings, now: float, allocations: int | None = None
    ) -> None:
        """With `allocations`, the pool keeps up to that many SLURM jobs, which bring its hosts."""
        self._state = SchedulerState(cluster, settings, now)
        self._provisioner = (
            Provisioner(self._state, allocations, _HANDLERS) if allocations else None
        )
        self._handlers = self._provisioner.handlers if self._provisioner else _HANDLERS

    @property
    def event_types(self) -> Iterable[type]:
        return self._handlers

    @property
    def has_work(self) -> bool:
        return any(runner.tasks for runner in self._state.runners)

    @property
    def has_runner_processes(self) -> bool:
        return any(runner.spec.isolate for runner in self._state.runners)

    @property
    def open_jobs(self) -> list[int]:
        return [job.id for job in self._state.jobs]

    def handle(self, events: Iterable[object], now: float) -> m.Commands:
        """Apply the events in order, start every task that can start, and return the commands."""
        state, step = self._state, self._state.step
        step.now, step.out = now, m.Commands()
        for event in events:
            self._handlers[type(event)](state, event)
        self._run_passes()
        if self._provisioner and self._provisioner.needs_review:
            self._provisioner.review()
            self._run_passes()
        controls.answer_finished(state)
        return step.out

    def _run_passes(self) -> None:
        state = self._state
        while state.step.needs_pass or state.runners.never_started:
            state.step.needs_pass = False
            while state.runners.never_started:
                outcomes.on_exited(state, m.RunnerExited(state.runners.never_started.pop(0).id))
            for queue in dispatch.run_pass(state):
                if self._provisioner:
                    self._provisioner.fail_if_impossible(queue)
                else:
                    giving_up.fail_if_impossible(state, queue)

    def status(
        self, now: float, most_jobs: int | None = None, is_last: bool = False
    ) -> dict[str, Any]:
        """Describe the run as plain data. `most_jobs` bounds the list of jobs, and so the cost.

        A run's last status leaves out the cancelled tasks that are still being stopped.
        """
        self._state.step.now = now
        described = status.describe(self._state, most_jobs, is_last)
        if self._provisioner:
            described["allocations"] = self._provisioner.describe()
        return described


def _if_job_exists(handler: Callable[[SchedulerState, Job, Any], None]) -> _Handler:
    """Look up the event's job for the handler. A caller may not know yet that it was aborted."""

    def handle(state: SchedulerState, event: Any) -> None:
        if job := state.jobs.get(event.job):
            handler(state, job, event)

    return handle


def _on_job_opened(state: SchedulerState, event: m.JobOpened) -> None:
    if not state.is_shut_down:
        state.jobs.open(event.job, event.spec)


def _forward(state: SchedulerState, command: m.RunnerCommand) -> None:
    """Send a caller's answer on to its runner, unless that has exited meanwhile."""
    if runner := state.runners.get(command.runner):
        state.runners.send(runner, command)


def _on_tick(state: SchedulerState, _: m.Tick) -> None:
    guards.stop_idle_runners(state)
    spares.stop_unwanted(state)
    callers_gpus.on_tick(state)
    stages.start_if_overdue(state)
    guards.explain_long_waits(state)
    state.step.needs_pass = True  # A retry's wait for GPU memory may have run out.


def _on_shutdown(state: SchedulerState, _: m.Shutdown) -> None:
    state.is_shut_down = True
    for job in list(state.jobs):
        # Callers are not told, because their code must not go on while the program exits.
        state.jobs.abort(job, Failure(Cause.CANCELLED, "shutdown"), tell_caller=False)
    for runner in list(state.runners):
        if runner.spec.isolate or not runner.has_begun:
            state.runners.stop(runner, kill=bool(runner.tasks))


_HANDLERS: dict[type, _Handler] = {
    m.JobOpened: _on_job_opened,
    m.TasksSubmitted: _if_job_exists(lambda s, job, e: s.jobs.add(job, e)),
    m.TaskRejected: _if_job_exists(giving_up.on_task_rejected),
    m.TasksRestored: _if_job_exists(lambda s, job, e: s.jobs.add_restored(job, e.tasks)),
    m.JobClosed: _if_job_exists(lambda s, job, _: s.jobs.close(job)),
    m.JobCancelled: _if_job_exists(giving_up.on_job_cancelled),
    m.JobThrottled: _if_job_exists(guards.on_job_throttled),
    m.TasksExpected: _if_job_exists(lambda s, job, e: s.jobs.expect(job, e.tasks)),
    m.StageOpened: _if_job_exists(stages.on_opened),
    m.StageAwaited: lambda s, _: stages.start_all(s),
    m.ResultsReceived: _if_job_exists(lambda s, job, e: s.jobs.confirm_delivery(job, e.indices)),
    m.ResultsLost: _if_job_exists(losses.on_results_lost),
    m.ResumeOutput: _forward,
    m.AnswerReport: _forward,
    m.ToldToStop: history.on_told_to_stop,
    m.ControlRequest: controls.on_request,
    m.TasksFinished: outcomes.on_finished,
    m.TaskFailed: outcomes.on_failed,
    m.MetricsReported: history.on_metrics_reported,
    m.TasksReturned: outcomes.on_returned,
    m.RunnerExited: outcomes.on_exited,
    m.StackDumped: controls.on_stack_dumped,
    m.NoRoomForRunner: guards.on_no_room,
    m.RunnerReady: spares.on_runner_ready,
    m.RunnerLoaded: lambda s, e: s.runners.note_loaded(s.runners[e.runner], e.seconds),
    m.RankReady: lambda s, e: s.runners.add_offer(s.runners[e.runner], e.offer),
    m.TaskSuspended: lambda s, e: s.runners.suspend(s.runners[e.runner]),
    m.TaskWoken: lambda s, e: s.runners.ask_to_resume(s.runners[e.runner]),
    m.GpuObserved: guards.on_gpu_observed,
    m.CallerOnGpus: callers_gpus.on_answer,
    m.MemoryObserved: guards.on_memory_observed,
    m.PesGone: losses.on_pes_gone,
    m.HostSilent: lambda s, e: s.health.set_silent(e.host, e.is_silent),
    m.Tick: _on_tick,
    m.Shutdown: _on_shutdown,
}
