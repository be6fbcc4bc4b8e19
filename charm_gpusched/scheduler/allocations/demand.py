"""Works out how many more SLURM jobs the waiting tasks could use."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from math import ceil, inf

from ...base.model.cluster import Host
from ..placement.dispatch import attainable_hints
from ..placement.fitting import count_places, place, why_never
from ..resources import Request
from ..state.ledger import LiveLedger
from ..state.scheduler_state import SchedulerState
from ..state.tasks import Job, TaskQueue

_MOST_PROCESSES = 256
"""How far the processes that one job holds are counted. Tiny shares would take long."""
_MOST_QUEUES = 1000


class Shapes:
    """What the jobs so far have held. The same options may bring different nodes each time."""

    def __init__(self) -> None:
        self._hosts: dict[object, Sequence[Host]] = {}
        self.tasks_per_job = functools.lru_cache(_MOST_QUEUES)(self._tasks_per_job)

    def __bool__(self) -> bool:
        return bool(self._hosts)

    def add(self, hosts: Sequence[Host]) -> None:
        shape = tuple(
            (host.cpus, host.memory >> 30, *(d.gpu and d.gpu.memory for d in host.devices))
            for host in hosts
        )
        self._hosts[shape] = hosts
        self.tasks_per_job.cache_clear()

    def why_never(self, request: Request) -> str | None:
        """Explain why the job with the most GPUs could not run a request."""
        largest = max(self._hosts.values(), key=lambda hosts: sum(len(h.devices) for h in hosts))
        return why_never(LiveLedger.of(largest), request)

    def _tasks_per_job(self, request: Request) -> int:
        most = ceil(_MOST_PROCESSES / len(request.bundles))
        return max((count_places(each, request, most) for each in self._hosts.values()), default=1)


def jobs_wanted(state: SchedulerState, shapes: Shapes, enough: int) -> int:
    """Return how many new jobs the tasks would fill that could start, but have no place."""
    wanted, counted = 0.0, Counter[Job]()
    has_place = functools.cache(functools.partial(place, state.ledger))
    for queue, tasks in islice(_waiting(state), _MOST_QUEUES):
        job, request = queue.job, queue.demand.request
        per_job = shapes.tasks_per_job(request)
        if per_job and not has_place(request, attainable_hints(state, queue)):
            room = (job.spec.ncores or inf) - job.active - counted[job]
            counted[job] += (tasks := int(max(0, min(tasks, room))))
            if (wanted := wanted + tasks / per_job) >= enough:
                return enough
    return ceil(wanted - 1e-9)


def _waiting(state: SchedulerState) -> Iterator[tuple[TaskQueue, int]]:
    """Yield queues with the number of their tasks that wait, in the queue or inside a runner."""
    for job in state.jobs.waiting.every():
        yield from ((queue, queue.startable) for queue in job.next_queues())
    backlog = state.runners.with_backlog
    for queue in backlog:
        yield queue, sum(len(runner.tasks) - 1 for runner in backlog[queue])
