"""Follows the pool's SLURM jobs, asks for more while tasks wait, and gives back the idle ones."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import islice
from math import inf
from typing import Any

from ...base.model.attempts import Cause, Failure
from ...base.model.slurm_jobs import SlurmEnd, SlurmEnded, SlurmGranted
from ...base.text import counted, printable
from .. import messages as m
from ..placement.dispatch import LOOK_AHEAD, expected_end
from ..placement.fitting import place
from ..policy import giving_up
from ..state.scheduler_state import SchedulerState
from ..state.tasks import TaskQueue
from .brakes import Brakes
from .demand import Shapes, jobs_wanted
from .interruptions import GRACE_SECONDS, Interruptions
from .record import AllocationRecord, Phase

MOST_ON_THEIR_WAY = 4
PATIENCE = 3
"""Seconds for which demand must stay up, or down, before the pool acts on it."""
_WORK_SECONDS = 60

Handler = Callable[[SchedulerState, Any], None]


class Provisioner:
    def __init__(self, state: SchedulerState, most: int) -> None:
        state.has_allocations = True
        self.needs_review = False
        self._state = state
        self._allocations: dict[int, AllocationRecord] = {}
        self._ended: list[AllocationRecord] = []
        self._keepers: dict[tuple[int, int], AllocationRecord] = {}
        """By job and index, where each large result is kept until its caller has fetched it."""
        self._shapes, self._brakes, self._interruptions = (
            Shapes(),
            Brakes(state, most),
            Interruptions(state),
        )
        self._short_since = self._surplus_since = inf
        self._withdraw_after: float = PATIENCE
        self._has_withdrawn = self._has_explained_queue = False
        self._unix_offset = 0.0

    def extend(self, usual: Mapping[type, Handler]) -> dict[type, Handler]:
        """Return the engine's table of handlers, with those that allocations add or change."""
        self._usual = usual
        return {
            **usual,
            m.AllocationNews: self._on_news,
            m.HostsJoined: self._on_joined,
            m.AllocationStarted: self._on_started,
            m.DirectoryRead: self._interruptions.time_limits.on_directory_read,
            m.TasksFinished: self._on_task_ended,
            m.TaskFailed: self._on_task_ended,
            m.RunnerExited: self._on_runner_exited,
            m.ResultsLost: self._on_results_lost,
            m.PesGone: self._on_pes_gone,
            m.ControlRequest: self._on_control,
            m.Tick: self._on_tick,
        }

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
        state, request = self._state, queue.demand.request
        if not self._allocations and self._brakes.has_stopped:
            why = f"No SLURM job is left. {self._brakes.note}"
            giving_up.abort_job(state, queue.job, Failure(Cause.UNSCHEDULABLE, why))
        elif not self._shapes.tasks_per_job(request) and not place(state.best_ledger, request):
            why = f"{self._shapes.why_never(request)} That is what slurm= gives each job."
            giving_up.fail_queue(state, queue, Failure(Cause.UNSCHEDULABLE, why))

    # News of a job.

    def _on_news(self, state: SchedulerState, event: m.AllocationNews) -> None:
        allocation, news = self._allocations[event.allocation], event.news
        self.needs_review = True
        if isinstance(news, SlurmEnded):
            self._on_ended(allocation, news.how, printable(" ".join(news.message.split())))
            return
        allocation.slurm_job = news.job
        is_waiting = allocation.phase in (Phase.ASKED, Phase.QUEUED)
        if isinstance(news, SlurmGranted):
            allocation.ends_at = state.now + news.seconds_left
            self._has_explained_queue, self._withdraw_after = True, PATIENCE
            phase = Phase.STARTING if is_waiting else allocation.phase
            allocation.move(phase, None if is_waiting else allocation.reason)
        elif is_waiting:
            allocation.move(Phase.QUEUED, printable(news.reason) or None)
            if allocation.reason and not self._has_explained_queue:
                self._has_explained_queue = True
                self._say(f"{allocation.name} waits in the queue: {allocation.reason}.")

    def _on_joined(self, _: SchedulerState, event: m.HostsJoined) -> None:
        allocation, self.needs_review = self._allocations[event.allocation], True
        allocation.add_hosts(event.hosts)
        self._shapes.add(event.hosts)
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
            allocation.started = allocation.idle_since = state.now
            allocation.move(Phase.RUNNING)

    def _on_ended(self, allocation: AllocationRecord, how: SlurmEnd, message: str) -> None:
        state, brakes = self._state, self._brakes
        if how is SlurmEnd.RELEASED and allocation.phase is Phase.ENDING:
            message = f"{allocation.name} was given back, as {allocation.reason}."
            if allocation.was_broken:
                how = SlurmEnd.TIME_LIMIT if state.now >= allocation.ends_at else SlurmEnd.FAILED
        allocation.how = how
        self._ended.append(self._allocations.pop(allocation.number))
        again = self._interruptions.on_end(allocation, message, state.now + self._unix_offset)
        allocation.move(Phase.ENDED, message, how=how.value)
        has_failed = (
            how in (SlurmEnd.REFUSED, SlurmEnd.FAILED)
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
        allocation = self._of_host(runner.grant.host)
        allocation.idle_since = state.now
        if isinstance(event, m.TasksFinished) and event.keeps_values:
            self._keepers |= {(runner.job.id, index): allocation for index in event.indices}
        if isinstance(event, m.TasksFinished) or event.failure.cause is not Cause.SETUP:
            self._note_work(allocation)
        self._usual[type(event)](state, event)

    def _on_runner_exited(self, state: SchedulerState, event: m.RunnerExited) -> None:
        is_crash = event.failure and event.failure.cause is Cause.CRASH
        if is_crash and state.runners[event.runner].queue:
            self._interruptions.on_crash(event)
        else:
            self._usual[m.RunnerExited](state, event)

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
        self._interruptions.on_tick()
        for allocation in self._allocations.values():
            allocation.book_time()
        if held := state.reservation:
            account = state.ledger.hosts.get(held.grants[0].host)
            if account and not account.has_time_until(expected_end(state, held.queue)):
                state.reservation = None
        self._usual[m.Tick](state, event)

    # Decisions, which are made once every task that can start has started.

    def review(self) -> None:
        state, self.needs_review = self._state, False
        while self._ended:
            self._ended.pop().forget_hosts()
        self._keepers = {
            (number, index): keeper
            for (number, index), keeper in self._keepers.items()
            if (job := state.jobs.get(number)) and index in job.delivering
        }
        keeping = set(self._keepers.values())
        queues = (q for job in islice(state.jobs.waiting, LOOK_AHEAD) for q in job.next_queues())
        soonest_end = min((expected_end(state, queue) for queue in queues), default=None)
        for allocation in self._allocations.values():
            if allocation.phase is not Phase.ENDING and allocation.has_lost_workers:
                # Releasing it at once could hide that SLURM is ending it, and why.
                if state.now >= self._interruptions.last_loss.get(allocation, -inf) + GRACE_SECONDS:
                    allocation.was_broken = True
                    self._give_back(allocation, "it has lost all its workers")
            elif allocation.phase is Phase.RUNNING:
                self._review_running(allocation, allocation in keeping, soonest_end)
            if allocation.release_at < inf:
                self._release_if_ready(allocation)
        self._follow_demand()

    def _review_running(
        self, allocation: AllocationRecord, keeps_results: bool, soonest_end: float | None
    ) -> None:
        """`soonest_end` is when the shortest task that waits would end, or None if none waits."""
        state = self._state
        if any(runner.queue for runner in allocation.runners):
            allocation.idle_since, allocation.is_useless = state.now, False
            allocation.busy_since = min(allocation.busy_since, state.now)
            if state.now - allocation.busy_since >= _WORK_SECONDS:
                self._note_work(allocation)
            return
        allocation.busy_since = inf
        if keeps_results:
            return
        is_late = (soonest_end or 0) > allocation.ends_at and not allocation.is_fresh
        if not is_late:
            allocation.is_useless = soonest_end is not None and not allocation.has_worked
        reason = "it has too little time left for the tasks that wait" if is_late else "it was idle"
        if allocation.is_useless:
            reason = "it could run none of the tasks that wait"
        is_idle = state.now - allocation.idle_since >= max(state.settings.idle_timeout, PATIENCE)
        # A task whose directory is being read may turn out to need no fresh job.
        if is_idle or (is_late and not self._interruptions.time_limits.unanswered):
            self._give_back(allocation, reason)

    def _follow_demand(self) -> None:
        state, brakes, allocations = self._state, self._brakes, self._allocations.values()
        phases = Counter(allocation.phase for allocation in allocations)
        coming = phases[Phase.ASKED] + phases[Phase.QUEUED] + phases[Phase.STARTING]
        running = [each for each in allocations if each.phase in (Phase.RUNNING, Phase.ENDING)]
        # A job that may have been cancelled is not replaced until that is known.
        in_doubt = sum(
            e.was_broken or (e.phase is Phase.RUNNING and e.is_in_doubt) for e in running
        )
        wanted = jobs_wanted(state, self._shapes, MOST_ON_THEIR_WAY + in_doubt)
        missing = wanted - coming - in_doubt
        self._short_since = min(self._short_since, state.now) if wanted else inf
        self._surplus_since = min(self._surplus_since, state.now) if wanted < coming else inf
        if state.now - self._surplus_since >= self._withdraw_after:
            queued = [each for each in allocations if each.phase in (Phase.ASKED, Phase.QUEUED)]
            for allocation in queued[::-1][: coming - wanted]:
                self._has_withdrawn = True
                self._give_back(allocation, "no task waits for it")
                self._release_if_ready(allocation)
        if phases[Phase.RUNNING] and state.now - self._short_since < PATIENCE:
            return
        room = MOST_ON_THEIR_WAY - coming - sum(each.is_useless for each in running)
        if brakes.strikes or not self._shapes:
            room = min(room, 1 - phases[Phase.ASKED] - phases[Phase.STARTING])
        for _ in range(min(missing, room)):
            if brakes.allow(len(allocations)):
                self._ask()

    def _ask(self) -> None:
        if self._has_withdrawn:  # Demand comes in bursts, so jobs had better stay in the queue.
            longest = max(self._state.settings.idle_timeout, PATIENCE)
            self._has_withdrawn = False
            self._withdraw_after = min(4 * self._withdraw_after, longest)
        number = self._brakes.count_request()
        self._allocations[number] = AllocationRecord(number, self._state)
        self._allocations[number].move(Phase.ASKED)
        self._state.step.out.for_slurm.append(m.RequestAllocation(number))

    def _give_back(self, allocation: AllocationRecord, reason: str) -> None:
        allocation.move(Phase.ENDING, reason)
        allocation.release_at = self._state.now + self._state.settings.host_timeout
        for runner in allocation.runners:
            self._state.runners.stop(runner, kill=False)

    def _release_if_ready(self, allocation: AllocationRecord) -> None:
        if not allocation.runners or self._state.now >= allocation.release_at:
            allocation.release_at = inf
            self._state.step.out.for_slurm.append(m.ReleaseAllocation(allocation.number))

    def _note_work(self, allocation: AllocationRecord) -> None:
        if not allocation.has_worked:
            allocation.has_worked, allocation.is_useless = True, False
            self._brakes.note_work(allocation)

    def _of_host(self, host: str) -> AllocationRecord:
        return self._allocations[self._state.ledger.hosts[host].allocation]

    def _say(self, notice: str) -> None:
        self._state.step.out.notices.append(notice)
