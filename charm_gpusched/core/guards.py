"""Reacts to what the hosts report, and to the passing of time."""

from .dispatch import Dispatcher
from .messages import GpuObserved, MemoryObserved, Tick
from .outcomes import Outcomes
from .placement import place, why_not_now
from .readings import MemoryReading
from .resources import Resources
from .runners import Runner
from .state import State
from .text import format_size

EVICTION_PAUSE = 0.5
"""Seconds for the readings to show what stopping one task has freed."""
EXPLAIN_BLOCKED_AFTER = 1.0
EXPLAIN_QUEUED_AFTER = 30.0


class Guards:
    def __init__(self, state: State, dispatcher: Dispatcher, outcomes: Outcomes) -> None:
        self._state = state
        self._fleet = state.fleet
        self._dispatcher = dispatcher
        self._outcomes = outcomes

    def on_gpu_observed(self, event: GpuObserved) -> None:
        gpu = self._state.gpus[event.device]
        residents = self._fleet.on_device(event.device)
        state_before, room_before = gpu.state, gpu.room
        gpu.observe(event.reading, pool_is_on_it=bool(residents))
        self._state.needs_pass |= gpu.room > room_before
        if event.reading.fault:
            self._outcomes.quarantine(gpu, event.reading.fault)
        elif gpu.state != state_before:
            self._outcomes.note_gpu_state(gpu)
        # Running tasks finish, but nothing new starts, and the card is left to its other users.
        self._wind_down([r for r in residents if not gpu.admits(bool(r.grant.gpu_bytes))])

    def on_memory_observed(self, event: MemoryObserved) -> None:
        state, host = self._state, self._state.hosts[event.host]
        state.needs_pass |= host.short and not event.reading.short
        host.memory = event.reading
        if not host.short:
            return
        runners = self._fleet.on_host(event.host)
        if len(runners) > 1:
            self._wind_down(runners)
        if not event.reading.critical or state.now - host.last_eviction < EVICTION_PAUSE:
            return
        working = [runner for runner in runners if runner.tasks and runner.isolated]
        alone = len({runner.gang or runner for runner in working}) <= 1
        if not alone and not any(runner.stopping for runner in runners):
            youngest = max(working, key=lambda runner: (runner.since, runner.id))
            host.last_eviction = state.now
            host.crowd_limit = len(working) - 1
            state.crowded.add(event.host)
            state.out.notices.append(_eviction_notice(youngest, event.reading, len(working) - 1))
            self._outcomes.interrupt(youngest, f"{event.host} was short of memory")

    def on_tick(self, _: Tick) -> None:
        state = self._state
        for runner in self._fleet.idle():
            if state.now - runner.since >= state.settings.idle_timeout:
                self._fleet.stop(runner, kill=False)
        self._explain_long_waits()
        state.needs_pass = True  # A wait for GPU memory may have run out.

    def _wind_down(self, runners: list[Runner]) -> None:
        for runner in runners:
            if runner.is_idle:
                self._fleet.stop(runner, kill=False)
            else:
                self._dispatcher.recall(runner)

    def _explain_long_waits(self) -> None:
        state = self._state
        for job in state.jobs.values():
            if job.explained or not job.wants_runners:
                continue
            lane = job.waiting_in_order()[0]
            waited = state.now - lane.unserved_since
            if lane.runners or waited < EXPLAIN_BLOCKED_AFTER:
                continue
            request, wishes = lane.demand.request, self._dispatcher.wishes(lane)
            unusual = request != Resources() and waited >= EXPLAIN_QUEUED_AFTER
            if unusual or not place(state.empty, request, wishes):
                job.explained = True
                reason = why_not_now(state.live, request, wishes)
                state.out.notices.append(f"{job.spec.function}: {reason}.")


def _eviction_notice(runner: Runner, memory: MemoryReading, crowd: int) -> str:
    task = runner.first_task
    assert task is not None
    enough = 1.25 * (memory.largest_runner or memory.limit / crowd)
    return (
        f"{runner.place.host} has only {format_size(max(0, memory.available))} of memory left, so "
        f"task {runner.job}.{task.index} was stopped and will run again, with at most {crowd} at "
        f"once there. To avoid that, declare Resources(memory='{format_size(enough)}')."
    )
