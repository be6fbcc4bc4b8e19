"""The core alone, with workers that exist only as a queue: its cost per task."""

import time
from collections import deque

from charm_gpusched.base.settings.fields import Settings
from charm_gpusched.hosts.binding.bind import bind
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.engine import Engine
from charm_gpusched.scheduler.resources import Resources
from support.simulation import surveys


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


def table():
    rows = [(1, 1, 200_000), (1024, 1, 200_000)]
    rows += [(1, 1000, 1), (1, 10_000, 1), (1, 100_000, 1), (1024, 100_000, 1)]
    yield "| GPUs | Open calls | Tasks in each | The core's time for a task (µs) |"
    yield "| --- | --- | --- | --- |"
    for hosts, calls, tasks in rows:
        figure = microseconds_per_task(hosts, calls, tasks)
        yield f"| {8 * hosts:,} | {calls:,} | {tasks:,} | {figure:.1f} |"
