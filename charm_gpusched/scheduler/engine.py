"""The core's one entry point: events and the time go in, and commands come out.

`Jobs`, `Runners` and `Health` each own a part of the state, and alone change it. A handler only
asks them to. Once all events are handled, passes run for as long as any of the three has changed.
"""

from collections.abc import Callable, Iterable
from typing import Any

from ..base.model.attempts import Cause, Failure
from ..base.model.cluster import Cluster
from ..base.settings.fields import Settings
from . import messages as m
from .placement.dispatch import Dispatcher
from .policy.controls import Controls
from .policy.gpu_use import GpuUse
from .policy.guards import Guards
from .policy.losses import Losses
from .policy.outcomes import Outcomes
from .policy.spares import Spares
from .state import trials
from .state.health import Health
from .state.jobs import Jobs
from .state.ledger import Ledgers
from .state.runners import Runners
from .state.tasks import Job
from .status import StatusView


class Engine:
    def __init__(self, cluster: Cluster, settings: Settings, now: float) -> None:
        self._out = out = m.Commands()
        self._idle_timeout = settings.idle_timeout
        self._health = health = Health(cluster, settings.min_free_percent, out)
        self._ledgers = ledgers = Ledgers.of(cluster, health)
        self._jobs = jobs = Jobs(len(cluster.devices), out)
        self._runners = runners = Runners(ledgers.now, jobs, out)
        self._dispatcher = dispatcher = Dispatcher(jobs, runners, health, ledgers)
        self._outcomes = outcomes = Outcomes(jobs, runners, health, ledgers, dispatcher, out)
        self._controls = Controls(jobs, runners, health, outcomes, out)
        self._guards = Guards(jobs, runners, health, ledgers, dispatcher, outcomes, out)
        self._spares = Spares(jobs, runners, health, ledgers.now, settings)
        losses = Losses(cluster, jobs, runners, health, ledgers, outcomes, out)
        self._gpu_use = GpuUse(out)
        self._view = StatusView(jobs, runners, health, ledgers.now, dispatcher, now)
        self._revision_of_last_pass: object = None
        self._is_shut_down = False
        cancellation = Failure(Cause.CANCELLED, "the call was cancelled")
        for_job = self._for_job
        self._handlers: dict[type, Callable[[Any, float], None]] = {
            m.JobOpened: self._on_job_opened,
            m.TasksSubmitted: for_job(jobs.add),
            m.TaskRejected: for_job(lambda job, e, _: outcomes.reject(job, e.task, e.failure)),
            m.TasksRestored: for_job(lambda job, e, _: jobs.add_restored(job, e.tasks)),
            m.JobClosed: for_job(lambda job, *_: jobs.close(job)),
            m.JobCancelled: for_job(lambda job, *_: outcomes.abort(job, cancellation)),
            m.JobThrottled: for_job(self._guards.on_throttled),
            m.ResultsReceived: for_job(lambda job, e, _: jobs.note_received(job, e.indices)),
            m.ResultsLost: for_job(losses.on_not_received),
            m.LogRecordsHandled: lambda e, _: runners.pass_on(m.ResumeLogging(e.runner)),
            m.ReportAnswered: lambda e, _: runners.pass_on(m.AnswerReport(*e)),
            m.ControlRequest: self._controls.on_control,
            m.RunnerReady: self._spares.on_ready,
            m.TasksFinished: self._on_finished,
            m.TaskFailed: outcomes.on_failed,
            m.MetricsReported: lambda e, _: out.log.extend(
                trials.note_reports(runners.get(e.runner), e)
            ),
            m.TasksReturned: outcomes.on_returned,
            m.RunnerExited: outcomes.on_exited,
            m.NoRoomForRunner: self._guards.on_no_room,
            m.RankReady: lambda e, _: runners.note_offer(runners[e.runner], e.offer),
            m.TaskSuspended: lambda e, _: runners.suspend(runners[e.runner]),
            m.TaskWoken: lambda e, _: runners.ask_to_resume(runners[e.runner]),
            m.GpuObserved: self._on_gpu_observed,
            m.MemoryObserved: self._guards.on_memory_observed,
            m.HostSilent: lambda e, _: health.note_silence(e.host, e.is_silent),
            m.PesGone: losses.on_lost,
            m.Tick: self._on_tick,
            m.Shutdown: self._on_shutdown,
        }

    @property
    def event_types(self) -> Iterable[type]:
        return self._handlers

    @property
    def has_work(self) -> bool:
        return any(runner.tasks for runner in self._runners)

    @property
    def has_runner_processes(self) -> bool:
        return any(runner.isolated for runner in self._runners)

    @property
    def open_jobs(self) -> list[int]:
        return [job.id for job in self._jobs]

    def handle(self, events: Iterable[object], now: float) -> m.Commands:
        jobs_ended = self._jobs.ended
        for event in events:
            self._handlers[type(event)](event, now)
        if self._jobs.ended != jobs_ended:
            self._health.lift_runner_limits()  # The next call's tasks may need less memory.
        while (revision := self._dispatcher.revision) != self._revision_of_last_pass:
            self._revision_of_last_pass = revision
            for runner in self._runners.take_never_started():
                self._outcomes.on_exited(m.RunnerExited(runner.id), now)
            for queue in self._dispatcher.run_pass(now):
                self._outcomes.refuse_if_impossible(queue, now)
        self._controls.answer_what_is_done()
        return self._out.take()

    def status(self, now: float, most_jobs: int | None = None) -> dict[str, Any]:
        return self._view.describe(now, most_jobs)

    def _for_job(self, handler: Callable[[Job, Any, float], None]) -> Callable[[Any, float], None]:
        """A caller may still speak of a job that has been aborted."""

        def handle(event: Any, now: float) -> None:
            if job := self._jobs.get(event.job):
                handler(job, event, now)

        return handle

    def _on_job_opened(self, event: m.JobOpened, now: float) -> None:
        if not self._is_shut_down:
            self._jobs.open(event.job, event.spec, now)

    def _on_finished(self, event: m.TasksFinished, now: float) -> None:
        self._outcomes.on_finished(event, now)
        self._spares.start_if_due(self._runners[event.runner], now)

    def _on_gpu_observed(self, event: m.GpuObserved, now: float) -> None:
        has_tasks = any(runner.tasks for runner in self._runners.on_device(event.device))
        self._gpu_use.observe(event.device, event.reading, has_tasks, now)
        self._guards.on_gpu_observed(event, now)

    def _on_tick(self, _: m.Tick, now: float) -> None:
        self._guards.stop_idle_runners(idle_since=now - self._idle_timeout)
        self._spares.stop_unwanted(now)
        self._guards.explain_long_waits(now)
        self._revision_of_last_pass = None  # A wait for GPU memory may have run out.

    def _on_shutdown(self, *_: object) -> None:
        """Callers get no outcome: their code must not go on while the program exits."""
        self._is_shut_down = True
        for job in list(self._jobs):
            self._jobs.abort(job, Failure(Cause.CANCELLED, "shutdown"), tell_caller=False)
        for runner in list(self._runners):
            if runner.isolated or not runner.has_begun:
                self._runners.stop(runner, kill=bool(runner.tasks))
