"""Keeps the jobs that want runners in the order in which they get free resources."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator

from .multimap import MultiMap
from .tasks import Job, TaskQueue

_Level = tuple[int, ...]
_Position = tuple[_Level, Hashable]
"""A job's level, and its line: all that decides whether it can start a task."""


class WaitingJobs:
    """Orders jobs by the `TaskQueue.level` of their next task.

    Jobs that ask for the same things form one line, and only its first is offered: if that cannot
    start, none can. So ten thousand waiting calls cost a pass no more than one does.
    """

    def __init__(self) -> None:
        self._levels: list[_Level] = []
        self._lines: dict[_Level, MultiMap[Hashable, Job]] = {}
        self._positions: dict[Job, _Position] = {}

    def __iter__(self) -> Iterator[Job]:
        """Yield the first job of each line, in order."""
        for level in self._levels:
            lines = self._lines[level]
            yield from map(lines.first, lines)

    def __contains__(self, job: Job) -> bool:
        return job in self._positions

    def __len__(self) -> int:
        return len(self._positions)

    def every(self) -> Iterator[Job]:
        """Yield all jobs that want runners, in no order."""
        return iter(self._positions)

    def has_others_than(self, job: Job) -> bool:
        return len(self._positions) > (job in self._positions)

    def has_any_before(self, queue: TaskQueue) -> bool:
        """Return True if a waiting task takes precedence over this queue's."""
        own = queue.job.waiting
        if own and own[0].demand.priority > queue.demand.priority and own[0].startable:
            return True
        return bool(self._levels) and self._levels[0][:-1] < queue.precedence

    def has_any_after(self, queue: TaskQueue) -> bool:
        own = queue.job.waiting
        if own and own[-1].demand.priority < queue.demand.priority and own[-1].startable:
            return True
        return bool(self._levels) and self._levels[-1][:-1] > queue.precedence

    def update(self, job: Job) -> None:
        old, new = self._positions.get(job), _position_of(job)
        if old == new:
            return
        if old:
            level, line = self._positions.pop(job)
            lines = self._lines[level]
            lines.discard(line, job)
            if line in lines:
                lines.move_to_end(line)  # The lines of a level take turns.
            elif not lines:
                del self._lines[level], self._levels[bisect_left(self._levels, level)]
        if new:
            level, line = self._positions[job] = new
            if level not in self._lines:
                insort(self._levels, level)
                self._lines[level] = MultiMap()
            self._lines[level].add(line, job)


def _position_of(job: Job) -> _Position | None:
    if not job.is_below_ncores or not (queues := job.next_queues()):
        return None
    needs = (
        job.spec.setup_key,
        frozenset([queue.demand for queue in queues]),
        job.avoided_gpus if job.cross_checks else None,
        job.setups.left_out if job.setups.failed_tries else None,
    )
    return queues[0].level, needs
