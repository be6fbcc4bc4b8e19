"""The runners of the whole run: starting, reusing and stopping them.

A runner that works holds a grant in the ledger. An idle one holds none, but its process may
still hold memory, so a new runner starts only when those in its way have really gone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from .health import LOCKING_POLICIES
from .jobs import Lane, Task
from .ledger import Grant, Ledger
from .messages import (
    Assign,
    Commands,
    Failure,
    Place,
    Rank,
    RunnerCommand,
    RunnerSpec,
    Start,
    Stop,
)
from .resources import WHOLE


@dataclass(eq=False)
class Runner:
    id: int
    pe: int
    grant: Grant
    place: Place
    setup: str
    isolated: bool
    started: float
    lane: Lane | None = None
    """None while it is idle."""
    job: int | None = None
    """Whose program it has."""
    tasks: dict[int, Task] = field(default_factory=dict)
    """By index, in the order in which they run."""
    gang: Gang | None = None
    since: float = 0
    """When its first task began, or it fell idle."""
    turn_began: float = 0
    tasks_run: int = 0
    warm_up_seconds: float = 0
    held_up: bool = True
    """Set while more tasks would only wait: until it has proved itself by ending one."""
    suspended: bool = False
    stopping: bool = False
    stopped_because: str = ""
    retiring: bool = False
    """To be stopped once it has no task."""
    blockers: set[Runner] = field(default_factory=set)
    unsent: list[RunnerCommand] = field(default_factory=list)

    @property
    def first_task(self) -> Task | None:
        return next(iter(self.tasks.values()), None)

    @property
    def is_idle(self) -> bool:
        return self.lane is None and not self.stopping

    @property
    def leads(self) -> bool:
        """A group has several runners for one task; this is true of one of them."""
        return self.gang is None or self is self.gang.runners[0]


@dataclass(eq=False)
class Gang:
    """One attempt of a placement group."""

    task: Task
    runners: list[Runner] = field(default_factory=list)
    offers: dict[Runner, object] = field(default_factory=dict)
    results: dict[Runner, object] = field(default_factory=dict)
    failures: dict[Runner, Failure] = field(default_factory=dict)
    interrupted: bool = False


class Fleet:
    def __init__(self, ledger: Ledger, out: Commands) -> None:
        self.out = out
        self.runners: dict[int, Runner] = {}
        self.stillborn: list[Runner] = []
        """Stopped before they were started, so no worker will report their exit."""
        self._ledger = ledger
        self._ids = count(1)
        self._by_host: defaultdict[str, dict[Runner, None]] = defaultdict(dict)
        self._idle_by_setup: defaultdict[str, dict[Runner, None]] = defaultdict(dict)

    def on_host(self, host: str) -> list[Runner]:
        return list(self._by_host[host])

    def on_device(self, device: str) -> list[Runner]:
        host = self._ledger.cards[device].device.host
        return [runner for runner in self._by_host[host] if device in runner.place.devices]

    def idle(self) -> list[Runner]:
        return [runner for runners in self._idle_by_setup.values() for runner in runners]

    def warm(self, setup: str) -> Iterator[Runner]:
        """A few idle runners that have run this initializer, the most recently used first."""
        return islice(reversed(self._idle_by_setup.get(setup, {})), 8)

    def hire(self, lane: Lane, grant: Grant, now: float, rank: Rank | None = None) -> Runner:
        """Book the grant and put a runner on the lane: a warm one if it suits, else a new one."""
        self.book(grant)
        neighbours = self.on_host(grant.host)
        reusable = rank is None and not lane.demand.wishes.fresh_runner
        runner = next((r for r in neighbours if reusable and _suits(r, lane, grant)), None)
        if runner is None:
            runner = self._spawn(lane, grant, now, rank, neighbours)
        else:
            self._leave_idle(runner)
        changed = runner.job != lane.job.id or runner.grant.cores != grant.cores
        runner.grant, runner.lane, runner.job = grant, lane, lane.job.id
        runner.turn_began = now
        lane.runners[runner] = None
        if changed and rank is None:
            self.assign(runner)
        return runner

    def assign(self, runner: Runner) -> None:
        assert runner.lane is not None
        job = runner.lane.job
        self.send(runner, Assign(runner.id, job.id, job.spec.program, runner.grant.cores))

    def dismiss(self, runner: Runner, now: float) -> None:
        """Take a runner off its lane and give its grant back."""
        lane, runner.lane = runner.lane, None
        assert lane is not None
        if not runner.suspended:
            self.unbook(runner.grant)
        for runners in lane.runners, lane.hungry, lane.stocked:
            runners.pop(runner, None)
        lane.unserved_since = runner.since = now
        lane.job.tidy(lane, now)
        if not runner.stopping:
            self._idle_by_setup[runner.setup][runner] = None

    def book(self, grant: Grant) -> None:
        self._ledger.take(grant)
        self._ledger.hosts[grant.host].health.working += 1

    def unbook(self, grant: Grant) -> None:
        self._ledger.release(grant)
        self._ledger.hosts[grant.host].health.working -= 1

    def send(self, runner: Runner, command: RunnerCommand) -> None:
        if runner.unsent or runner.blockers:
            runner.unsent.append(command)
        else:
            self.out.for_workers.append((runner.pe, command))

    def stop(self, runner: Runner, kill: bool = True) -> None:
        """Ask a runner to go. It keeps its grant and its tasks until it has."""
        if runner.stopping:
            if kill and not runner.unsent:
                self.send(runner, Stop(runner.id, kill))
            return
        self._leave_idle(runner)
        runner.stopping = True
        if runner.unsent:
            self.stillborn.append(runner)
        else:
            self.send(runner, Stop(runner.id, kill))

    def forget(self, runner: Runner) -> None:
        """The runner has gone: start those that were waiting for that."""
        self._leave_idle(runner)
        runner.stopping = True
        del self.runners[runner.id]
        del self._by_host[runner.grant.host][runner]
        for other in self._by_host[runner.grant.host]:
            other.blockers.discard(runner)
            if other.unsent and not other.blockers and not other.stopping:
                self.out.for_workers += [(other.pe, command) for command in other.unsent]
                other.unsent.clear()

    def _leave_idle(self, runner: Runner) -> None:
        if runner.is_idle:
            idle = self._idle_by_setup[runner.setup]
            del idle[runner]
            if not idle:
                del self._idle_by_setup[runner.setup]

    def _spawn(
        self, lane: Lane, grant: Grant, now: float, rank: Rank | None, neighbours: list[Runner]
    ) -> Runner:
        spec = lane.job.spec
        account = self._ledger.hosts[grant.host]
        if grant.devices:
            pe = grant.devices[0].pe
        else:
            taken = [runner.pe for runner in neighbours]
            pe = min(reversed(account.host.worker_pes), key=taken.count)
        gpus = [device.gpu for device in grant.devices if device.gpu]
        place = Place(grant.host, grant.device_ids, tuple(gpu.index for gpu in gpus))
        runner = Runner(next(self._ids), pe, grant, place, spec.setup, spec.isolate, now)

        resting = [other for other in neighbours if other.lane is None]
        cramped = sum(other.grant.host_bytes for other in resting) > account.free_bytes
        runner.blockers = {o for o in resting if _competes(o.grant, grant, cramped)}
        for other in resting:
            if other in runner.blockers:
                self.stop(other, kill=False)
        self.runners[runner.id] = runner
        self._by_host[grant.host][runner] = None
        runner_spec = RunnerSpec(
            place,
            tuple(gpu.uuid for gpu in gpus),
            tuple(grant.devices[0].cuda_names[gpu.uuid] for gpu in gpus),
            grant.share / WHOLE,
            grant.cores,
            grant.threads,
            spec.isolate,
            any(device.policy in LOCKING_POLICIES for device in grant.devices),
            rank,
        )
        self.send(runner, Start(runner.id, runner_spec))
        return runner


def _suits(runner: Runner, lane: Lane, grant: Grant) -> bool:
    spec = lane.job.spec
    return (
        runner.is_idle
        and (runner.setup, runner.isolated) == (spec.setup, spec.isolate)
        and (runner.grant.share, runner.grant.threads) == (grant.share, grant.threads)
        and runner.place.devices == grant.device_ids
        and runner.tasks_run < (spec.maxtasksperchild or runner.tasks_run + 1)
    )


def _competes(resting: Grant, new: Grant, memory_is_cramped: bool) -> bool:
    if memory_is_cramped and resting.host_bytes:
        return True
    if not resting.devices and not new.devices:
        return True  # Or runners without a GPU would pile up, one for each shape ever asked for.
    return not set(resting.device_ids).isdisjoint(new.device_ids)
