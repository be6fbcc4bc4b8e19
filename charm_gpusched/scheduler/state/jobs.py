"""The owner of jobs, queues and tasks. Each task ends here, once, and its caller is told."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat

from ...base.model.attempts import Cause, Failure, Place
from ..messages import AbortJob, Commands, DeliverResults, FailTask, JobSpec, TasksSubmitted
from . import batching
from .ledger import RetryHints
from .priority import WaitingJobs
from .states import TaskState, transition, transition_all
from .tasks import Demand, Job, Task, TaskQueue

MAX_WAITING_QUEUES = 32
"""How far past a waiting task the scheduler looks, within a job, for one with other needs."""
EARLY_FAILURES = 8
_MOST_WARNINGS = 20
# Every task needs these, and before Python 3.12 an enum is slow to give its members.
_ASSIGNED, _DONE = TaskState.ASSIGNED, TaskState.DONE


class Jobs:
    def __init__(self, workers: int, out: Commands) -> None:
        self.waiting = WaitingJobs()
        self.revision = 0
        """Goes up with each change that may let a task start."""
        self.ended = 0
        self.counts = dict.fromkeys(
            ("done", "restored", "failed", "cancelled", "retries", "left"), 0
        )
        """Of the whole run's tasks."""
        self.warnings: dict[str, None] = {}
        self._workers = workers
        self._out = out
        self._jobs: dict[int, Job] = {}
        self._working_setups: set[str] = set()

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs.values())

    def __len__(self) -> int:
        return len(self._jobs)

    def get(self, job_id: int) -> Job | None:
        return self._jobs.get(job_id)

    # What callers do.

    def open(self, job_id: int, spec: JobSpec, now: float) -> None:
        job = self._jobs[job_id] = Job(job_id, spec, now)
        self.counts["left"] += job.left
        if spec.warning and len(self.warnings) < _MOST_WARNINGS:
            self.warnings[spec.warning] = None
        self._out.log.append({"event": "job", "job": job_id, "function": spec.function})

    def add(self, job: Job, submitted: TasksSubmitted, now: float) -> None:
        if not submitted.indices:
            return
        self._count_submitted(job, len(submitted.indices))
        demand = Demand(submitted.request)
        overflows = job.overflow or len(job.waiting) >= MAX_WAITING_QUEUES
        queued = job.overflow if overflows else self._queue_for(job, demand, now).tasks
        columns = submitted.payloads, submitted.sizes, repeat(demand), submitted.labels
        for task in map(Task, submitted.indices, *columns):
            job.tasks[task.index] = queued[task.index] = task
        if not overflows:
            self._changed(job)

    def add_restored(self, job: Job, tasks: int) -> None:
        self._count_submitted(job, tasks)
        job.done += tasks
        job.restored += tasks
        self.counts["restored"] += tasks
        self.counts["left"] -= tasks

    def add_failed(self, job: Job, index: int, failure: Failure) -> None:
        self._count_submitted(job, 1)
        self._report_failure(job, index, failure)

    def throttle(self, job: Job, below: int | None) -> None:
        job.starts_below = below
        self._changed(job)

    def close(self, job: Job) -> None:
        job.closed = True
        self._remove_if_over(job)

    # To runners and back.

    def take(self, queue: TaskQueue, count: int, now: float) -> list[Task]:
        """Its first tasks. It must have that many."""
        tasks: list[Task] = []
        while len(tasks) < count:
            tasks.append(queue.tasks.popitem(False)[1])
        transition_all(tasks, _ASSIGNED)
        self._tidy(queue, now)
        return tasks

    def requeue(self, job: Job, tasks: Sequence[Task], now: float) -> None:
        """Put tasks with one demand back at their place in the input order."""
        back = [task for task in tasks if not task.has_ended]
        if not back:
            return
        for task in back:
            transition(task, TaskState.QUEUED)
        queue = self._queue_for(job, back[0].demand, now)
        last = max(task.index for task in back)
        while queue.tasks and queue.first_index < last:
            back.append(queue.tasks.popitem(False)[1])
        for task in sorted(back, key=lambda task: -task.index):
            queue.tasks[task.index] = task
            queue.tasks.move_to_end(task.index, last=False)
        self._changed(job)

    def restart(self, job: Job, task: Task, now: float) -> None:
        """Requeue a task that was interrupted through no fault of its own."""
        task.attempt += 1
        self.requeue(job, [task], now)

    def retry(
        self,
        job: Job,
        task: Task,
        hints: RetryHints,
        now: float,
        charged_to: tuple[str, ...] | None = None,
        suspect_gpu: str | None = None,
    ) -> None:
        """`charged_to` are the devices of a failure that costs a retry."""
        if charged_to is not None:
            task.failed_on += (charged_to,)
        if suspect_gpu:
            task.suspect_gpu = suspect_gpu
            job.cross_checks[suspect_gpu] += 1
        task.demand = task.demand._replace(hints=hints)
        self.counts["retries"] += 1
        self.restart(job, task, now)

    def count_loss(self, task: Task, hints: RetryHints) -> None:
        task.losses += 1
        task.demand = task.demand._replace(hints=hints)

    def count_runner(self, queue: TaskQueue, change: int, now: float) -> None:
        """A runner has joined a queue (1) or left it (-1)."""
        queue.runners += change
        if change < 0:
            queue.unserved_since = now
            if not queue.tasks and not queue.runners:
                del queue.job.queues[queue.demand]

    def count_active(self, job: Job, change: int) -> None:
        job.active += change
        self._changed(job)

    def note_duration(self, job: Job, seconds: float) -> None:
        """Believe a slower time at once and a faster one by halves: large batches are the risk."""
        earlier = job.task_seconds or 0
        job.task_seconds = seconds if seconds > earlier else (earlier + seconds) / 2

    def note_setup_worked(self, job: Job, host: str, is_new_runner: bool) -> None:
        if not job.setups.has_worked and job.spec.setup:
            self._working_setups.add(job.spec.setup)
        job.setups.has_worked = True
        if is_new_runner and job.setups.failed_tries.pop(host, 0):
            self._changed(job)

    def note_setup_failed(self, job: Job, host: str, tries: int, failure: Failure) -> None:
        setups = job.setups
        setups.failed_tries[host] = max(tries, setups.failed_tries.get(host, 0))
        setups.last_failure = failure
        self._changed(job)

    def note_spare_failed(self, job: Job) -> None:
        job.setups.needs_cold_start = True

    def has_setup_worked(self, job: Job) -> bool:
        """In this job, or in an earlier one with the same initializer."""
        return job.setups.has_worked or job.spec.setup in self._working_setups

    def say_once(self, job: Job, topic: str, notice: str) -> None:
        if topic not in job.said:
            job.said.add(topic)
            self._out.notices.append(f"{job.spec.function}: {notice}")

    def ask_for_more(self, job: Job) -> None:
        """Tell the caller of an open job, if it has more runners now, to read further ahead."""
        if not job.closed and (wanted := batching.read_ahead(job, self._workers)) > job.read_ahead:
            job.read_ahead = wanted
            self._out.for_callers.append(DeliverResults(job.id, (), (), None, wanted))

    # How tasks end.

    def finish(
        self,
        job: Job,
        tasks: Sequence[Task],
        values: Sequence[object],
        place: Place,
        wants_receipt: bool,
    ) -> None:
        ended, indices, wanted = [], [], []
        for number, task in enumerate(tasks):
            if task.state is _ASSIGNED:
                ended.append(task)
                indices.append(task.index)
                wanted.append(values[number])
            else:  # The result has crossed a cancellation.
                self._out.unwanted.append(values[number])
        if ended:
            self._end(job, ended, TaskState.DELIVERING if wants_receipt else _DONE)
            if wants_receipt:
                job.delivering.update(zip(indices, ended, strict=True))
            self._count_done(job, len(indices))
            if not job.closed:
                job.read_ahead = batching.read_ahead(job, self._workers)
            delivery = DeliverResults(job.id, indices, wanted, place, job.read_ahead, wants_receipt)
            self._out.for_callers.append(delivery)
            if not job.tasks:
                self._remove_if_over(job)

    def note_received(self, job: Job, indices: Sequence[int]) -> None:
        for index in indices:
            transition(job.delivering.pop(index), TaskState.DONE)
        self._remove_if_over(job)

    def take_back_results(self, job: Job, indices: Sequence[int]) -> list[Task]:
        """These tasks are not done after all. They are to be requeued or failed."""
        tasks = list(map(job.delivering.pop, indices))
        for task in tasks:
            transition(task, TaskState.ASSIGNED)
            task.suspect_gpu = None  # Its success has settled that.
            job.tasks[task.index] = task
        self._count_done(job, -len(tasks))
        return tasks

    def fail(self, job: Job, task: Task, failure: Failure, now: float) -> None:
        """End a task, queued or not, with a failure or a cancellation."""
        if task.state is TaskState.QUEUED and not job.overflow.pop(task.index, None):
            queue = job.queues[task.demand]
            del queue.tasks[task.index]
            self._tidy(queue, now)
        self._end(job, [task], _final_state(failure))
        self._report_failure(job, task.index, failure)

    def abort(self, job: Job, failure: Failure, tell_caller: bool = True) -> None:
        """End all that is left of a job. Those tasks count as cancelled, whatever the cause."""
        if job.id not in self._jobs:
            return
        if tell_caller:
            self._out.for_callers.append(AbortJob(job.id, failure))
        self._count_ended(job, TaskState.CANCELLED, len(job.tasks))
        self._end(job, list(job.tasks.values()), TaskState.CANCELLED)
        job.overflow.clear()
        job.delivering.clear()
        for queue in list(job.waiting.values()):
            queue.tasks.clear()
            self._tidy(queue, job.opened)
        self.close(job)

    def _end(self, job: Job, tasks: Sequence[Task], state: TaskState) -> None:
        transition_all(tasks, state)
        for task in tasks:
            del job.tasks[task.index]
            if task.suspect_gpu:
                job.cross_checks -= Counter([task.suspect_gpu])
                self._changed(job)

    def _report_failure(self, job: Job, index: int, failure: Failure) -> None:
        self._count_ended(job, _final_state(failure), 1)
        job.early_failures += index < EARLY_FAILURES and failure.cause is not Cause.CANCELLED
        self._out.for_callers.append(FailTask(job.id, index, failure))
        self._remove_if_over(job)

    def _count_submitted(self, job: Job, tasks: int) -> None:
        before = job.left
        job.submitted += tasks
        self.counts["left"] += job.left - before

    def _count_done(self, job: Job, tasks: int) -> None:
        job.done += tasks
        self.counts["done"] += tasks
        self.counts["left"] -= tasks

    def _count_ended(self, job: Job, state: TaskState, tasks: int) -> None:
        if state is TaskState.CANCELLED:
            job.cancelled += tasks
        else:
            job.failed += tasks
        self.counts[state.value] += tasks
        self.counts["left"] -= tasks

    def _remove_if_over(self, job: Job) -> None:
        if job.closed and not job.tasks and not job.delivering and job.id in self._jobs:
            del self._jobs[job.id]
            self.counts["left"] -= job.left
            self.ended += 1

    def _queue_for(self, job: Job, demand: Demand, now: float) -> TaskQueue:
        queue = job.queues.get(demand)
        if queue is None:
            queue = job.queues[demand] = TaskQueue(job, demand, now, now)
        job.waiting[demand] = queue
        return queue

    def _tidy(self, queue: TaskQueue, now: float) -> None:
        """After tasks have left it."""
        job = queue.job
        if queue.startable:
            return
        if not queue.tasks:
            del job.waiting[queue.demand]
            if not queue.runners:
                del job.queues[queue.demand]
        while job.overflow and len(job.waiting) < MAX_WAITING_QUEUES:
            index, task = job.overflow.popitem(False)
            self._queue_for(job, task.demand, now).tasks[index] = task
        self._changed(job)

    def _changed(self, job: Job) -> None:
        self.waiting.update(job)
        self.revision += 1


def _final_state(failure: Failure) -> TaskState:
    return TaskState.CANCELLED if failure.cause is Cause.CANCELLED else TaskState.FAILED
