"""How many tasks a runner holds, so that it never waits for one and none waits long in it."""

import math

from .tasks import Job, TaskQueue

HORIZON = 0.04
"""Seconds from which a task is long against a round trip, and is not batched."""
WORK_HELD = 0.1
"""Seconds of short tasks that a runner holds: few refills, and too short for people to see."""
GRAIN = 0.001
"""Seconds of work that are not worth dividing, as each part costs a round trip."""
MAX_DEPTH = 1000
MAX_BYTES = 1 << 20
_LEAST_BY_SIZE = 3
"""Short tasks with large items: one runs, the next is there, and a third is being fetched."""
_BYTES_PER_SECOND = 1e9
"""Roughly, between hosts."""
_NEGLIGIBLE_WAIT = 0.01
"""As a share of a task's time."""


def depth(job: Job, queue: TaskQueue | None = None, is_remote: bool = False) -> int:
    """The tasks that one runner should hold, the running one included.

    `is_remote`: its items come from another host.
    """
    spec = job.spec
    if not spec.isolate:
        return 1  # A task in the PE may wait for the very task behind it.
    if spec.chunksize:
        return min(spec.chunksize, MAX_DEPTH)
    if job.task_seconds is None:
        return 1
    if job.task_seconds > HORIZON:
        # Without prefetching the input order is exact, at the cost of a round trip for each task.
        fetch_seconds = _next_size(queue) / _BYTES_PER_SECOND if is_remote else 0
        return 2 if spec.prefetch or fetch_seconds > _NEGLIGIBLE_WAIT * job.task_seconds else 1
    by_time = math.ceil(WORK_HELD / max(job.task_seconds, 1e-9)) + 1
    by_size = max(MAX_BYTES // max(_next_size(queue), 1), _LEAST_BY_SIZE)
    return max(2, min(by_time, by_size, MAX_DEPTH, 4 * job.done))


def _next_size(queue: TaskQueue | None) -> int:
    return queue.tasks[queue.first_index].size if queue and queue.tasks else 1


def fair_part(queue: TaskQueue) -> int:
    """The most that one runner may take. Parts shrink, so that a job's runners end together."""
    job, part = queue.job, -(-len(queue.tasks) // queue.runners)
    if job.closed or job.task_seconds is None:
        return part
    return max(part, int(GRAIN / max(job.task_seconds, 1e-9)))


def return_after(job: Job) -> float:
    """Seconds that a task may run before those prefetched behind it go back to the queue."""
    return 2 * (job.task_seconds or 0) + HORIZON / 2


def read_ahead(job: Job, workers: int) -> int:
    """How many unfinished tasks keep a job's runners busy. It starts small, like TCP's window."""
    width = max(job.active, workers) + 1
    return min(2 * width * (depth(job) + 1), 4 * width + job.done)
