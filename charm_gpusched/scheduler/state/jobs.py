"""Owns the jobs, their queues and their tasks. Each task ends here once, and its caller is told."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, repeat
from operator import attrgetter

from ...base.model.attempts import Cause, Failure, Place
from ..messages import AbortJob, DeliverResults, FailTask, JobSpec, TasksSubmitted
from . import batching
from .health import Health, Term
from .priority import WaitingJobs
from .states import TaskState, transition
from .step import EngineStep
from .tasks import MAX_WAITING_QUEUES, Demand, Job, Model, Task, TaskCounts, TaskQueue

EARLY_FAILURES = 8
"""The number of first tasks that must all fail for a job with `stop_early` to be cancelled."""
_POSITION = attrgetter("position")


class Jobs:
    def __init__(self, health: Health, step: EngineStep) -> None:
        self.waiting = WaitingJobs()
        self.counts = TaskCounts()
        """The counts of the whole run."""
        self._models: defaultdict[str, Model] = defaultdict(Model)
        self._health = health
        self._step = step
        self._jobs: dict[int, Job] = {}

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs.values())

    def __len__(self) -> int:
        return len(self._jobs)

    def get(self, job_id: int) -> Job | None:
        return self._jobs.get(job_id)

    def mark_changed(self, job: Job) -> None:
        """Move the job to its place in line. Call this when its runners or needs have changed."""
        self.waiting.update(job)
        self._step.needs_pass = True

    def count(self, job: Job, kind: str, number: int) -> None:
        job.counts[kind] += number
        self.counts[kind] += number

    def say_once(self, job: Job, topic: str, notice: str) -> None:
        if topic not in job.said:
            job.said.add(topic)
            self._step.say(f"{job.spec.function_name}: {notice}")

    # Tasks come from the caller.

    def open(self, job_id: int, spec: JobSpec) -> None:
        model = self._models[spec.setup_key]
        job = self._jobs[job_id] = Job(job_id, spec, model, self._step.now, spec.total or 0)
        model.jobs[job] = None
        self.count(job, "expected", job.unsubmitted)
        self._step.log("job", job=job_id, function=spec.function_name)

    def add(self, job: Job, submitted: TasksSubmitted) -> None:
        if not submitted.indices:
            return
        self._count_submitted(job, len(submitted.indices))
        demand = Demand(submitted.request, priority=submitted.priority)
        queue = self._queue_for(job, demand)
        columns = submitted.payloads, submitted.sizes, repeat(demand), submitted.labels
        for task in map(Task, submitted.indices, *columns):
            job.tasks[task.index] = queue.tasks[task.index] = task
        self._reorder(queue)
        self.mark_changed(job)

    def expect(self, job: Job, tasks: int) -> None:
        job.guessed_total = tasks

    def add_restored(self, job: Job, number: int) -> None:
        self._count_submitted(job, number)
        self.count(job, "restored", number)

    def add_failed(self, job: Job, index: int, failure: Failure) -> None:
        self._count_submitted(job, 1)
        self._report_failure(job, index, failure)

    def close(self, job: Job) -> None:
        job.closed = True
        self._remove_if_over(job)

    def ask_for_more(self, job: Job) -> None:
        """Tell the caller of an open job to read further ahead, if the job now has more runners."""
        wanted = 0 if job.closed else batching.read_ahead(job, len(self._health.gpus))
        if wanted > job.read_ahead:
            job.read_ahead = wanted
            self._step.out.for_callers.append(DeliverResults(job.id, (), (), None, wanted))

    # Tasks go to runners, and come back.

    def take(self, queue: TaskQueue, number: int) -> list[Task]:
        """Remove the first tasks from a queue, which must have that many, for a runner."""
        tasks = [queue.tasks.popitem(last=False)[1] for _ in range(number)]
        transition(tasks, TaskState.ASSIGNED)
        self._reorder(queue)
        if not queue.startable or len(queue.job.waiting) > MAX_WAITING_QUEUES:
            self.mark_changed(queue.job)
        return tasks

    def requeue(self, job: Job, tasks: Sequence[Task]) -> None:
        """Put tasks back at their place in the input order, unless they were cancelled."""
        back = [task for task in tasks if not task.has_ended]
        transition(back, TaskState.QUEUED)
        for demand, alike in groupby(back, attrgetter("demand")):
            self._enqueue(self._queue_for(job, demand), list(alike))

    def set_demand(self, job: Job, task: Task, demand: Demand) -> None:
        """Change a task's demand. One that a runner holds takes its new place if it returns."""
        if is_queued := task.state is TaskState.QUEUED:
            self._dequeue(job, task)
        task.demand = demand
        if is_queued:
            self._enqueue(self._queue_for(job, task.demand), [task])

    def restart(self, job: Job, task: Task) -> None:
        """Requeue a task that has begun, for its next attempt."""
        task.attempt += 1
        task.step = task.metrics = None
        self.requeue(job, [task])

    def count_runner(self, queue: TaskQueue, change: int) -> None:
        """Note that a runner has joined a queue (1) or left it (-1)."""
        queue.runners += change
        queue.job.queues[queue.demand] = queue  # The runner may have taken its last task.
        if change < 0:
            queue.unserved_since = self._step.now
            if not queue.tasks and not queue.runners:
                del queue.job.queues[queue.demand]

    # Tasks end.

    def finish(
        self, job: Job, results: Iterable[tuple[Task, object]], place: Place, keeper: Term | None
    ) -> None:
        """Deliver each task's result to the caller, which must fetch those that have a `keeper`."""
        tasks, values = [], []
        for task, value in results:
            if task.index in job.tasks:
                tasks.append(task)
                values.append(value)
            else:  # The result has crossed a cancellation.
                self._step.out.unwanted.append(value)
        if not tasks:
            return
        indices, wants_receipt = [task.index for task in tasks], keeper is not None
        self._end(job, tasks, TaskState.DELIVERING if wants_receipt else TaskState.DONE)
        for task in tasks if wants_receipt else ():
            job.delivering[task.index], task.keeper = task, keeper
        self.count(job, "done", len(tasks))
        if not job.closed:
            job.read_ahead = batching.read_ahead(job, len(self._health.gpus))
        delivery = DeliverResults(job.id, indices, values, place, job.read_ahead, wants_receipt)
        self._step.out.for_callers.append(delivery)
        self._remove_if_over(job)

    def confirm_delivery(self, job: Job, indices: Sequence[int]) -> None:
        transition(map(job.delivering.pop, indices), TaskState.DONE)
        self._remove_if_over(job)

    def undo_delivery(self, job: Job, indices: Sequence[int]) -> list[Task]:
        """Return the tasks whose results were lost. Each must then be restarted or failed."""
        tasks = list(map(job.delivering.pop, indices))
        transition(tasks, TaskState.ASSIGNED)
        for task in tasks:
            task.suspect_gpu = None  # Its success has already settled whose fault it was.
            job.tasks[task.index] = task
        self.count(job, "done", -len(tasks))
        return tasks

    def fail(self, job: Job, task: Task, failure: Failure) -> None:
        """End a task, queued or not, with a failure or a cancellation."""
        if task.state is TaskState.QUEUED:
            self._dequeue(job, task)
        self._end(job, [task], _final_state(failure))
        self._report_failure(job, task.index, failure)

    def abort(self, job: Job, failure: Failure, tell_caller: bool = True) -> None:
        """End all unfinished tasks of a job. They count as cancelled, whatever the cause."""
        if tell_caller:
            self._step.out.for_callers.append(AbortJob(job.id, failure))
            self._log_ending(job, None, "cancelled", failure)
        self.count(job, "cancelled", len(job.tasks))
        self._end(job, list(job.tasks.values()), TaskState.CANCELLED)
        job.delivering.clear()
        for queue in job.waiting[::-1]:
            queue.tasks.clear()
            self._reorder(queue)
        self.mark_changed(job)
        self.close(job)

    def _end(self, job: Job, tasks: Sequence[Task], state: TaskState) -> None:
        transition(tasks, state)
        for task in tasks:
            del job.tasks[task.index]
            if task.suspect_gpu:
                job.cross_checks -= Counter([task.suspect_gpu])
                self.mark_changed(job)

    def _report_failure(self, job: Job, index: int, failure: Failure) -> None:
        self.count(job, _final_state(failure).value, 1)
        job.early_failures += index < EARLY_FAILURES and failure.cause is not Cause.CANCELLED
        self._step.out.for_callers.append(FailTask(job.id, index, failure))
        self._log_ending(job, index, _final_state(failure).value, failure)
        self._remove_if_over(job)

    def _log_ending(self, job: Job, index: int | None, outcome: str, failure: Failure) -> None:
        why = {"message": failure.message, "exit_status": failure.exit_status}
        self._step.log("ended", job=job.id, index=index, outcome=outcome, **why)

    def _count_submitted(self, job: Job, number: int) -> None:
        announced = min(number, job.unsubmitted)
        job.unsubmitted -= announced
        self.count(job, "expected", number - announced)

    def _remove_if_over(self, job: Job) -> None:
        if job.closed and not job.tasks and not job.delivering and job.id in self._jobs:
            del self._jobs[job.id], job.model.jobs[job]
            self.count(job, "expected", -job.unsubmitted)
            self._health.lift_runner_limits()  # The next call's tasks may need less memory.
            self._step.needs_pass = True  # Its model's idle runners may have been kept for it.

    def _queue_for(self, job: Job, demand: Demand) -> TaskQueue:
        queue = job.queues.get(demand)
        if queue is None:
            queue = job.queues[demand] = TaskQueue(job, demand, self._step.now, self._step.now)
        return queue

    def _enqueue(self, queue: TaskQueue, tasks: list[Task]) -> None:
        last = max(task.index for task in tasks)
        while queue.tasks and queue.first_index < last:
            tasks.append(queue.tasks.popitem(last=False)[1])
        for task in sorted(tasks, key=lambda task: -task.index):
            queue.tasks[task.index] = task
            queue.tasks.move_to_end(task.index, last=False)
        self._reorder(queue)
        self.mark_changed(queue.job)

    def _dequeue(self, job: Job, task: Task) -> None:
        queue = job.queues[task.demand]
        del queue.tasks[task.index]
        self._reorder(queue)
        self.mark_changed(job)

    def _reorder(self, queue: TaskQueue) -> None:
        """Move a queue whose tasks have changed to its place in its job, or drop it if empty."""
        waiting = queue.job.waiting
        if queue.position:
            del waiting[bisect_left(waiting, queue.position, key=_POSITION)]
        queue.position = (-queue.demand.priority, queue.first_index) if queue.tasks else None
        if queue.position:
            insort(waiting, queue, key=_POSITION)
        elif not queue.runners:
            del queue.job.queues[queue.demand]


def _final_state(failure: Failure) -> TaskState:
    return TaskState.CANCELLED if failure.cause is Cause.CANCELLED else TaskState.FAILED
