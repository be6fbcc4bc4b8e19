"""Keeps the jobs that want runners in the order in which they get free resources."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from .multimap import MultiMap
from .tasks import Job


class _Position(NamedTuple):
    level: tuple[int, int]
    """The job's priority. The lowest goes first."""
    line: Hashable
    """All that decides whether the job can start a task."""


class WaitingJobs:
    """Orders jobs by nesting, the deepest first, and then by who has the fewest runners.

    Nested jobs go first so that their parents can end, and recursion stays depth first. Jobs that
    ask for the same things form one line, and only its first is offered: if that cannot start,
    none can. So ten thousand waiting calls cost a pass no more than one does.
    """

    def __init__(self) -> None:
        self._levels: dict[tuple[int, int], MultiMap[Hashable, Job]] = {}
        self._positions: dict[Job, _Position] = {}

    def __iter__(self) -> Iterator[Job]:
        """Yield the first job of each line, by priority."""
        for level in sorted(self._levels):
            lines = self._levels[level]
            yield from map(lines.first, lines)

    def __len__(self) -> int:
        return len(self._positions)

    def has_others_than(self, job: Job) -> bool:
        return len(self._positions) > (job in self._positions)

    def update(self, job: Job) -> None:
        old, new = self._positions.get(job), _position_of(job)
        if old == new:
            return
        if old:
            del self._positions[job]
            lines = self._levels[old.level]
            lines.discard(old.line, job)
            lines.move_to_end(old.line)  # The lines of a level take turns.
            if not lines:
                del self._levels[old.level]
        if new:
            self._positions[job] = new
            self._levels.setdefault(new.level, MultiMap()).add(new.line, job)


def _position_of(job: Job) -> _Position | None:
    if not job.wants_runners:
        return None
    needs = (
        job.spec.setup_key,
        frozenset(demand for demand, queue in job.waiting.items() if queue.startable),
        job.avoided_gpus if job.cross_checks else None,
        job.setups.left_out if job.setups.failed_tries else None,
    )
    return _Position((-job.spec.nesting, job.active), needs)
