"""The core alone, with workers that exist only as a queue: its cost per task by cluster size."""

import time
from collections import deque

from charm_gpusched.core import messages as m
from charm_gpusched.core.binding import bind
from charm_gpusched.core.engine import Engine
from charm_gpusched.core.resources import Resources
from charm_gpusched.core.settings import Settings
from support.simulation import surveys

TASKS = 200_000


def microseconds_per_task(hosts):
    """One-second tasks, so nothing is batched: each is an event and a command of its own."""
    cluster, _ = bind(surveys({f"host{n}": 8 for n in range(hosts)}, cores=64), Settings())
    engine = Engine(cluster, Settings(), 0)
    items = range(TASKS), [b""] * TASKS, [1] * TASKS
    events = [
        m.JobOpened(1, m.JobSpec("task")),
        m.Submitted(1, Resources(), *items),
        m.JobClosed(1),
    ]
    running, done, now = deque(), 0, 0.0
    start = time.process_time()
    while events:
        commands = engine.handle(events, now)
        done += sum(len(delivery.indices) for delivery in commands.for_callers)
        for _, command in commands.for_workers:
            if isinstance(command, m.Feed):
                running += ((command.runner, task[0], now + 1) for task in command.tasks)
        events = []
        if running:
            runner, index, now = running.popleft()
            events = [m.Finished(runner, [index], [b""], [now - 1], [now])]
    assert done == TASKS
    return (time.process_time() - start) / TASKS * 1e6
