"""Decides how many tasks a runner holds, so that it never waits and no task waits long in it."""

import math

from .tasks import Job, TaskQueue

LONG_TASK_SECONDS = 0.04
"""Seconds from which a task is long compared with a round trip, and is not batched."""
LOADS_PER_TURN = 5
"""Models that must take turns on a GPU keep it for this many times as long as their load took."""
_MAX_BYTES = 1 << 20
"""Bytes of items that a runner holds."""
_SECONDS_HELD = 0.1
"""Seconds of short tasks that a runner holds: few refills, and too short for people to notice."""
_MAX_DEPTH = 1000
_MOST_TASKS_PER_TURN = 10_000
_LEAST_LARGE_ITEMS = 3
"""With large items and short tasks, one runs, the next is there, and a third is being fetched."""


def depth(job: Job, item_bytes: int = 1) -> int:
    """Return how many tasks a runner should hold, with the running one."""
    spec, seconds = job.spec, job.pace.task_seconds
    if not spec.isolate:
        return 1  # A task in the PE may wait for the very task behind it.
    if spec.chunksize:
        return min(spec.chunksize, _MAX_DEPTH)
    if seconds is None:
        return 1
    if seconds > LONG_TASK_SECONDS:
        # Without prefetching the input order is exact, at the cost of a round trip for each task.
        return 2 if spec.prefetch else 1
    by_time = math.ceil(_SECONDS_HELD / max(seconds, 1e-9)) + 1
    by_size = max(_MAX_BYTES // max(item_bytes, 1), _LEAST_LARGE_ITEMS)
    return max(2, min(by_time, by_size, _MAX_DEPTH, 4 * job.counts.succeeded))


def fair_part(queue: TaskQueue) -> int:
    """Return the most tasks that one runner may take, so that a job's runners end together."""
    return math.ceil(len(queue.tasks) / queue.runners)


def return_after(job: Job) -> float:
    """Return the seconds that a task may run before those behind it go back to the queue."""
    return 2 * (job.pace.task_seconds or 0) + LONG_TASK_SECONDS / 2


def read_ahead(job: Job, workers: int) -> int:
    """Return how many unfinished tasks keep a job's runners busy. It grows like TCP's window."""
    width = max(job.active, workers) + 1
    usual = min(2 * width * (depth(job) + 1), 4 * width + job.counts.succeeded)
    takes_turns = job.model.displaced_at >= job.opened
    if takes_turns and job.model.load_seconds and job.pace.mean_seconds:
        per_turn = LOADS_PER_TURN * job.model.load_seconds / job.pace.mean_seconds
        return max(usual, int(min(per_turn, _MOST_TASKS_PER_TURN)))
    return usual
