"""Takes the engine's events about SLURM jobs, and those that mean more in a pool that has them."""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from ...base.model.attempts import Cause, Failure
from ...base.model.slurm_jobs import SlurmEnd, SlurmEnded, SlurmGranted
from ...base.text import counted, printable
from .. import messages as m
from ..placement.dispatch import expected_end
from ..placement.fitting import place
from ..policy import giving_up
from ..state.scheduler_state import SchedulerState
from ..state.tasks import TaskQueue
from .interruptions import Interruptions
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
        self._interruptions = Interruptions(state)
        self._ended: list[AllocationRecord] = []
        self._keepers: dict[tuple[int, int], AllocationRecord] = {}
        """By job and index, where each large result is kept until its caller has fetched it."""
        self._has_explained_queue = False
        self._unix_offset = 0.0
        self.handlers: Handlers = {
            **usual,
            m.AllocationNews: self._on_news,
            m.HostsJoined: self._on_joined,
            m.AllocationStarted: self._on_started,
            m.DirectoryRead: self._interruptions.time_limits.on_directory_read,
            m.TasksFinished: self._on_task_ended,
            m.TaskFailed: self._on_task_ended,
            m.ResultsLost: self._on_results_lost,
            m.PesGone: self._on_pes_gone,
            m.ControlRequest: self._on_control,
            m.Tick: self._on_tick,
        }

    def review(self) -> None:
        """Decide which jobs to keep and to ask for. Call this once no more tasks can start."""
        state, self.needs_review = self._state, False
        while self._ended:
            self._ended.pop().forget_hosts()
        self._keepers = {
            (number, index): keeper
            for (number, index), keeper in self._keepers.items()
            if (job := state.jobs.get(number)) and index in job.delivering
        }
        # A task whose directory is being read may turn out to need no fresh job.
        staying = self._allocations if self._interruptions.time_limits.is_reading else self._keepers
        self._scaling.give_back_unneeded(set(staying.values()))
        self._scaling.follow_demand()

    def describe(self) -> dict[str, Any]:
        rows = [
            allocation.describe()
            | {"hosts": [host.name for host in allocation.hosts]}
            | {"gpus": sum(bool(d.gpu) for host in allocation.hosts for d in host.devices)}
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
                self._say(f"{allocation.name} waits in the queue: {allocation.reason}.")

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
        again = self._interruptions.on_end(allocation, message, state.now + self._unix_offset)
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
            self._say(notice + (f" That interrupts {counted(again, 'task')}." if again else ""))

    # Events that every pool has.

    def _on_task_ended(self, state: SchedulerState, event: m.TasksFinished | m.TaskFailed) -> None:
        runner = state.runners[event.runner]
        job, allocation = runner.job, self._of_host(runner.grant.host)
        allocation.needed_at = state.now
        self._usual[type(event)](state, event)
        if isinstance(event, m.TasksFinished) and job.delivering:
            self._keepers |= {(job.id, i): allocation for i in event.indices if i in job.delivering}
        if isinstance(event, m.TasksFinished) or event.failure.cause is not Cause.SETUP:
            self._scaling.note_work(allocation)

    def _on_results_lost(self, _: SchedulerState, event: m.ResultsLost) -> None:
        if keeper := self._keepers.get((event.job, event.indices[0])):
            self._interruptions.on_results_lost(keeper, event)

    def _on_pes_gone(self, state: SchedulerState, event: m.PesGone) -> None:
        host = state.cluster.host_of(event.pes[0])
        self._interruptions.on_pes_gone(self._of_host(host.name), host, event)

    def _on_control(self, state: SchedulerState, event: m.ControlRequest) -> None:
        if (event.verb, event.target.strip().lower()) != ("resume", "allocations"):
            self._usual[m.ControlRequest](state, event)
            return
        self._brakes.lift()
        self._say(message := f"The pool may keep {counted(self._brakes.most, 'SLURM job')} again.")
        if event.request is not None:
            state.step.out.answers.append(m.ControlAnswer(event.request, True, message))

    def _on_tick(self, state: SchedulerState, event: m.Tick) -> None:
        self._unix_offset, self.needs_review = event.time - state.now, True
        for allocation in self._allocations.values():
            allocation.book_time()
            self._interruptions.settle_if_known(allocation)
        if held := state.reservation:
            account = state.ledger.hosts.get(held.grants[0].host)
            if account and not account.has_time_until(expected_end(state, held.queue)):
                state.reservation = None
        self._usual[m.Tick](state, event)

    def _of_host(self, host: str) -> AllocationRecord:
        return self._allocations[self._state.ledger.hosts[host].allocation]

    def _say(self, notice: str) -> None:
        self._state.step.out.notices.append(notice)
