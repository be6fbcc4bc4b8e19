"""The order in which jobs get free resources."""

from collections.abc import Hashable, Iterator

from .multimap import MultiMap
from .tasks import Job

Level = tuple[int, int]


class WaitingJobs:
    """The jobs that want runners: the most deeply nested first, then those with the fewest.

    Nested jobs go first so that their parents can end, and recursion stays depth first. Jobs that
    ask for the same things form one line, and only its first is offered: if that cannot start,
    none can. So ten thousand waiting calls cost a pass no more than one does.
    """

    def __init__(self) -> None:
        self._levels: dict[Level, MultiMap[Hashable, Job]] = {}
        self._places: dict[Job, tuple[Level, Hashable]] = {}

    def __iter__(self) -> Iterator[Job]:
        """The first job of each line, by priority."""
        for level in sorted(self._levels):
            lines = self._levels[level]
            yield from map(lines.first, lines)

    def __len__(self) -> int:
        return len(self._places)

    def has_others_than(self, job: Job) -> bool:
        return len(self._places) > (job in self._places)

    def update(self, job: Job) -> None:
        """Call when its runners or the kinds of its waiting tasks have changed."""
        old, new = self._places.get(job), _place(job)
        if old == new:
            return
        if old:
            del self._places[job]
            lines = self._levels[old[0]]
            lines.discard(old[1], job)
            lines.move_to_end(old[1])  # The lines of a level take turns.
            if not lines:
                del self._levels[old[0]]
        if new:
            self._places[job] = new
            if new[0] not in self._levels:
                self._levels[new[0]] = MultiMap()
            self._levels[new[0]].add(new[1], job)


def _place(job: Job) -> tuple[Level, Hashable] | None:
    if not job.wants_runners:
        return None
    needs = (
        job.spec.setup,
        frozenset(demand for demand, queue in job.waiting.items() if queue.startable),
        job.avoided_gpus if job.cross_checks else None,
        job.setups.left_out if job.setups.failed_tries else None,
    )
    return (-job.spec.nesting, job.active), needs
