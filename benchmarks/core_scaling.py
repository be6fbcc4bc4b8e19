"""The core alone, with workers that exist only as a queue: its cost per task."""

import heapq
import time
from collections import deque
from itertools import count
from statistics import mean

from charm_gpusched.base.model.slurm_jobs import SlurmEnd, SlurmEnded, SlurmGranted, SlurmQueued
from charm_gpusched.base.settings.fields import Settings
from charm_gpusched.hosts.binding.bind import bind
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.engine import Engine
from charm_gpusched.scheduler.resources import Resources
from support.simulation import surveys
from support.slurm_simulation import LOGIN_NODE, hosts_of_job

TASK_SECONDS, ROUND_TRIP, QUEUE_SECONDS, TIME_LIMIT = 2, 0.002, 1, 300


def microseconds_per_task(hosts, calls=1, tasks_per_call=200_000):
    """One-second tasks, so nothing is batched: each is an event and a command of its own."""
    cluster, _ = bind(surveys({f"host{n}": 8 for n in range(hosts)}, cores=64), Settings())
    engine = Engine(cluster, Settings(), 0)
    indices = range(tasks_per_call)
    items = indices, [b""] * tasks_per_call, [1] * tasks_per_call, indices
    spec, events = m.JobSpec(function_name="task"), []
    for job in range(calls):
        events += (
            m.JobOpened(job, spec),
            m.TasksSubmitted(job, Resources(), *items),
            m.JobClosed(job),
        )
    running, done, now = deque(), 0, 0.0
    start = time.process_time()
    while events:
        commands = engine.handle(events, now)
        done += sum(len(delivery.indices) for delivery in commands.for_callers)
        for _, command in commands.for_workers:
            if isinstance(command, m.RunTasks):
                running += ((command.runner, task[0], now + 1) for task in command.tasks)
        events = []
        if running:
            runner, index, now = running.popleft()
            events = [m.TasksFinished(runner, [index], [b""], [now - 1], [now])]
    assert done == calls * tasks_per_call
    return (time.process_time() - start) / done * 1e6


class Sweep:
    """A call of 2 s tasks in one-GPU jobs of five minutes, which lasts for about two such jobs."""

    def __init__(self, allocations):
        self.engine = Engine(LOGIN_NODE, Settings(), 0, allocations)
        self.tasks = allocations * TIME_LIMIT
        self.now = self.granted_seconds = self.most_jobs = self.done = 0
        self.agenda, self.order, self.started, self.living = [], count(), {}, set()
        self.task_costs, self.tick_costs, self.status_costs = [], [], []

    def run(self):
        items = range(self.tasks), [b""] * self.tasks, [1] * self.tasks, range(self.tasks)
        opened = m.JobOpened(0, m.JobSpec(function_name="task"))
        self.tell(opened, m.TasksSubmitted(0, Resources(), *items), m.JobClosed(0))
        self.later(0, self.tick)
        while self.done < self.tasks:
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            action(*arguments)
        self.granted_seconds += sum(self.now - start for start in self.started.values())

    def later(self, seconds, action, *arguments):
        heapq.heappush(self.agenda, (self.now + seconds, next(self.order), action, arguments))

    def tell(self, *events):
        """Carry out what follows from these events, and return the time that the core took."""
        start = time.process_time()
        commands = self.engine.handle(events, self.now)
        cost = time.process_time() - start
        self.done += sum(len(delivery.indices) for delivery in commands.for_callers)
        for pe, command in commands.for_workers:
            if isinstance(command, m.RunTasks):
                ((index, _, _),) = command.tasks
                self.later(TASK_SECONDS + ROUND_TRIP, self.finish, pe // 100, command.runner, index)
            elif isinstance(command, m.StopRunner):
                self.later(ROUND_TRIP, self.tell, m.RunnerExited(command.runner))
        for command in commands.for_slurm:
            if isinstance(command, m.RequestAllocation):
                self.later(0, self.queue, command.allocation)
            else:
                self.later(ROUND_TRIP, self.end, command.allocation, SlurmEnd.RELEASED)
        return cost

    def tick(self):
        self.later(0.25, self.tick)
        cost = self.tell(m.Tick())
        self.most_jobs = max(self.most_jobs, len(self.started))
        if len(self.started) == self.most_jobs and self.now % 2 == 0:
            start = time.process_time()
            self.engine.status(self.now)
            self.status_costs.append(time.process_time() - start)
            self.tick_costs.append(cost)

    def queue(self, number):
        self.living.add(number)
        self.tell(m.AllocationNews(number, SlurmQueued(str(number), "")))
        self.later(QUEUE_SECONDS, self.start, number)

    def start(self, number):
        if number in self.living:
            self.started[number] = self.now
            granted = m.AllocationNews(number, SlurmGranted(str(number), TIME_LIMIT))
            joined = m.HostsJoined(number, hosts_of_job(number, {"a": 1}, Settings(), 100 * number))
            self.tell(granted, joined, m.AllocationStarted(number))
            self.later(TIME_LIMIT, self.end, number, SlurmEnd.TIME_LIMIT)

    def finish(self, number, runner, index):
        if number in self.living:
            event = m.TasksFinished(runner, [index], [b""], [self.now - TASK_SECONDS], [self.now])
            self.task_costs.append(self.tell(event))

    def end(self, number, how):
        if number in self.living:
            self.living.remove(number)
            self.granted_seconds += self.now - self.started.pop(number, self.now)
            self.tell(m.AllocationNews(number, SlurmEnded(how, "")))


def allocations_table():
    yield "| Jobs at once | Busy share of granted GPUs | A task (µs) | A tick (ms) | Status (ms) |"
    yield "| --- | --- | --- | --- | --- |"
    for allocations in 16, 500:
        sweep = Sweep(allocations)
        sweep.run()
        share = sweep.tasks * TASK_SECONDS / sweep.granted_seconds
        tick, status = (1e3 * mean(costs[-50:]) for costs in (sweep.tick_costs, sweep.status_costs))
        task = 1e6 * mean(sweep.task_costs)
        yield f"| {sweep.most_jobs} | {share:.1%} | {task:.1f} | {tick:.2f} | {status:.2f} |"


def table():
    rows = [(1, 1, 200_000), (1024, 1, 200_000)]
    rows += [(1, 1000, 1), (1, 10_000, 1), (1, 100_000, 1), (1024, 100_000, 1)]
    yield "| GPUs | Open calls | Tasks in each | The core's time for a task (µs) |"
    yield "| --- | --- | --- | --- |"
    for hosts, calls, tasks in rows:
        figure = microseconds_per_task(hosts, calls, tasks)
        yield f"| {8 * hosts:,} | {calls:,} | {tasks:,} | {figure:.1f} |"
    yield ""
    yield from allocations_table()
