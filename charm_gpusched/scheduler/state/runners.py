"""Owns the runners and their bookings, and sends every command that goes to a worker."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from ...base.model.attempts import RunnerSpec
from .. import messages as m
from . import batching
from .health import GpuHealth, HostHealth
from .jobs import Jobs
from .ledger import Grant, LiveLedger
from .multimap import MultiMap
from .runner_records import GroupAttempt, Runner
from .states import RunnerState, transition
from .step import EngineStep
from .tasks import Job, Model, Task, TaskQueue


class Runners:
    def __init__(self, ledger: LiveLedger, jobs: Jobs, step: EngineStep) -> None:
        self.resuming: list[Runner] = []
        self.with_backlog: MultiMap[TaskQueue, Runner] = MultiMap()
        """The runners that hold prefetched tasks, and have not been told to give them up."""
        self.by_model: MultiMap[Model, Runner] = MultiMap()
        """The runners that have each model or are about to, without spares and stopped ones."""
        self.idle_by_model: MultiMap[Model, Runner] = MultiMap()
        self.most_at_once = self.initializers = 0
        self.initializer_seconds = 0.0
        self._at_work = 0
        self.spares: MultiMap[Job, Runner] = MultiMap()
        """The spares of each job. A group is listed by its first rank."""
        self.never_started: list[Runner] = []
        """The runners that were stopped before launch, whose exit no worker will report."""
        self._ledger = ledger
        self._jobs = jobs
        self._step = step
        self._ids = count(1)
        self._by_id: dict[int, Runner] = {}
        self._by_host: MultiMap[str, Runner] = MultiMap()
        self._by_job: MultiMap[Job, Runner] = MultiMap()

    def __getitem__(self, runner_id: int) -> Runner:
        return self._by_id[runner_id]

    def __iter__(self) -> Iterator[Runner]:
        return iter(self._by_id.values())

    def get(self, runner_id: int) -> Runner | None:
        return self._by_id.get(runner_id)

    def on_host(self, host: HostHealth) -> list[Runner]:
        return list(self._by_host[host.name])

    def on_gpu(self, gpu: GpuHealth) -> list[Runner]:
        """Return the runners on a GPU, without spares, which hold nothing there."""
        return [r for r in self._by_host[gpu.device.host] if gpu in r.grant.gpus and not r.follows]

    def of_job(self, job: Job) -> list[Runner]:
        return list(self._by_job[job])

    def send(self, runner: Runner, command: m.RunnerCommand) -> None:
        if runner.held_commands:
            runner.held_commands.append(command)
        else:
            self._step.out.for_workers.append((runner.worker, command))

    def move(self, runner: Runner, state: RunnerState) -> None:
        if runner.state is RunnerState.IDLE:
            self.idle_by_model.discard(runner.model, runner)
        elif runner.state is RunnerState.SPARE:
            self.spares.discard(runner.job, runner.ranks[0])
        transition([runner], state)
        if state is RunnerState.IDLE:
            self.idle_by_model.add(runner.model, runner)
        if state in (RunnerState.SPARE, RunnerState.STOPPING, RunnerState.EXITED):
            self.by_model.discard(runner.model, runner)
        else:
            self.by_model.add(runner.model, runner)
        self._step.needs_pass = True

    # A runner starts.

    def create(self, queue: TaskQueue, grant: Grant, spec: RunnerSpec, is_spare: bool) -> Runner:
        """Add a pending runner. Its worker hears of it only from `launch`."""
        if grant.gpus:
            worker = grant.gpus[0].device.pe
        else:
            taken = [runner.worker for runner in self.on_host(grant.host)]
            worker = min(reversed(grant.host.workers), key=taken.count)
        model, now = queue.job.model, self._step.now
        runner = Runner(next(self._ids), worker, grant, spec, queue, model, now, since=now)
        runner.held_commands.append(m.StartRunner(runner.id, spec, is_spare))
        self._by_id[runner.id] = runner
        self._by_host.add(grant.host.name, runner)
        self.by_model.add(model, runner)
        return runner

    def launch(self, runner: Runner) -> None:
        """Send a pending runner's held commands, unless another runner is still in its way."""
        if runner.blockers:
            return
        state = RunnerState.BUSY if runner.queue else RunnerState.IDLE
        self.move(runner, RunnerState.SPARE if runner.follows else state)
        self._step.out.for_workers += [(runner.worker, held) for held in runner.held_commands]
        runner.held_commands.clear()
        runner.has_process = True
        if runner.group:
            self._advance(runner.group)

    def load(self, runner: Runner, at_once: bool = False) -> None:
        job = runner.job
        command = m.LoadJob(runner.id, job.id, job.spec.program, runner.grant.cores, at_once)
        self.send(runner, command)

    def note_loaded(self, runner: Runner, seconds: float) -> None:
        """Note that a runner's initializer has returned, after this many seconds."""
        runner.is_loading, runner.since = False, self._step.now
        runner.model.load_seconds = seconds + (runner.start_up.seconds if runner.start_up else 0)
        self.initializers += seconds > 0
        self.initializer_seconds += seconds

    def add_offer(self, runner: Runner, offer: object) -> None:
        assert runner.group is not None
        runner.group.offers[runner] = offer
        self._advance(runner.group)

    def _advance(self, group: GroupAttempt) -> None:
        """Have the ranks meet once all have made offers, and begin once all have their GPUs."""
        if len(group.offers) < len(group.runners):
            return
        states = {rank.state for rank in group.runners}
        may_begin = states == {RunnerState.BUSY}
        if not may_begin and states != {RunnerState.SPARE}:
            return
        offers = [group.offers[rank] for rank in group.runners]
        for rank in group.runners:
            if not group.has_met:
                self.send(rank, m.JoinGroup(rank.id, offers))
            self.load(rank)
            if may_begin:
                batch = [(group.task.index, group.task.attempt, group.task.payload)]
                self.send(rank, m.RunTasks(rank.id, batch, 0, 0))
        group.has_met, group.has_begun = True, may_begin

    # A runner takes on a queue, and leaves it.

    def attach(self, runner: Runner, queue: TaskQueue, grant: Grant) -> None:
        """Book the grant for a runner, which from now on serves this queue."""
        if runner.job is not queue.job:
            runner.tasks_run_before_job = runner.tasks_run
            runner.start_up = None  # It says nothing of this job's imports.
        runner.queue = runner.last_queue = queue
        runner.grant, runner.turn_began, runner.since = grant, self._step.now, self._step.now
        runner.setup_try = queue.job.setups.failed_tries.get(grant.host.name, 0) + 1
        self._by_job.add(queue.job, runner)
        self._jobs.count_runner(queue, 1)
        self._book(runner, 1)

    def detach(self, runner: Runner) -> None:
        """Take a runner off its queue, if it has one, and free its grant."""
        if queue := runner.queue:
            if runner.state not in (RunnerState.SUSPENDED, RunnerState.RESUMING):
                self._book(runner, -1)
            runner.queue, runner.since = None, self._step.now
            self._by_job.discard(queue.job, runner)
            self._jobs.count_runner(queue, -1)

    def suspend(self, runner: Runner) -> None:
        self.move(runner, RunnerState.SUSPENDED)
        self._book(runner, -1)

    def ask_to_resume(self, runner: Runner) -> None:
        self.move(runner, RunnerState.RESUMING)
        self.resuming.append(runner)

    def resume(self, runner: Runner) -> None:
        self.move(runner, RunnerState.BUSY)
        self.resuming.remove(runner)
        self._book(runner, 1)
        self.send(runner, m.ResumeTask(runner.id))

    def _book(self, runner: Runner, sign: int) -> None:
        """Take (1) or free (-1) a runner's resources. A group counts once against `ncores`."""
        self._ledger.book(runner.grant, sign)
        self._at_work += sign
        self.most_at_once = max(self.most_at_once, self._at_work)
        job = runner.job
        if not runner.group or not any(rank.queue for rank in runner.ranks if rank is not runner):
            job.active += sign
        self._jobs.mark_changed(job)

    # A runner gets tasks, and gives them up.

    def feed(self, runner: Runner, tasks: Iterable[Task]) -> None:
        """Send a runner these tasks, which have been taken from its queue."""
        queue, batch = runner.last_queue, []
        if not runner.tasks:
            runner.since = self._step.now
        for task in tasks:
            runner.tasks[task.index] = task
            batch.append((task.index, task.attempt, task.payload))
        if len(runner.tasks) > 1:
            self.with_backlog.add(queue, runner)
        expected, return_after = queue.job.pace.task_seconds or 0, batching.return_after(queue.job)
        self.send(runner, m.RunTasks(runner.id, batch, expected, return_after))

    def take(self, runner: Runner, indices: Sequence[int]) -> list[Task]:
        """Remove these tasks from a runner, and return them."""
        tasks = list(map(runner.tasks.pop, indices))
        if len(runner.tasks) <= 1:
            self.with_backlog.discard(runner.last_queue, runner)
        return tasks

    def recall(self, runner: Runner) -> None:
        """Ask a runner to return its prefetched tasks, if it has any."""
        if runner in self.with_backlog[runner.last_queue]:
            self.with_backlog.discard(runner.last_queue, runner)
            runner.may_prefetch = False
            self.send(runner, m.RecallTasks(runner.id))

    def evict(self, runner: Runner, indices: Sequence[int]) -> None:
        """Get cancelled tasks out of a runner."""
        if runner.group or not runner.has_begun:
            self.interrupt(runner, "the task was cancelled")
        else:
            self.with_backlog.discard(runner.last_queue, runner)  # It returns all that wait.
            self.send(runner, m.EvictTasks(runner.id, frozenset(indices)))

    # A runner ends.

    def interrupt(self, runner: Runner, reason: str) -> None:
        """Kill a runner and the rest of its group. Its task spends no retry on that."""
        if runner.group and not runner.group.failures:
            runner.group.was_interrupted = True
        for rank in runner.ranks:
            rank.stop_reason = rank.stop_reason or reason
            self.stop(rank)

    def stop(self, runner: Runner, kill: bool = True) -> None:
        state = runner.state
        if state is RunnerState.EXITED or (state is RunnerState.STOPPING and not kill):
            return
        if state is not RunnerState.STOPPING:
            self.move(runner, RunnerState.STOPPING)
            self.with_backlog.discard(runner.last_queue, runner)
            if not runner.has_process:
                self.never_started.append(runner)
        if runner.has_process:
            runner.held_commands.clear()
            self.send(runner, m.StopRunner(runner.id, kill or bool(runner.follows)))

    def remove(self, runner: Runner) -> list[Task]:
        """Forget a runner that has exited, launch those it blocked, and return its tasks."""
        tasks = self.take(runner, list(runner.tasks))
        if runner.state is RunnerState.RESUMING:
            self.resuming.remove(runner)
        self.detach(runner)
        self.move(runner, RunnerState.EXITED)
        if runner.follows:
            self.interrupt(runner, "another rank has gone")
        del self._by_id[runner.id]
        self._by_host.discard(runner.place.host, runner)
        for other in self._by_host[runner.place.host]:
            if other.state is RunnerState.PENDING:
                other.blockers.discard(runner)
                self.launch(other)
        return tasks
