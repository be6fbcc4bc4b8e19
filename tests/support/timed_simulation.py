"""The simulation with a clock, in which loads and tasks take time and one call can feed another."""

import heapq
from collections import Counter
from itertools import count

from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.resources import Resources

from .simulation import Simulation

TICK = 0.25
WINDOW = 20
"""The unfinished tasks that a pretend `imap` keeps with the scheduler."""


class TimedSimulation(Simulation):
    def __init__(self, layout, load_seconds=3, **machine):
        super().__init__(layout, **machine)
        self.start_up["seconds"] = 0
        self.load_seconds = load_seconds
        self.loads = Counter()
        """The initializers that have begun, by model."""
        self.spans = []
        """(job, start, end) of each task."""
        self._seconds, self._feeds, self._done = {}, {}, Counter()
        self._agenda, self._order = [], count()
        self._free_at, self._working = {}, set()

    def map(self, model, tasks, seconds, request=None, **spec):
        """`seconds` is what each task takes, or a function that draws that."""
        job = self.submit(tasks, request, setup_key=model, **spec)
        self._seconds[job] = seconds
        return job

    def pipeline(self, tasks, request=None, **seconds_by_model):
        """Open an `imap` for each model, each fed by the one before, and wait for the last."""
        source, request = None, request or Resources()
        for model, seconds in seconds_by_model.items():
            job = self.open(setup_key=model, total=None if source else tasks, prefetch=True)
            self._seconds[job], self._feeds[job], source = seconds, (source, tasks, request), job
            self.tell(m.StageOpened(job, request), m.TasksExpected(job, tasks))
            self._feed()
        self.tell(m.StageAwaited())
        return job

    def play(self, until=None):
        """Let time pass until all tasks have ended, or until that time. Return the time."""
        next_tick = self.now + TICK
        while self._schedule() or len(self.outcomes) < len(self.requests) or self.open_jobs:
            assert self.now < 100_000, "tasks were left waiting"
            if until is not None and self.now >= until:
                break
            if self._agenda and self._agenda[0][0] <= next_tick:
                self.now, _, runner, action = heapq.heappop(self._agenda)
                if runner is None or runner in self.processes:
                    action()
            else:
                self.now, next_tick = next_tick, next_tick + TICK
                self.tell(m.Tick())
        return self.now

    def busy_share(self, since):
        """The part of the GPUs' time from then on that went into tasks."""
        busy = sum(max(0, end - max(start, since)) for _, start, end in self.spans)
        return busy / len(self.cluster.devices) / (self.spans[-1][2] - since)

    def first_result(self, job):
        return min(end for owner, _, end in self.spans if owner == job)

    def _initialize(self, runner):
        self.loads[self.specs[self.processes[runner].job].setup_key] += 1
        self._free_at[runner] = loaded = self.now + self.load_seconds
        event = m.RunnerLoaded(runner, self.load_seconds)
        self._at(loaded, runner, lambda: self._report(runner, event))

    def _schedule(self):
        """Deliver all messages, and put the ends of the tasks that have begun on the agenda."""
        self.settle()
        self._feed()
        self.settle()
        self._working &= self.processes.keys()
        for runner, process in self.busy().items():
            if runner not in self._working:
                seconds = self._seconds[process.job]
                self._begin_task(runner, process.job, seconds() if callable(seconds) else seconds)
        return bool(self._working)

    def _begin_task(self, runner, job, seconds):
        def end():
            self._working.remove(runner)
            self._done[job] += 1
            self.spans.append((job, start, self.now))
            self.finish(runner, seconds)

        start = max(self.now, self._free_at[runner])
        self._working.add(runner)
        self._at(start + seconds, runner, end)

    def _feed(self):
        for job, (source, tasks, request) in self._feeds.items():
            ready = min(self._done[source] if source else tasks, self._done[job] + WINDOW)
            if ready > self._sizes[job]:
                self.add(job, ready - self._sizes[job], request)
                if ready == tasks:
                    self.close(job)

    def _at(self, time, runner, action):
        heapq.heappush(self._agenda, (time, next(self._order), runner, action))
