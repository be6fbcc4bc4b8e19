"""Jobs, their tasks, and the queues in which tasks wait."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .ledger import NO_WISHES, Wishes
from .messages import JobSpec
from .resources import Request

if TYPE_CHECKING:
    from .runners import Runner

MAX_WAITING_LANES = 32
"""How far past a waiting task the scheduler looks for one with other needs."""


class Demand(NamedTuple):
    request: Request
    wishes: Wishes = NO_WISHES


@dataclass(eq=False, slots=True)
class Task:
    index: int
    payload: object
    size: int
    demand: Demand
    attempt: int = 0
    runner: Runner | None = None
    failed_on: tuple[tuple[str, ...], ...] = ()
    """The devices of each failure that costs a retry."""


@dataclass(eq=False)
class Lane:
    """The tasks of one job that have the same demand. A runner serves one lane at a time."""

    job: Job
    demand: Demand
    opened: float
    unserved_since: float
    queue: deque[Task] = field(default_factory=deque)
    # Dicts stand in for ordered sets, which keeps every decision reproducible.
    runners: dict[Runner, None] = field(default_factory=dict)
    hungry: dict[Runner, None] = field(default_factory=dict)
    """Runners that would take more tasks."""
    stocked: dict[Runner, None] = field(default_factory=dict)
    """Runners that hold tasks which have not started."""


@dataclass(eq=False)
class Job:
    id: int
    spec: JobSpec
    opened: float
    closed: bool = False
    tasks: dict[int, Task] = field(default_factory=dict)
    """Those that have not ended. A result for any other is dropped."""
    lanes: dict[Demand, Lane] = field(default_factory=dict)
    waiting: dict[Lane, None] = field(default_factory=dict)
    """The lanes whose queue is not empty."""
    overflow: deque[Task] = field(default_factory=deque)
    active: int = 0
    """Runners at work for it, a group counting as one."""
    last_served: int = 0
    task_seconds: float | None = None
    appetite: int = 0
    done: int = 0
    restored: int = 0
    failed: int = 0
    early_failures: int = 0
    explained: bool = False

    @property
    def wants_runners(self) -> bool:
        return bool(self.waiting) and self.active < (self.spec.ncores or self.active + 1)

    def is_live(self, task: Task) -> bool:
        return task.index in self.tasks

    def waiting_in_order(self) -> list[Lane]:
        return sorted(self.waiting, key=lambda lane: lane.queue[0].index)

    def add(self, tasks: Sequence[Task], now: float) -> None:
        """Queue new tasks, which all have one demand."""
        self.tasks.update({task.index: task for task in tasks})
        if self.overflow or len(self.waiting) >= MAX_WAITING_LANES:
            self.overflow.extend(tasks)
        elif tasks:
            self._open(tasks[0].demand, now).queue.extend(tasks)

    def requeue(self, tasks: Sequence[Task], now: float) -> None:
        """Put tasks with one demand back at their place in the input order."""
        back = [task for task in tasks if self.is_live(task)]
        if not back:
            return
        for task in back:
            task.runner = None
        queue = self._open(back[0].demand, now).queue
        last = max(task.index for task in back)
        while queue and queue[0].index < last:
            back.append(queue.popleft())
        queue.extendleft(sorted(back, key=lambda task: -task.index))

    def pop(self, lane: Lane, count: int, now: float) -> list[Task]:
        tasks = [lane.queue.popleft() for _ in range(count)]
        self.tidy(lane, now)
        return tasks

    def withdraw(self, task: Task, now: float) -> None:
        """Take a task out of its queue."""
        if task in self.overflow:
            self.overflow.remove(task)
        else:
            self.lanes[task.demand].queue.remove(task)
            self.tidy(self.lanes[task.demand], now)

    def tidy(self, lane: Lane, now: float) -> None:
        if lane.queue:
            return
        self.waiting.pop(lane, None)
        if not lane.runners:
            self.lanes.pop(lane.demand, None)
        while self.overflow and len(self.waiting) < MAX_WAITING_LANES:
            task = self.overflow.popleft()
            self._open(task.demand, now).queue.append(task)

    def clear(self) -> None:
        """End every task."""
        for lane in self.waiting:
            lane.queue.clear()
        self.tasks.clear()
        self.waiting.clear()
        self.overflow.clear()

    def learn(self, seconds: float) -> None:
        """Believe a slower time at once and a faster one by halves: large batches are the risk."""
        self.task_seconds = max(seconds, ((self.task_seconds or 0) + seconds) / 2)

    def _open(self, demand: Demand, now: float) -> Lane:
        lane = self.lanes.get(demand)
        if lane is None:
            lane = self.lanes[demand] = Lane(self, demand, now, now)
        self.waiting[lane] = None
        return lane
