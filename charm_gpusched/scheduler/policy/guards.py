"""Reacts to what the hosts and callers run short of, and to the passing of time."""

from itertools import islice

from ...base.model.readings import MemoryReading
from ...base.text import format_size, printable
from ..messages import (
    Commands,
    GpuObserved,
    JobThrottled,
    MemoryObserved,
    NoRoomForRunner,
    RunnerExited,
)
from ..placement.dispatch import LOOK_AHEAD, Dispatcher
from ..placement.fitting import place, why_not_now
from ..resources import Request, Resources
from ..state.health import Health
from ..state.jobs import Jobs
from ..state.ledger import Ledgers
from ..state.runner_records import Runner
from ..state.runners import Runners
from ..state.states import RunnerState
from ..state.tasks import Job
from .outcomes import Outcomes

EVICTION_PAUSE = 0.5
"""Seconds for the readings to show what stopping one task has freed."""
EXPLAIN_BLOCKED_AFTER = 1.0
EXPLAIN_QUEUED_AFTER = 30.0


class Guards:
    """It keeps no state: it asks the owners to change theirs."""

    def __init__(
        self,
        jobs: Jobs,
        runners: Runners,
        health: Health,
        ledgers: Ledgers,
        dispatcher: Dispatcher,
        outcomes: Outcomes,
        out: Commands,
    ) -> None:
        self._jobs = jobs
        self._runners = runners
        self._health = health
        self._ledgers = ledgers
        self._dispatcher = dispatcher
        self._outcomes = outcomes
        self._out = out

    def on_gpu_observed(self, event: GpuObserved, now: float) -> None:
        gpu = self._health.gpus[event.device]
        on_gpu = self._runners.on_device(event.device)
        left_meanwhile = gpu.last_exit > now - event.seconds
        self._health.observe_gpu(gpu, event.reading, pool_is_on_it=bool(on_gpu) or left_meanwhile)
        if event.reading.fault:
            self._outcomes.quarantine(gpu, event.reading.fault)
        # Running tasks finish, but nothing new starts, and the card is left to its other users.
        self._stop_feeding([r for r in on_gpu if not gpu.admits(bool(r.grant.gpu_bytes))])

    def on_memory_observed(self, event: MemoryObserved, now: float) -> None:
        self._health.observe_memory(event.host, event.reading)
        if not event.reading.short:
            return
        runners = self._runners.on_host(event.host)
        if len(runners) > 1:
            self._stop_feeding(runners)
        last_eviction = self._health.hosts[event.host].last_eviction
        if not event.reading.critical or now - last_eviction < EVICTION_PAUSE:
            return
        working = [runner for runner in runners if runner.tasks and runner.isolated]
        alone = len({runner.gang or runner for runner in working}) <= 1
        if not alone and not any(runner.state is RunnerState.STOPPING for runner in runners):
            youngest = max(working, key=lambda runner: (runner.since, runner.id))
            self._health.limit_runners(event.host, len(working) - 1, now)
            self._out.notices.append(_eviction_notice(youngest, event.reading, len(working) - 1))
            self._runners.interrupt(youngest, f"{event.host} was short of memory")

    def on_no_room(self, event: NoRoomForRunner, now: float) -> None:
        """The task waits for the host's other runners to make room. With none, it is a failure."""
        runner = self._runners[event.runner]
        host, group = runner.grant.host, runner.group
        others = [r for r in self._runners.on_host(host) if r.isolated and r not in group]
        if others and runner.queue:
            self._health.limit_runners(host, max(1, sum(bool(r.queue) for r in others)), now)
            self._stop_feeding([other for other in others if not other.queue])
            why = printable(event.failure.message)
            notice = f"{host} has no room for more runners, so further tasks wait: {why}"
            self._jobs.say_once(runner.queue.job, "no room", notice)
        self._outcomes.on_exited(
            RunnerExited(runner.id, None, None if others else event.failure), now
        )

    def on_throttled(self, job: Job, event: JobThrottled, _: float) -> None:
        self._jobs.throttle(job, event.below)
        for runner in self._runners.of_job(job) if event.below is not None else ():
            self._runners.recall(runner)

    def stop_idle_runners(self, idle_since: float) -> None:
        for runner in self._runners.idle():
            if runner.since <= idle_since:
                self._runners.stop(runner, kill=False)

    def explain_long_waits(self, now: float) -> None:
        for job in islice(self._jobs.waiting, LOOK_AHEAD):
            queue = job.waiting_in_order()[0]
            waited = now - queue.unserved_since
            if "wait" in job.said or queue.runners or waited < EXPLAIN_BLOCKED_AFTER:
                continue
            request, hints = queue.demand.request, self._dispatcher.hints_for(queue, now)
            unusual = request != Resources() and waited >= EXPLAIN_QUEUED_AFTER
            # Behind other calls like itself, a call is merely queued.
            if (unusual and not self._is_being_served(request)) or not place(
                self._ledgers.when_idle, request, hints
            ):
                reason = why_not_now(self._ledgers.now, request, hints)
                self._jobs.say_once(job, "wait", f"{reason}.")

    def _is_being_served(self, request: Request) -> bool:
        return any(r.queue and r.queue.demand.request == request for r in self._runners)

    def _stop_feeding(self, runners: list[Runner]) -> None:
        for runner in runners:
            if runner.state is RunnerState.IDLE:
                self._runners.stop(runner, kill=False)
            elif runner.state is RunnerState.SPARE:
                self._runners.interrupt(runner, "there was no room for it")
            else:
                self._runners.recall(runner)


def _eviction_notice(runner: Runner, memory: MemoryReading, limit: int) -> str:
    task = runner.first_task
    assert task is not None
    enough = 1.25 * (memory.largest_runner or memory.limit / limit)
    return (
        f"{runner.place.host} has only {format_size(max(0, memory.available))} of memory left, so "
        f"task {runner.loaded_job}.{task.index} was stopped and will run again, with at most "
        f"{limit} at once there. To avoid that, declare Resources(memory='{format_size(enough)}')."
    )
