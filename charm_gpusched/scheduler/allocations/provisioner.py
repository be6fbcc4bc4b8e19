"""Takes the engine's events about SLURM jobs, and those that mean more in a pool that has them."""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from ...base.model.attempts import Cause, Failure
from ...base.model.slurm_jobs import SlurmEnd, SlurmEnded, SlurmGranted
from ...base.text import counted, printable
from .. import messages as m
from ..placement.fitting import place
from ..policy import controls, giving_up
from ..state.health import HostHealth
from ..state.scheduler_state import SchedulerState
from ..state.tasks import TaskQueue
from . import interruptions, time_limits
from .record import AllocationRecord, Phase
from .scaling import PATIENCE, Scaling

Handlers = Mapping[type, Callable[[SchedulerState, Any], None]]


class Provisioner:
    def __init__(self, state: SchedulerState, most: int, usual: Handlers) -> None:
        """`usual` is the engine's table for a pool without allocations."""
        state.has_allocations = True
        self.needs_review = False
        self._state, self._usual = state, usual
        self._scaling = scaling = Scaling(state, most)
        self._allocations, self._brakes = scaling.allocations, scaling.brakes
        self._ended: list[AllocationRecord] = []
        self._has_explained_queue = False
        self._unix_offset = 0.0
        self.handlers: Handlers = {
            **usual,
            m.AllocationNews: self._on_news,
            m.HostsJoined: self._on_joined,
            m.AllocationStarted: self._on_started,
            m.DirectoryRead: time_limits.on_directory_read,
            m.TasksFinished: self._on_task_ended,
            m.TaskFailed: self._on_task_ended,
            m.ResultsLost: interruptions.on_results_lost,
            m.PesGone: _on_pes_gone,
            m.ControlRequest: self._on_control,
            m.Tick: self._on_tick,
        }

    def review(self) -> None:
        """Decide which jobs to keep and to ask for. Call this once no more tasks can start."""
        state, self.needs_review = self._state, False
        while self._ended:
            self._ended.pop().forget_hosts()
        # A task whose directory is being read may turn out to need no fresh job.
        self._scaling.give_back_unneeded(keeps_idle_ones=bool(state.directories_being_read))
        self._scaling.follow_demand()

    def describe(self) -> dict[str, Any]:
        rows = [
            allocation.describe()
            | {"hosts": [host.name for host in allocation.hosts]}
            | {"gpus": sum(bool(gpu.device.gpu) for host in allocation.hosts for gpu in host.gpus)}
            for allocation in self._allocations.values()
        ]
        return {"most": self._brakes.most, "note": self._brakes.note, "jobs": rows}

    def fail_if_impossible(self, queue: TaskQueue) -> None:
        """Fail the tasks of a queue for which no job will ever come."""
        state, shapes, request = self._state, self._scaling.shapes, queue.demand.request
        if not self._allocations and self._brakes.has_stopped:
            why = f"No SLURM job is left. {self._brakes.note}"
            giving_up.abort_job(state, queue.job, Failure(Cause.UNSCHEDULABLE, why))
        elif not shapes.tasks_per_job(request) and not place(state.best_ledger, request):
            why = f"{shapes.why_never(request)} That is what slurm= gives each job."
            giving_up.fail_queue(state, queue, Failure(Cause.UNSCHEDULABLE, why))

    # News of a job.

    def _on_news(self, state: SchedulerState, event: m.AllocationNews) -> None:
        allocation, news = self._allocations[event.allocation], event.news
        self.needs_review = True
        if isinstance(news, SlurmEnded):
            self._on_ended(allocation, news.how, printable(" ".join(news.message.split())))
            return
        allocation.slurm_job = news.job
        is_waiting = allocation.is_in_queue
        if isinstance(news, SlurmGranted):
            allocation.ends_at = state.now + news.seconds_left
            self._has_explained_queue, self._scaling.withdraw_after = True, PATIENCE
            phase = Phase.STARTING if is_waiting else allocation.phase
            allocation.move(phase, None if is_waiting else allocation.reason)
        elif is_waiting and news.reason:  # Without a reason, the grant may follow at once.
            allocation.move(Phase.QUEUED, printable(news.reason))
            if not self._has_explained_queue:
                self._has_explained_queue = True
                state.step.say(f"{allocation.name} waits in the queue: {allocation.reason}.")

    def _on_joined(self, _: SchedulerState, event: m.HostsJoined) -> None:
        allocation, self.needs_review = self._allocations[event.allocation], True
        allocation.add_hosts(event.hosts)
        self._scaling.shapes.add(event.hosts)
        gpus = [
            {"id": id, "uuid": gpu and gpu.uuid, "name": gpu.name if gpu else "CPU worker"}
            for id, gpu in ((d.id, d.gpu) for host in event.hosts for d in host.devices)
        ]
        if allocation.phase is Phase.ENDING:  # Its grant has crossed its withdrawal.
            allocation.move(Phase.ENDING, allocation.reason, gpus=gpus)
        else:
            allocation.move(Phase.STARTING, gpus=gpus)

    def _on_started(self, state: SchedulerState, event: m.AllocationStarted) -> None:
        allocation, self.needs_review = self._allocations[event.allocation], True
        if allocation.phase is Phase.STARTING:
            allocation.started = allocation.needed_at = allocation.idle_at = state.now
            allocation.move(Phase.RUNNING)

    def _on_ended(self, allocation: AllocationRecord, how: SlurmEnd, message: str) -> None:
        state, brakes = self._state, self._brakes
        was_given_back = allocation.phase is Phase.ENDING
        if how is SlurmEnd.RELEASED and was_given_back:
            message = f"{allocation.name} was given back, as {allocation.reason}."
            if allocation.was_broken:
                how = SlurmEnd.TIME_LIMIT if state.now >= allocation.ends_at else SlurmEnd.FAILED
        allocation.how = how
        self._ended.append(self._allocations.pop(allocation.number))
        again = interruptions.on_end(allocation, message, state.now + self._unix_offset)
        allocation.move(Phase.ENDED, message, how=how.value)
        has_failed = (
            how in (SlurmEnd.REFUSED, SlurmEnd.FAILED)
            or (how is SlurmEnd.RELEASED and not was_given_back)
            or (how is SlurmEnd.TIME_LIMIT and allocation.started == inf)
            or (how is not SlurmEnd.PREEMPTED and allocation.is_useless)
        )
        notice = message if allocation.started < inf else None
        if how is SlurmEnd.CANCELLED:
            notice = brakes.lower_cap(len(self._allocations), message)
        elif has_failed and not allocation.has_worked:
            notice = brakes.strike(allocation, message) or notice
        else:
            brakes.note_good_end()
        if notice and not state.is_shut_down:
            interrupted = f" That interrupts {counted(again, 'task')}." if again else ""
            state.step.say(notice + interrupted)

    # Events that every pool has.

    def _on_task_ended(self, state: SchedulerState, event: m.TasksFinished | m.TaskFailed) -> None:
        allocation = _allocation_of(state.runners[event.runner].grant.host)
        allocation.needed_at = state.now
        self._usual[type(event)](state, event)
        if isinstance(event, m.TasksFinished) or event.failure.cause is not Cause.SETUP:
            self._scaling.note_work(allocation)

    def _on_control(self, state: SchedulerState, event: m.ControlRequest) -> None:
        if (event.verb, event.target.strip().lower()) != ("resume", "allocations"):
            self._usual[m.ControlRequest](state, event)
            return
        self._brakes.lift()
        message = f"The pool may keep {counted(self._brakes.most, 'SLURM job')} again."
        state.step.say(message)
        controls.answer(state, event, message)

    def _on_tick(self, state: SchedulerState, event: m.Tick) -> None:
        self._unix_offset, self.needs_review = event.time - state.now, True
        for allocation in self._allocations.values():
            interruptions.settle_if_known(allocation)
        self._usual[m.Tick](state, event)


def _on_pes_gone(state: SchedulerState, event: m.PesGone) -> None:
    host = state.health.host_of(event.pes[0])
    interruptions.on_pes_gone(_allocation_of(host), host, event)


def _allocation_of(host: HostHealth) -> AllocationRecord:
    assert isinstance(host.term, AllocationRecord)
    return host.term
