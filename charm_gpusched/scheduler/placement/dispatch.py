"""Decides who runs next.

Free resources go to the job with the fewest runners. A runner then stays with its queue, and is
refilled without a look at the ledger, until the queue is empty or it is another's turn. The queue
that has waited longest without any runner reserves what it needs, so that small tasks cannot
starve a large one. There is only one reservation, so groups cannot deadlock.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from ..resources import PlacementGroup, Resources
from ..state import batching
from ..state.health import Health
from ..state.jobs import Jobs
from ..state.ledger import NO_HINTS, Grant, Ledgers, RetryHints
from ..state.multimap import MultiMap
from ..state.runner_records import Runner
from ..state.runners import Runners
from ..state.states import RunnerState
from ..state.tasks import Job, TaskQueue
from .fitting import place, place_as_before

TURN = 0.1
"""Seconds for which a runner may stay with its queue while another waits."""
MEMORY_WAIT = 600
"""Seconds that a retry waits for others to free GPU memory, before it tries all the same."""
LOOK_AHEAD = 32
"""How many waiting jobs with different needs an ordinary pass looks at."""
_FURTHER_JOBS_PER_SECOND = 1000
"""Now and then a pass looks at all of them, as often as keeps to this rate."""


@dataclass(frozen=True, eq=False)
class Reservation:
    queue: TaskQueue
    grants: list[Grant]
    gpu_transitions: int
    """It lapses when a GPU changes its state, as it may rest on that one."""


class Dispatcher:
    def __init__(self, jobs: Jobs, runners: Runners, health: Health, ledgers: Ledgers) -> None:
        self._jobs = jobs
        self._runners = runners
        self._health = health
        self._ledgers = ledgers
        self._reservation: Reservation | None = None
        self._needs_tasks: MultiMap[TaskQueue, Runner] = MultiMap()
        """Runners with room for tasks that their queue has yet to give them."""
        self._next_full_pass = 0.0
        self._first_host = next(iter(ledgers.now.hosts))
        """Where callers are, but for tasks that make calls of their own."""

    @property
    def revision(self) -> object:
        """Equal for as long as another pass would do nothing."""
        return self._jobs.revision, self._runners.revision, self._health.revision, self._reservation

    def run_pass(self, now: float) -> list[TaskQueue]:
        """Start whatever can start. Gives the queues that even an idle pool could not serve."""
        self._resume_runners()
        if (held := self._reservation) and not (
            held.queue.startable
            and held.queue.job.wants_runners
            and held.gpu_transitions == self._health.gpu_transitions
        ):
            self._reservation = None
        stuck: dict[TaskQueue, bool] = {}
        is_full_pass = now >= self._next_full_pass
        most = None if is_full_pass else LOOK_AHEAD
        while self._jobs.waiting and self._start_next(stuck, most, now):
            pass
        if is_full_pass and len(stuck) > LOOK_AHEAD:
            self._next_full_pass = now + len(stuck) / _FURTHER_JOBS_PER_SECOND
        self._top_up(now)
        self._recall_for_idle_gpus(now)
        return [queue for queue, is_unservable in stuck.items() if is_unservable]

    def refill(self, runner: Runner, now: float) -> None:
        """Give a runner more of its queue's tasks, or take it off the queue if it has none."""
        queue = runner.queue
        if queue is None or runner.gang or runner.state is RunnerState.STOPPING:
            return
        job, held = queue.job, len(runner.tasks)
        depth = batching.depth(job, queue, is_remote=runner.grant.host != self._first_host)
        depth = 1 if queue.demand.hints.unbatched else depth
        low = 2 * depth // 3
        left = (job.spec.maxtasksperchild or 1 << 62) - runner.tasks_run - held
        if held > 4 * depth:
            self._runners.recall(runner)  # The tasks have become slower since it got them.
        elif held <= low and left > 0 and (runner.may_prefetch or not held):
            if (startable := queue.startable) and self._may_stay(runner, queue, now):
                count = depth - held if runner.may_prefetch else 1
                if count > 1:
                    count = min(count, left, startable, batching.fair_part(queue))
                self._runners.feed(runner, count, now)
            if 0 < len(runner.tasks) <= low and not queue.tasks and not job.closed:
                self._needs_tasks.add(queue, runner)
        if not runner.tasks:
            self._runners.make_idle(runner, now)
            if (
                left <= 0
                or not self._admits(runner)
                or self._health.hosts[runner.grant.host].is_short
            ):
                self._runners.stop(runner, kill=False)

    def hints_for(self, queue: TaskQueue, now: float) -> RetryHints:
        """As many of a retry's hints as the GPUs that are usable now could ever meet."""
        request, hints = queue.demand
        if queue.job.cross_checks:
            hints = hints._replace(avoid=hints.avoid | queue.job.avoided_gpus)
        if queue.job.setups.failed_tries:
            hints = hints._replace(left_out=queue.job.setups.left_out)
        if hints is NO_HINTS:
            return hints
        if now - queue.opened > MEMORY_WAIT:
            hints = hints._replace(free_bytes=0)
        anywhere = hints._replace(avoid=frozenset())
        for choice in hints, anywhere, anywhere._replace(card_size=0):
            if place(self._ledgers.when_idle, request, choice._replace(free_bytes=0)):
                return choice
        return anywhere._replace(card_size=0, whole_card=False)

    def _resume_runners(self) -> None:
        for runner in list(self._runners.resuming):
            assert runner.queue is not None
            if runner.queue.job.is_below_ncores and self._ledgers.now.has_free(runner.grant):
                self._runners.resume(runner)

    def _candidates(self, most: int | None) -> Iterator[Job]:
        yield from islice(self._jobs.waiting, most)
        # Wherever it stands in line: nobody else can use what it has reserved.
        if self._reservation and self._reservation.queue.job.wants_runners:
            yield self._reservation.queue.job

    def _start_next(self, stuck: dict[TaskQueue, bool], most: int | None, now: float) -> bool:
        """Start one task. `stuck` gathers the queues that cannot, with True if unservable."""
        for job in self._candidates(most):
            is_front = True
            for queue in job.waiting_in_order():
                if not queue.startable:
                    break
                if queue not in stuck:
                    if grants := self._find_room(queue, now):
                        self._start(queue, grants, now)
                        return True
                    stuck[queue] = is_front and not queue.runners and not self._reserve(queue, now)
                is_front &= stuck[queue]  # Of a job's queues, the first servable one may reserve.
        return False

    def _find_room(self, queue: TaskQueue, now: float) -> list[Grant] | None:
        ledger, request = self._ledgers.now, queue.demand.request
        if isinstance(request, Resources) and not ledger.candidates(request):
            return None
        kept_free = [runner.grant for runner in self._runners.resuming]
        if self._reservation and self._reservation.queue is not queue:
            kept_free += self._reservation.grants
        for grant in kept_free:
            ledger.take(grant)
        grants = self._place_warm_first(queue, self.hints_for(queue, now))
        for grant in kept_free:
            ledger.release(grant)
        return grants

    def _place_warm_first(self, queue: TaskQueue, hints: RetryHints) -> list[Grant] | None:
        ledger, request = self._ledgers.now, queue.demand.request
        for spare in islice(self._runners.spares[queue.job], LOOK_AHEAD):
            earlier = [runner.grant for runner in spare.runners]
            if spare.request == request and (
                same := place_as_before(ledger, request, hints, earlier)
            ):
                return same
        if isinstance(request, Resources):
            # A warm runner has its setup behind it, however that goes for new ones on its host.
            if_warm = hints._replace(left_out=frozenset()) if hints.left_out else hints
            for runner in self._runners.warm(queue.job.spec.setup):
                if same := place_as_before(ledger, request, if_warm, [runner.grant]):
                    return same
        return place(ledger, request, hints)

    def _reserve(self, queue: TaskQueue, now: float) -> bool:
        """Reserve for this queue unless another has waited longer. False if that cannot help."""
        ledgers, held = self._ledgers, self._reservation
        goes_first = held is None or _priority(queue) < _priority(held.queue)
        if held and not goes_first and held.queue is not queue and len(queue.job.waiting) == 1:
            return True  # Whether it is unservable can wait until it is the oldest.
        request, hints = queue.demand.request, self.hints_for(queue, now)
        anywhere = place(ledgers.when_idle, request, hints)
        if anywhere is None:
            if held and held.queue is queue:
                self._reservation = None
            return False
        if goes_first:
            grants = place(ledgers.when_idle, request, hints, like=ledgers.now) or anywhere
            self._reservation = Reservation(queue, grants, self._health.gpu_transitions)
            for host in dict.fromkeys(grant.host for grant in grants):
                for runner in self._runners.on_host(host):
                    self._runners.recall(runner)
        return True

    def _start(self, queue: TaskQueue, grants: list[Grant], now: float) -> None:
        request = queue.demand.request
        if self._reservation and self._reservation.queue is queue:
            self._reservation = None
        if isinstance(request, PlacementGroup):
            self._runners.start_gang(queue, grants, request.mpi, now)
        else:
            # One task now; the rest after the pass, when it is known how many runners share them.
            runner = self._runners.start(queue, grants[0], now)
            if queue.tasks or not queue.job.closed:
                self._needs_tasks.add(queue, runner)
        self._jobs.ask_for_more(queue.job)

    def _top_up(self, now: float) -> None:
        for queue in list(self._needs_tasks):
            for _ in range(len(self._needs_tasks[queue])):
                runner = self._needs_tasks.first(queue)
                if not queue.tasks and runner.queue is queue and not queue.job.closed:
                    break
                self._needs_tasks.discard(queue, runner)
                if runner.queue is queue:
                    self.refill(runner, now)

    def _recall_for_idle_gpus(self, now: float) -> None:
        with_backlog = self._runners.with_backlog
        for queue in list(islice(with_backlog, LOOK_AHEAD)):
            if not queue.tasks and queue.job.is_below_ncores:
                runner = with_backlog.first(queue)
                wait = (len(runner.tasks) - 1) * (queue.job.task_seconds or 0)
                if wait > batching.HORIZON / 10 and self._find_room(queue, now):
                    self._runners.recall(runner)

    def _admits(self, runner: Runner) -> bool:
        return self._health.admits(runner.place.devices, runner.grant.gpu_bytes > 0)

    def _may_stay(self, runner: Runner, queue: TaskQueue, now: float) -> bool:
        """Whether a runner takes more tasks from its queue, or makes way."""
        job, host = queue.job, runner.grant.host
        account = self._ledgers.now.hosts[host]
        if (
            (queue.demand.hints.fresh_runner and runner.tasks_run)
            or not account.health.has_room_for(account.runners)
            or not self._admits(runner)
            or (job.cross_checks and not job.avoided_gpus.isdisjoint(runner.place.devices))
        ):
            return False
        for other in self._runners.resuming:
            if other.grant.host == host or (other.queue and other.queue.job is job):
                return False
        turn = now - runner.turn_began
        if len(job.waiting) > 1 and turn >= TURN / 10 and job.waiting_in_order()[0] is not queue:
            return False  # An earlier task of the same job waits.
        if turn < TURN or not self._jobs.waiting.has_others_than(job):
            return True
        return not any(
            self._should_yield_to(other, runner, turn) for other in self._candidates(LOOK_AHEAD)
        )

    def _should_yield_to(self, other: Job, runner: Runner, turn: float) -> bool:
        """Whether a waiting job should have this runner's resources."""
        assert runner.queue is not None
        job, held = runner.queue.job, self._reservation
        if other is job:
            return False
        is_starved = not other.active or (
            held is not None
            and held.queue.job is other
            and any(grant.host == runner.grant.host for grant in held.grants)
        )
        if other.spec.setup == job.spec.setup:
            return is_starved or other.active < job.active
        # Another initializer means another runner: change seldom, and only if it helps.
        return (is_starved or other.active + 1 < job.active) and turn >= 5 * runner.warm_up_seconds


def _priority(queue: TaskQueue) -> tuple[int, float]:
    return -queue.job.spec.nesting, queue.unserved_since
