"""The scheduler's brain: one function takes events and the time, and gives commands."""

from collections.abc import Callable, Iterable
from typing import Any

from . import messages as m
from .cluster import Cluster
from .controls import Controls
from .dispatch import Dispatcher
from .guards import Guards
from .jobs import Demand, Job, Lane, Task
from .outcomes import Outcomes
from .placement import why_never
from .settings import Settings
from .state import State
from .status import describe


class Engine:
    def __init__(self, cluster: Cluster, settings: Settings, now: float) -> None:
        self.state = state = State(cluster, settings, now)
        self._dispatcher = Dispatcher(state)
        self._outcomes = outcomes = Outcomes(state, self._dispatcher)
        self._controls = Controls(state, outcomes)
        guards = Guards(state, self._dispatcher, outcomes)
        self._handlers: dict[type, Callable[[Any], None]] = {
            m.JobOpened: self._on_job_opened,
            m.Submitted: self._for_job(self._on_submitted),
            m.Rejected: self._for_job(self._on_rejected),
            m.Restored: self._for_job(self._on_restored),
            m.JobClosed: self._for_job(self._on_job_closed),
            m.JobCancelled: self._for_job(self._on_job_cancelled),
            m.Control: self._controls.on_control,
            m.Finished: outcomes.on_finished,
            m.Failed: outcomes.on_failed,
            m.Returned: outcomes.on_returned,
            m.Exited: outcomes.on_exited,
            m.RankReady: outcomes.on_rank_ready,
            m.Suspended: self._on_suspended,
            m.Woken: self._on_woken,
            m.GpuObserved: guards.on_gpu_observed,
            m.MemoryObserved: guards.on_memory_observed,
            m.Tick: guards.on_tick,
            m.Shutdown: self._on_shutdown,
        }

    def handle(self, events: Iterable[object], now: float) -> m.Commands:
        state = self.state
        state.now = now
        for event in events:
            self._handlers[type(event)](event)
        while state.needs_pass or state.fleet.stillborn:
            while state.fleet.stillborn:
                self._outcomes.on_exited(m.Exited(state.fleet.stillborn.pop().id))
            state.needs_pass = False
            for lane in self._dispatcher.run_pass():
                self._refuse_if_hopeless(lane)
        self._controls.answer_what_is_done()
        return state.take_commands()

    @property
    def has_work(self) -> bool:
        return any(job.tasks for job in self.state.jobs.values())

    def status(self, now: float) -> dict[str, Any]:
        return describe(self.state, self._dispatcher, now)

    def _for_job(self, handler: Callable[[Job, Any], None]) -> Callable[[Any], None]:
        """A caller may still speak of a job that has been aborted."""

        def handle(event: Any) -> None:
            if job := self.state.jobs.get(event.job):
                handler(job, event)

        return handle

    def _on_job_opened(self, event: m.JobOpened) -> None:
        self.state.jobs[event.job] = Job(event.job, event.spec, self.state.now)
        self.state.out.log.append(
            {"event": "job", "job": event.job, "function": event.spec.function}
        )

    def _on_submitted(self, job: Job, event: m.Submitted) -> None:
        demand = Demand(event.request)
        columns = zip(event.indices, event.payloads, event.sizes, strict=True)
        job.add([Task(index, item, size, demand) for index, item, size in columns], self.state.now)
        self.state.needs_pass = True

    def _on_rejected(self, job: Job, event: m.Rejected) -> None:
        self._outcomes.fail(job, event.task, event.failure)

    def _on_restored(self, job: Job, event: m.Restored) -> None:
        job.done += event.tasks
        job.restored += event.tasks
        self.state.restored += event.tasks

    def _on_job_closed(self, job: Job, _: m.JobClosed) -> None:
        job.closed = True
        self._outcomes.close_if_over(job)

    def _on_job_cancelled(self, job: Job, _: m.JobCancelled) -> None:
        self._outcomes.abort(job, m.Failure(m.Cause.CANCELLED, "the call was cancelled"))

    def _on_suspended(self, event: m.Suspended) -> None:
        runner = self.state.fleet.runners[event.runner]
        assert runner.lane is not None
        self.state.fleet.unbook(runner.grant)
        runner.lane.job.active -= 1
        runner.suspended = self.state.needs_pass = True

    def _on_woken(self, event: m.Woken) -> None:
        self._dispatcher.woken.append(self.state.fleet.runners[event.runner])
        self.state.needs_pass = True

    def _on_shutdown(self, _: m.Shutdown) -> None:
        for job in list(self.state.jobs.values()):
            job.clear()
        self.state.jobs.clear()
        for runner in list(self.state.fleet.runners.values()):
            if runner.isolated:
                self.state.fleet.stop(runner, kill=bool(runner.tasks))

    def _refuse_if_hopeless(self, lane: Lane) -> None:
        state, job = self.state, lane.job
        reason = lane.queue and why_never(state.hopeful, lane.demand.request)
        if not reason:
            return
        state.needs_pass = True
        if all(gpu.quarantined for gpu in state.gpus.values()):
            self._outcomes.abort(job, m.Failure(m.Cause.UNSCHEDULABLE, f"No GPU is left. {reason}"))
        while lane.queue:
            (task,) = job.pop(lane, 1, state.now)
            self._outcomes.fail(job, task.index, m.Failure(m.Cause.UNSCHEDULABLE, reason))
