"""Decides who runs next.

Free resources go to the job with the fewest runners. A runner then keeps its lane, and is
refilled without a look at the ledger, until the lane is empty or it is another's turn. The lane
that has waited longest without any runner holds a claim on what it needs, so that small tasks
cannot starve a large one. Only one lane holds a claim, so groups cannot deadlock.
"""

import heapq
from dataclasses import dataclass, replace
from itertools import count

from . import batching
from .jobs import Job, Lane, Task
from .ledger import NO_WISHES, Grant, Wishes
from .messages import Deliver, Feed, Proceed, Rank, Recall
from .placement import place
from .resources import PlacementGroup, Resources
from .runners import Gang, Runner
from .state import State

TURN = 0.1
"""Seconds for which a runner may stay with its lane while another waits."""
MEMORY_WAIT = 600
"""Seconds that a retry waits for others to free GPU memory, before it tries all the same."""


@dataclass(frozen=True)
class Claim:
    lane: Lane
    grants: list[Grant]


class Dispatcher:
    def __init__(self, state: State) -> None:
        self._state = state
        self._fleet = state.fleet
        self._serial = count(1)
        self.claim: Claim | None = None
        self.woken: list[Runner] = []
        """Suspended runners that want their grants back."""

    def run_pass(self) -> list[Lane]:
        """Start whatever can start. Gives the lanes that even an empty pool could not serve."""
        self._let_woken_proceed()
        if self.claim and not (self.claim.lane.queue and self.claim.lane.job.wants_runners):
            self.claim = None
        blocked = self._start_runners()
        for job in list(self._state.jobs.values()):
            for lane in list(job.lanes.values()):
                self._even_out(lane)
            if not job.closed and not job.waiting:
                self._whet_appetite(job)
        return blocked

    def refill(self, runner: Runner) -> None:
        """Top a runner up, or let it go if it has nothing left to do."""
        lane = runner.lane
        if lane is None or runner.gang or runner.stopping:
            return
        job, held = lane.job, len(runner.tasks)
        depth = batching.depth(job, lane.queue[0].size if lane.queue else 1)
        low = 2 * depth // 3
        left = (job.spec.maxtasksperchild or 1 << 62) - runner.tasks_run - held
        runner.retiring |= left <= 0
        lane.hungry.pop(runner, None)
        if held > 4 * depth:
            self.recall(runner)  # The tasks have become slower since it got them.
        elif held <= low and not (held and runner.held_up) and self._may_go_on(runner, lane):
            fair_part = -(-len(lane.queue) // len(lane.runners))
            if wanted := min(1 if runner.held_up else depth - held, left, fair_part):
                self._feed(runner, job.pop(lane, wanted, self._state.now))
                self._state.needs_pass |= not lane.queue
            if len(runner.tasks) <= low:
                lane.hungry[runner] = None
        if len(runner.tasks) <= 1:
            lane.stocked.pop(runner, None)
        if not runner.tasks:
            self.release(runner)

    def release(self, runner: Runner) -> None:
        assert runner.lane is not None
        if runner.leads and not runner.suspended:
            runner.lane.job.active -= 1
        self._fleet.dismiss(runner, self._state.now)
        if not runner.stopping and (runner.retiring or self._state.hosts[runner.grant.host].short):
            self._fleet.stop(runner, kill=False)
        self._state.needs_pass = True

    def recall(self, runner: Runner) -> None:
        if runner.lane and runner in runner.lane.stocked:
            del runner.lane.stocked[runner]
            runner.held_up = True
            self._fleet.send(runner, Recall(runner.id))

    def wishes(self, lane: Lane) -> Wishes:
        """As many of a retry's wishes as the GPUs that are usable now could ever grant."""
        request, wishes = lane.demand
        if wishes == NO_WISHES:
            return wishes
        if self._state.now - lane.opened > MEMORY_WAIT:
            wishes = replace(wishes, free_bytes=0)
        anywhere = replace(wishes, avoid=frozenset())
        for choice in wishes, anywhere, replace(anywhere, card_size=0):
            if place(self._state.empty, request, replace(choice, free_bytes=0)):
                return choice
        return replace(anywhere, card_size=0, whole_card=False)

    def _let_woken_proceed(self) -> None:
        for runner in list(self.woken):
            if runner.lane and self._state.live.has_free(runner.grant):
                self.woken.remove(runner)
                self._fleet.book(runner.grant)
                runner.suspended = False
                runner.lane.job.active += 1
                self._fleet.send(runner, Proceed(runner.id))

    def _start_runners(self) -> list[Lane]:
        def priority(job: Job) -> tuple[int, int, int, int]:
            # Nested jobs first: their parents can end, and recursion stays depth first.
            return -job.spec.nesting, job.active, job.last_served, job.id

        jobs = self._state.jobs
        line = sorted(priority(job) for job in jobs.values() if job.wants_runners)
        stuck: set[Lane] = set()
        blocked: list[Lane] = []
        while line:
            job = jobs[heapq.heappop(line)[-1]]
            for lane in job.waiting_in_order():
                if lane in stuck:
                    continue
                if grants := self._find_room(lane):
                    self._start(lane, grants)
                    if job.wants_runners:
                        heapq.heappush(line, priority(job))
                    break
                is_front = all(other in blocked for other in stuck if other.job is job)
                stuck.add(lane)
                if is_front and not lane.runners and not self._stake_claim(lane):
                    blocked.append(lane)
        return blocked

    def _find_room(self, lane: Lane) -> list[Grant] | None:
        live, claim = self._state.live, self.claim
        kept_free = [runner.grant for runner in self.woken]
        if claim and claim.lane is not lane:
            kept_free += claim.grants
        for grant in kept_free:
            live.take(grant)
        grants = self._place_warm_first(lane)
        for grant in kept_free:
            live.release(grant)
        return grants

    def _place_warm_first(self, lane: Lane) -> list[Grant] | None:
        live, request, wishes = self._state.live, lane.demand.request, self.wishes(lane)
        if isinstance(request, Resources):
            if not live.candidates(request):
                return None
            for runner in self._fleet.warm(lane.job.spec.setup):
                devices = runner.place.devices
                grant = live.fit(live.hosts[runner.grant.host], request, wishes, devices)
                if isinstance(grant, Grant) and grant.device_ids == devices:
                    return [grant]
        return place(live, request, wishes)

    def _stake_claim(self, lane: Lane) -> bool:
        """Claim for this lane unless another has waited longer. False if nothing would help it."""

        def seniority(lane: Lane) -> tuple[int, float]:
            return -lane.job.spec.nesting, lane.unserved_since

        state, request, wishes = self._state, lane.demand.request, self.wishes(lane)
        plain = place(state.empty, request, wishes)
        if plain is None:
            if self.claim and self.claim.lane is lane:
                self.claim = None
                state.needs_pass = True
            return False
        if self.claim is None or seniority(lane) < seniority(self.claim.lane):
            state.needs_pass |= self.claim is not None
            self.claim = Claim(lane, place(state.empty, request, wishes, like=state.live) or plain)
            for host in dict.fromkeys(grant.host for grant in self.claim.grants):
                for runner in self._fleet.on_host(host):
                    self.recall(runner)
        return True

    def _start(self, lane: Lane, grants: list[Grant]) -> None:
        job, request, now = lane.job, lane.demand.request, self._state.now
        if self.claim and self.claim.lane is lane:
            self.claim = None
            self._state.needs_pass = True
        job.active += 1
        job.last_served = next(self._serial)
        if isinstance(request, PlacementGroup):
            gang = Gang(lane.queue[0])
            spans_hosts = len({grant.host for grant in grants}) > 1
            for number, grant in enumerate(grants):
                rank = Rank(number, len(grants), request.mpi, spans_hosts)
                runner = self._fleet.hire(lane, grant, now, rank)
                runner.gang, runner.since = gang, now
                runner.tasks[gang.task.index] = gang.task
                gang.runners.append(runner)
            job.pop(lane, 1, now)[0].runner = gang.runners[0]
        else:
            # One task now; the rest after the pass, when it is known how many runners share them.
            runner = self._fleet.hire(lane, grants[0], now)
            self._feed(runner, job.pop(lane, 1, now))
            lane.hungry[runner] = None

    def _feed(self, runner: Runner, tasks: list[Task]) -> None:
        lane = runner.lane
        assert lane is not None
        if not runner.tasks:
            runner.since = self._state.now
        for task in tasks:
            task.runner = runner
            runner.tasks[task.index] = task
        if len(runner.tasks) > 1:
            lane.stocked[runner] = None
        batch = [(task.index, task.attempt, task.payload) for task in tasks]
        job = lane.job
        self._fleet.send(
            runner, Feed(runner.id, batch, job.task_seconds or 0, batching.patience(job))
        )

    def _may_go_on(self, runner: Runner, lane: Lane) -> bool:
        state, job = self._state, lane.job
        host = state.hosts[runner.grant.host]
        declares_memory = bool(runner.grant.gpu_bytes)
        if (
            runner.retiring
            or (lane.demand.wishes.fresh_runner and runner.tasks_run)
            or not host.has_room_for(host.working)
            or not all(state.gpus[name].admits(declares_memory) for name in runner.place.devices)
            or any(woken.grant.host == runner.grant.host for woken in self.woken)
        ):
            return False
        turn = state.now - runner.turn_began
        if len(job.waiting) > 1 and turn >= TURN / 10 and job.waiting_in_order()[0] is not lane:
            return False  # An earlier task of the same job waits.
        rivals = [j for j in state.jobs.values() if j is not job and j.wants_runners]
        if turn < TURN or not rivals:
            return True
        claimed = self.claim and any(g.host == runner.grant.host for g in self.claim.grants)
        for rival in rivals:
            starved = not rival.active or (claimed and self.claim and self.claim.lane.job is rival)
            if rival.spec.setup == job.spec.setup:
                if starved or rival.active < job.active:
                    return False
            # Another initializer means another runner: change seldom, and only if it helps.
            elif (starved or rival.active + 1 < job.active) and turn >= 5 * runner.warm_up_seconds:
                return False
        return True

    def _even_out(self, lane: Lane) -> None:
        """Give queued tasks to runners that are short of them, or fetch some for an idle GPU."""
        if lane.queue:
            for _ in range(len(lane.hungry)):
                if lane.queue and lane.hungry:
                    self.refill(next(iter(lane.hungry)))
        elif lane.stocked and lane.job.active != lane.job.spec.ncores:
            runner = next(iter(lane.stocked))
            wait = (len(runner.tasks) - 1) * (lane.job.task_seconds or 0)
            if wait > batching.HORIZON / 10 and self._find_room(lane):
                self.recall(runner)

    def _whet_appetite(self, job: Job) -> None:
        appetite = batching.appetite(job, len(self._state.gpus))
        if appetite > job.appetite:
            job.appetite = appetite
            self._state.out.for_callers.append(Deliver(job.id, (), (), None, appetite))
