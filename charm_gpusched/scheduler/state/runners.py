"""The owner of the run's runners and of their bookings: it starts, reuses and stops them.

An idle runner books nothing, but its process may still hold memory. So a new runner starts only
when the idle ones in its way have really exited.
"""

from collections.abc import Iterator, Sequence
from itertools import count, islice

from ...base.model.attempts import Failure, Rank
from ..messages import (
    ActivateSpare,
    AnswerReport,
    Commands,
    EvictTasks,
    JoinGroup,
    LoadJob,
    RecallTasks,
    ResumeLogging,
    ResumeTask,
    RunnerCommand,
    RunnerReady,
    RunTasks,
    StartRunner,
    StopRunner,
)
from . import batching
from .jobs import Jobs
from .ledger import Grant, Ledger
from .multimap import MultiMap
from .runner_records import Gang, Runner, Spare, is_in_the_way, is_same_place, spec_for, suits
from .states import RunnerState, transition
from .tasks import Job, Task, TaskQueue

_WARM_CANDIDATES = 8


class Runners:
    def __init__(self, ledger: Ledger, jobs: Jobs, out: Commands) -> None:
        self.revision = 0
        """Goes up with each change that may let a task start."""
        self.resuming: list[Runner] = []
        self.with_backlog: MultiMap[TaskQueue, Runner] = MultiMap()
        """Those that hold prefetched tasks, and have not been asked to return them."""
        self.spares: MultiMap[Job, Spare] = MultiMap()
        self._never_started: list[Runner] = []
        self._ledger = ledger
        self._jobs = jobs
        self._out = out
        self._ids = count(1)
        self._by_id: dict[int, Runner] = {}
        self._by_host: MultiMap[str, Runner] = MultiMap()
        self._by_job: MultiMap[Job, Runner] = MultiMap()
        self._idle_by_setup: MultiMap[str, Runner] = MultiMap()

    def __getitem__(self, runner_id: int) -> Runner:
        return self._by_id[runner_id]

    def __iter__(self) -> Iterator[Runner]:
        return iter(self._by_id.values())

    def get(self, runner_id: int) -> Runner | None:
        return self._by_id.get(runner_id)

    def on_host(self, host: str) -> list[Runner]:
        return list(self._by_host[host])

    def on_device(self, device: str) -> list[Runner]:
        """Without spares, which hold nothing there."""
        host = self._ledger.cards[device].device.host
        return [r for r in self._by_host[host] if device in r.place.devices and not r.spare]

    def of_job(self, job: Job) -> list[Runner]:
        return list(self._by_job[job])

    def idle(self) -> list[Runner]:
        return [runner for setup in self._idle_by_setup for runner in self._idle_by_setup[setup]]

    def warm(self, setup: str) -> Iterator[Runner]:
        """A few idle runners that have run this initializer, the most recently used first."""
        return islice(self._idle_by_setup.newest_first(setup), _WARM_CANDIDATES)

    # Taking a queue on, and leaving it.

    def start(self, queue: TaskQueue, grant: Grant, now: float) -> Runner:
        """Give a queue's first task to a warm runner if one suits, else to a spare or a new one."""
        self._ledger.book(grant)
        job, neighbours = queue.job, self._by_host[grant.host]
        if runner := next((other for other in neighbours if suits(other, queue, grant)), None):
            self._move(runner, RunnerState.BUSY)
        else:
            (runner,) = self._take_spare(queue, [grant], now) or [self._create(job, grant, now)]
            self._make_way(runner, grant)
        is_loaded = runner.loaded_job == job.id and runner.grant.cores == grant.cores
        self._attach(runner, queue, grant, now)
        if not is_loaded:
            self._load(runner, job)
        self.feed(runner, 1, now)
        return runner

    def start_gang(self, queue: TaskQueue, grants: Sequence[Grant], mpi: bool, now: float) -> None:
        """The ranks are sent their task once all have started."""
        ranks = self._take_spare(queue, grants, now)
        ranks = ranks or self._create_gang(queue.job, grants, mpi, now)
        gang = ranks[0].gang
        assert gang is not None
        gang.task = queue.tasks[queue.first_index]
        for runner, grant in zip(ranks, grants, strict=True):
            self._ledger.book(grant)
            runner.since, runner.tasks[gang.task.index] = now, gang.task
            self._attach(runner, queue, grant, now)
        self._jobs.take(queue, 1, now)
        for runner in ranks:
            self._make_way(runner, runner.grant)

    def start_spare(self, follows: Runner, now: float) -> None:
        """On the same GPUs, which it must not touch until it is activated."""
        assert follows.queue is not None
        job, grants = follows.queue.job, [runner.grant for runner in follows.group]
        spare = Spare(job, follows.queue.demand.request, follows)
        if rank := follows.spec.rank:
            spare.runners = self._create_gang(job, grants, rank.mpi, now)
        else:
            spare.runners = [self._create(job, follows.grant, now)]
        self.spares.add(job, spare)
        for runner, model in zip(spare.runners, follows.group, strict=True):
            runner.spare, runner.started_ahead_for, runner.ready = spare, job, model.ready
            runner.held_commands = [StartRunner(runner.id, runner.spec, is_spare=True)]
            self._launch(runner, RunnerState.SPARE)
            model.has_successor = True
            if not runner.gang:
                self._load(runner, job)

    def note_ready(self, runner: Runner, ready: RunnerReady) -> None:
        runner.ready = ready

    def note_offer(self, runner: Runner, offer: object) -> None:
        assert runner.gang is not None
        runner.gang.offers[runner] = offer
        self._advance(runner.gang)

    def pass_on(self, command: ResumeLogging | AnswerReport) -> None:
        """From a caller."""
        if runner := self.get(command.runner):  # It may have exited meanwhile.
            self._send(runner, command)

    def make_idle(self, runner: Runner, now: float) -> None:
        self._detach(runner, now)
        self._move(runner, RunnerState.IDLE)

    def suspend(self, runner: Runner) -> None:
        assert runner.queue is not None
        self._move(runner, RunnerState.SUSPENDED)
        self._ledger.unbook(runner.grant)
        self._jobs.count_active(runner.queue.job, -1)

    def ask_to_resume(self, runner: Runner) -> None:
        self._move(runner, RunnerState.RESUMING)
        self.resuming.append(runner)

    def resume(self, runner: Runner) -> None:
        self._move(runner, RunnerState.BUSY)
        self.resuming.remove(runner)
        self._take_back_resources(runner)
        self._send(runner, ResumeTask(runner.id))

    # Its tasks.

    def feed(self, runner: Runner, count: int, now: float) -> None:
        queue = runner.queue
        assert queue is not None
        if not runner.tasks:
            runner.since = now
        batch = []
        for task in self._jobs.take(queue, count, now):
            runner.tasks[task.index] = task
            batch.append((task.index, task.attempt, task.payload))
        if len(runner.tasks) > 1:
            self.with_backlog.add(queue, runner)
        job = queue.job
        expected, return_after = job.task_seconds or 0, batching.return_after(job)
        self._send(runner, RunTasks(runner.id, batch, expected, return_after))

    def take_ended(
        self, runner: Runner, indices: Sequence[int], seconds: float, now: float
    ) -> list[Task]:
        """The tasks whose attempts have ended there, after `seconds` in all."""
        if not runner.tasks_run:
            runner.warm_up_seconds = now - runner.started - seconds
        runner.tasks_run += len(indices)
        runner.since = now
        runner.may_prefetch = True
        return self._take(runner, indices)

    def take_returned(self, runner: Runner, indices: Sequence[int]) -> list[Task]:
        runner.may_prefetch = False
        return self._take(runner, indices)

    def recall(self, runner: Runner) -> None:
        """Ask for its prefetched tasks back."""
        if runner.queue and runner in self.with_backlog[runner.queue]:
            self.with_backlog.discard(runner.queue, runner)
            runner.may_prefetch = False
            self._send(runner, RecallTasks(runner.id))

    def evict(self, runner: Runner, indices: Sequence[int]) -> None:
        """Get cancelled tasks out of a runner."""
        if runner.gang or not runner.has_begun:
            self.interrupt(runner, "the task was cancelled")
        else:
            self._send(runner, EvictTasks(runner.id, frozenset(indices)))

    def note_rank_result(
        self, runner: Runner, value: object, kept: bool, now: float
    ) -> list[object] | None:
        """The group's results by rank, once it has all. Its runners are then stopped."""
        gang = runner.gang
        assert gang is not None
        gang.results[runner] = value
        gang.keeps_values |= kept
        if len(gang.results) < len(gang.runners):
            return None
        gang.is_complete = True
        for rank in gang.runners:
            self.stop(rank, kill=False)
            if rank.queue:  # All at once, so that the next group can have the same GPUs.
                self._detach(rank, now)
        return [gang.results.pop(rank) for rank in gang.runners]

    def note_rank_failure(self, runner: Runner, failure: Failure) -> None:
        assert runner.gang is not None
        runner.gang.failures[runner] = failure
        self.interrupt(runner, "another rank failed")

    def note_rank_loss(self, runner: Runner, reason: str) -> bool:
        """True for the attempt's first. Failures of other ranks may well have come from it."""
        gang = runner.gang
        assert gang is not None
        is_first = not gang.has_lost_rank and not gang.is_complete
        gang.has_lost_rank = gang.interrupted = True
        self.interrupt(runner, reason)
        return is_first

    # Its end.

    def interrupt(self, runner: Runner, reason: str) -> None:
        """Kill a runner, and its whole group, through no fault of its task."""
        if gang := runner.gang:
            gang.interrupted |= not gang.failures
        for member in runner.group:
            member.stop_reason = member.stop_reason or reason
            self.stop(member)

    def stop(self, runner: Runner, kill: bool = True) -> None:
        state = runner.state
        if state is RunnerState.EXITED or (state is RunnerState.STOPPING and not kill):
            return
        if state is not RunnerState.STOPPING:
            self._move(runner, RunnerState.STOPPING)
            if not runner.has_process:
                self._never_started.append(runner)
        if runner.has_process:
            runner.held_commands.clear()
            self._send(runner, StopRunner(runner.id, kill or bool(runner.spare)))

    def take_never_started(self) -> list[Runner]:
        """Those that were stopped while pending, so that no worker will report their exit."""
        taken, self._never_started = self._never_started, []
        return taken

    def remove(self, runner: Runner, now: float) -> list[Task]:
        """It has exited. Gives the tasks that it still held, and starts who waited for this."""
        tasks = self._take(runner, list(runner.tasks))
        if runner.state is RunnerState.RESUMING:
            self.resuming.remove(runner)
        if runner.state in (RunnerState.SUSPENDED, RunnerState.RESUMING):
            self._take_back_resources(runner)  # Only to give them up like any other.
        if runner.queue:
            self._detach(runner, now)
        self._move(runner, RunnerState.EXITED)
        if runner.spare:
            self.interrupt(runner, "another rank has gone")
        del self._by_id[runner.id]
        self._by_host.discard(runner.grant.host, runner)
        for other in self._by_host[runner.grant.host]:
            if other.state is RunnerState.PENDING:
                other.blockers.discard(runner)
                self._launch_if_clear(other)
        return tasks

    def _move(self, runner: Runner, state: RunnerState) -> None:
        if runner.state is RunnerState.IDLE:
            self._idle_by_setup.discard(runner.setup, runner)
        elif runner.state is RunnerState.SPARE and runner.spare:
            self.spares.discard(runner.spare.job, runner.spare)
        transition(runner, state)
        if state is RunnerState.IDLE:
            self._idle_by_setup.add(runner.setup, runner)
        self.revision += 1

    def _take_back_resources(self, runner: Runner) -> None:
        assert runner.queue is not None
        self._ledger.book(runner.grant)
        self._jobs.count_active(runner.queue.job, 1)

    def _attach(self, runner: Runner, queue: TaskQueue, grant: Grant, now: float) -> None:
        runner.queue, runner.grant, runner.turn_began = queue, grant, now
        runner.setup_try = queue.job.setups.failed_tries.get(grant.host, 0) + 1
        self._by_job.add(queue.job, runner)
        self._jobs.count_runner(queue, 1, now)
        self._jobs.count_active(queue.job, runner.is_alone)

    def _detach(self, runner: Runner, now: float) -> None:
        queue = runner.queue
        assert queue is not None
        runner.queue, runner.since = None, now
        self._ledger.unbook(runner.grant)
        self._by_job.discard(queue.job, runner)
        self._jobs.count_runner(queue, -1, now)
        self._jobs.count_active(queue.job, -runner.is_alone)

    def _take(self, runner: Runner, indices: Sequence[int]) -> list[Task]:
        had_backlog, tasks = len(runner.tasks) > 1, []
        for index in indices:
            tasks.append(runner.tasks.pop(index))
        if had_backlog and len(runner.tasks) <= 1 and runner.queue:
            self.with_backlog.discard(runner.queue, runner)
        return tasks

    def _load(self, runner: Runner, job: Job) -> None:
        if runner.loaded_job != job.id:
            if runner.loaded_job is not None:
                runner.ready = None  # It says nothing of this job's imports.
            runner.loaded_job, runner.tasks_run_before_job = job.id, runner.tasks_run
        self._send(runner, LoadJob(runner.id, job.id, job.spec.program, runner.grant.cores))

    def _send(self, runner: Runner, command: RunnerCommand) -> None:
        if runner.held_commands:
            runner.held_commands.append(command)
        else:
            self._out.for_workers.append((runner.worker, command))

    def _create(self, job: Job, grant: Grant, now: float, rank: Rank | None = None) -> Runner:
        if grant.devices:
            worker = grant.devices[0].pe
        else:
            taken = [runner.worker for runner in self._by_host[grant.host]]
            worker = min(reversed(self._ledger.hosts[grant.host].workers), key=taken.count)
        spec = spec_for(grant, job.spec.isolate, rank, job.setups.delay_on(grant.host))
        runner = Runner(next(self._ids), worker, grant, spec, job.spec.setup, now)
        runner.held_commands.append(StartRunner(runner.id, spec))
        self._by_id[runner.id] = runner
        self._by_host.add(grant.host, runner)
        return runner

    def _create_gang(
        self, job: Job, grants: Sequence[Grant], mpi: bool, now: float
    ) -> list[Runner]:
        gang, spans_hosts = Gang(job), len({grant.host for grant in grants}) > 1
        for number, grant in enumerate(grants):
            runner = self._create(job, grant, now, Rank(number, len(grants), mpi, spans_hosts))
            runner.gang, runner.loaded_job = gang, job.id
            gang.runners.append(runner)
        return gang.runners

    def _take_spare(self, queue: TaskQueue, grants: Sequence[Grant], now: float) -> list[Runner]:
        if queue.job.setups.failed_tries:
            return []  # The next try is to come after a delay.
        for spare in self.spares[queue.job]:
            if spare.request == queue.demand.request and all(
                map(is_same_place, (runner.grant for runner in spare.runners), grants)
            ):
                spare.follows.has_successor = False
                for runner in spare.runners:
                    self._move(runner, RunnerState.PENDING)
                    runner.spare, runner.ready, runner.started = None, None, now
                    runner.held_commands.append(ActivateSpare(runner.id))
                return spare.runners
        return []

    def _make_way(self, runner: Runner, grant: Grant) -> None:
        """Stop the runners that hold what it needs. It goes ahead once they have exited."""
        others = [r for r in self._by_host[grant.host] if r.queue is None and r is not runner]
        held = sum(other.grant.host_bytes for other in others if not other.spare)
        lacks_memory = held > self._ledger.hosts[grant.host].free_bytes
        for other in others:
            if not is_in_the_way(other.grant, grant, lacks_memory):
                continue
            if not other.spare:
                runner.blockers.add(other)
                self.stop(other, kill=False)
            elif not runner.started_ahead_for and not other.spare.follows.queue:
                self.interrupt(other, "another call has taken its place")
        self._launch_if_clear(runner)

    def _launch_if_clear(self, runner: Runner) -> None:
        if not runner.blockers:
            self._launch(runner, RunnerState.BUSY)
            if runner.gang:
                self._advance(runner.gang)

    def _launch(self, runner: Runner, state: RunnerState) -> None:
        self._move(runner, state)
        self._out.for_workers += [(runner.worker, held) for held in runner.held_commands]
        runner.held_commands.clear()
        runner.has_process = True

    def _advance(self, gang: Gang) -> None:
        """The ranks meet when all have made their offers, and begin when all have their GPUs."""
        states = {rank.state for rank in gang.runners}
        may_begin = states == {RunnerState.BUSY}
        if len(gang.offers) < len(gang.runners) or not (may_begin or states == {RunnerState.SPARE}):
            return
        offers = [gang.offers[rank] for rank in gang.runners]
        for rank in gang.runners:
            if not gang.has_met:
                self._send(rank, JoinGroup(rank.id, offers))
            self._load(rank, gang.job)
            if may_begin:
                task = gang.task
                self._send(
                    rank, RunTasks(rank.id, [(task.index, task.attempt, task.payload)], 0, 0)
                )
        gang.has_met, gang.has_begun = True, may_begin
