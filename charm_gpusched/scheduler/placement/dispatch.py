"""Decides which task runs next.

A *pass* gives free resources to the highest priority, and among equals to the job with the fewest
runners. A runner then stays with its queue, and is refilled without a look at the ledger, until the
queue is empty or it is another's turn. The queue that has waited longest without any runner
reserves what it needs, so that small tasks cannot starve a large one. So does one that is ahead of
others by its priority. There is only one reservation, so groups cannot deadlock.
"""

from bisect import insort
from collections.abc import Iterator
from itertools import islice

from ..resources import PlacementGroup, Resources
from ..state import batching
from ..state.batching import LONG_TASK_SECONDS
from ..state.ledger import NO_HINTS, Grant, RetryHints
from ..state.runner_records import Runner
from ..state.scheduler_state import Reservation, SchedulerState
from ..state.states import RunnerState
from ..state.tasks import Job, TaskQueue
from . import balance, starting
from .fitting import place, place_as_before

LOOK_AHEAD = 32
"""The number of waiting jobs with different needs that an ordinary pass looks at."""
_FULL_PASS_JOBS_PER_SECOND = 1000
"""A pass looks at all waiting jobs only as often as keeps to this rate."""
_WARM_CANDIDATES = 8
_TURN_SECONDS = 0.1
"""The time for which a runner may stay with its queue while another job waits."""
_MEMORY_WAIT_SECONDS = 600
"""The time that a retry waits for others to free GPU memory, before it tries all the same."""


def run_pass(state: SchedulerState) -> list[TaskQueue]:
    """Start every task that can start. Return the queues that even an idle pool could not serve."""
    for runner in list(state.runners.resuming):
        if runner.job.is_below_ncores and state.ledger.has_free(runner.grant):
            state.runners.resume(runner)
    held = state.reservation
    if held and not _is_still_good(state, held):
        state.reservation = None
    blocked: dict[TaskQueue, bool] = {}
    is_full_pass = state.now >= state.next_full_pass
    while state.jobs.waiting and _start_next(state, blocked, None if is_full_pass else LOOK_AHEAD):
        state.step.needs_pass = bool(blocked)  # Only these have not been tried since the change.
    state.step.needs_pass |= len(blocked) > 1 and _holder(state.reservation) is not _holder(held)
    if is_full_pass and len(blocked) > LOOK_AHEAD:
        state.next_full_pass = state.now + len(blocked) / _FULL_PASS_JOBS_PER_SECOND
    _top_up(state)
    _recall_prefetched(state)
    return [queue for queue, is_unservable in blocked.items() if is_unservable]


def refill(state: SchedulerState, runner: Runner) -> None:
    """Give a runner more of its queue's tasks, or take it off the queue if it gets none."""
    queue = runner.queue
    if queue is None or runner.group or runner.state is RunnerState.STOPPING:
        return
    if runner.tasks or queue.tasks:
        _fill(state, runner, queue)
    if not runner.tasks:
        state.runners.detach(runner)
        state.runners.move(runner, RunnerState.IDLE)
        if runner.tasks_allowed <= 0 or not runner.gpus_admit or runner.grant.host.is_short:
            state.runners.stop(runner, kill=False)
        elif queue.tasks and (taker := _other_model_due(state, runner)):
            # A pass would give the runner back to its queue, if that has the fewer runners.
            _try_to_start(state, taker)


def _fill(state: SchedulerState, runner: Runner, queue: TaskQueue) -> None:
    """Bring the number of tasks that a runner holds towards what `batching` wants."""
    job, held, allowed = queue.job, len(runner.tasks), runner.tasks_allowed
    item_bytes = queue.tasks[queue.first_index].size if queue.tasks else 1
    is_batched = not queue.demand.hints.unbatched and not _needs_exact_order(state, queue)
    depth = batching.depth(job, item_bytes) if is_batched else 1
    low_mark = 2 * depth // 3
    if held > 4 * depth:
        state.runners.recall(runner)  # The tasks have become slower since it got them.
    elif held <= low_mark and allowed > 0 and (runner.may_prefetch or not held):
        if (startable := queue.startable) and _may_stay(state, runner, queue):
            wanted = depth - held if runner.may_prefetch else 1
            if state.has_allocations:
                wanted = min(wanted, _most_in_time(state, runner, queue) - held)
            if (number := min(wanted, allowed, startable, batching.fair_part(queue))) > 0:
                state.runners.feed(runner, state.jobs.take(queue, number))
        if 0 < len(runner.tasks) <= low_mark and not queue.tasks and not job.closed:
            state.underfilled.add(queue, runner)


def attainable_hints(state: SchedulerState, queue: TaskQueue) -> RetryHints:
    """Return as many of a queue's retry hints as the GPUs that are usable now could ever meet."""
    request, hints, _ = queue.demand
    if queue.job.cross_checks:
        hints = hints._replace(avoid_gpus=hints.avoid_gpus | queue.job.avoided_gpus)
    if queue.job.setups.failed_tries:
        hints = hints._replace(hosts_failing_setup=queue.job.setups.left_out)
    is_plain = hints is NO_HINTS
    if state.has_allocations:
        hints = hints._replace(until=expected_end(state, queue))
    if is_plain:
        return hints
    if hints.free_bytes and (
        state.now - queue.opened > _MEMORY_WAIT_SECONDS
        or all(gpu.attainable < hints.free_bytes for gpu in state.health.gpus.values())
    ):
        hints = hints._replace(free_bytes=0)
    anywhere = hints._replace(avoid_gpus=frozenset())
    for choice in hints, anywhere, anywhere._replace(card_size=0):
        if place(state.idle_ledger, request, choice._replace(free_bytes=0)):
            return choice
    return anywhere._replace(card_size=0, whole_card=False)


def expected_end(state: SchedulerState, queue: TaskQueue) -> float:
    """Return when a task of this queue would end if it began now, going by the finished ones."""
    return max(queue.demand.hints.until, state.now + (queue.job.pace.mean_seconds or 0))


def _most_in_time(state: SchedulerState, runner: Runner, queue: TaskQueue) -> int:
    """Return how many tasks a runner may hold, so that each ends before its SLURM job does."""
    term = runner.grant.host.term
    each = max(expected_end(state, queue) - state.now, 1e-9)
    tasks = min(term.ends_at - state.now, 1e9) / each
    # A task may take twice as long as expected before those behind it are returned.
    return max(int((tasks + 1) / 2), int(term.is_fresh(state.now)))


def _waiting_jobs(state: SchedulerState, most: int | None) -> Iterator[Job]:
    yield from islice(state.jobs.waiting, most)
    # The job with the reservation counts wherever it stands, as no other can use those resources.
    if state.reservation and state.reservation.queue.job in state.jobs.waiting:
        yield state.reservation.queue.job


def _waiting_queues(state: SchedulerState, most: int | None) -> Iterator[TaskQueue]:
    """Yield the waiting jobs' queues in order. A job's lower priorities come after other jobs."""
    later: list[TaskQueue] = []
    for job in _waiting_jobs(state, most):
        queues = job.next_queues()
        while later and later[0].level <= queues[0].level:
            yield later.pop(0)
        for queue in queues:
            if queue.demand.priority == queues[0].demand.priority:
                yield queue
            else:
                insort(later, queue, key=lambda queue: queue.level)
    yield from later


def _start_next(state: SchedulerState, blocked: dict[TaskQueue, bool], most: int | None) -> bool:
    """Start one task, or return False.

    `blocked` gathers the queues that cannot start, with True if waiting would not help.
    """
    has_tried_to_reserve: set[Job] = set()  # Only a job's first servable queue may.
    for queue in _waiting_queues(state, most):
        if queue not in blocked:
            if grants := _try_to_start(state, queue):
                return True
            may_reserve = grants is None and queue.job not in has_tried_to_reserve
            blocked[queue] = may_reserve and not _reserve(state, queue)
        if not blocked[queue]:
            has_tried_to_reserve.add(queue.job)
    return False


def _find_room(state: SchedulerState, queue: TaskQueue) -> list[Grant] | None:
    """Place a queue's request, leaving free what is reserved or owed to a resuming task.

    Return None if there is no room, and no grants if it is better not to use what there is.
    """
    ledger, request = state.ledger, queue.demand.request
    if isinstance(request, Resources) and not ledger.candidates(request):
        return None
    kept_free = [runner.grant for runner in state.runners.resuming]
    if (held := state.reservation) and _is_kept_from(held.queue, queue):
        kept_free += held.grants
    ledger.change(kept_free, 1)
    grants = _place_at_ready_runners_first(state, queue)
    ledger.change(kept_free, -1)
    return grants


def _is_kept_from(holder: TaskQueue, queue: TaskQueue) -> bool:
    """Return True if a queue must leave alone what the holder has reserved."""
    if holder.precedence != queue.precedence:
        return holder.precedence < queue.precedence
    return holder is not queue and not holder.runners


def _place_at_ready_runners_first(state: SchedulerState, queue: TaskQueue) -> list[Grant] | None:
    ledger, request, hints = state.ledger, queue.demand.request, attainable_hints(state, queue)
    for spare in islice(state.runners.spares[queue.job], LOOK_AHEAD):
        is_alike = spare.last_queue.demand.request == request
        earlier = [runner.grant for runner in spare.ranks]
        if is_alike and (same := place_as_before(ledger, request, hints, earlier)):
            return same
    if isinstance(request, Resources):
        # A warm runner has done its setup, so it may be on a host where new ones fail.
        left_out = hints.hosts_failing_setup
        if_warm = hints._replace(hosts_failing_setup=frozenset()) if left_out else hints
        newest_first = reversed(state.runners.idle_by_model[queue.job.model])
        for runner in islice(newest_first, _WARM_CANDIDATES):
            grant = ledger.fit(runner.grant.host, request, if_warm, runner.grant.gpus)
            if isinstance(grant, Grant) and starting.can_reuse(runner, queue, grant):
                return [grant]
    if queue.job in state.held_stages:
        return []
    return starting.place_new(
        state, request, hints, lambda idle: balance.may_replace(state, idle, queue)
    )


def _reserve(state: SchedulerState, queue: TaskQueue) -> bool:
    """Reserve for a queue unless another has waited longer. Return False if that cannot help."""
    if queue.runners and not state.jobs.waiting.has_any_after(queue):
        return True
    held = state.reservation
    if held and held.queue is queue and not queue.runners:
        return True
    # A queue with runners may have reserved what they hold, so it takes up whatever comes free.
    goes_first = held is None or held.queue is queue or _claim(queue) < _claim(held.queue)
    if not goes_first and len(queue.job.waiting) == 1:
        return True  # The costly check below can wait until this queue is the oldest.
    idle, request, hints = state.idle_ledger, queue.demand.request, attainable_hints(state, queue)
    grants = place(idle, request, hints, like=state.ledger) or place(idle, request, hints)
    if grants and goes_first:
        state.reservation = Reservation(queue, grants)
        for host in () if queue.runners else dict.fromkeys(grant.host for grant in grants):
            for runner in state.runners.on_host(host):
                state.runners.recall(runner)
    return grants is not None


def _is_still_good(state: SchedulerState, reservation: Reservation) -> bool:
    """Return True if its queue still waits, and could start once what it has reserved is free."""
    queue, grants = reservation
    if not queue.startable or not queue.job.is_below_ncores:
        return False
    hints = attainable_hints(state, queue)
    return bool(place_as_before(state.idle_ledger, queue.demand.request, hints, grants))


def _claim(queue: TaskQueue) -> tuple[float, ...]:
    return *queue.precedence, bool(queue.runners), queue.unserved_since


def _holder(reservation: Reservation | None) -> TaskQueue | None:
    return reservation.queue if reservation else None


def _try_to_start(state: SchedulerState, queue: TaskQueue) -> list[Grant] | None:
    """Start a queue's first task if there is room, and return what `_find_room` did."""
    grants = _find_room(state, queue)
    if grants is not None and _holder(state.reservation) is queue:
        # Even if it has passed up the room, as it would take the reservation back without end.
        state.reservation, queue.unserved_since = None, state.now
    if grants:
        _start(state, queue, grants)
    return grants


def _start(state: SchedulerState, queue: TaskQueue, grants: list[Grant]) -> None:
    if isinstance(queue.demand.request, PlacementGroup):
        starting.start_group(state, queue, grants)
    else:
        # It gets more tasks after the pass, when it is known how many runners share them.
        runner = starting.start_task(state, queue, grants[0])
        if queue.tasks or not queue.job.closed:
            state.underfilled.add(queue, runner)
    state.jobs.ask_for_more(queue.job)


def _top_up(state: SchedulerState) -> None:
    """Refill the runners that have room. Those of an open job stay listed until it has tasks."""
    for queue in list(state.underfilled):
        for _ in range(len(state.underfilled[queue])):
            runner = state.underfilled.first(queue)
            if not queue.tasks and runner.queue is queue and not queue.job.closed:
                break
            state.underfilled.discard(queue, runner)
            if runner.queue is queue:
                refill(state, runner)


def _recall_prefetched(state: SchedulerState) -> None:
    """Take prefetched tasks back, if priorities ask for that or free resources could run them."""
    with_backlog = state.runners.with_backlog
    for queue in list(islice(with_backlog, LOOK_AHEAD)):
        if _needs_exact_order(state, queue):
            for runner in list(with_backlog[queue]):
                state.runners.recall(runner)
        elif not queue.tasks and queue.job.is_below_ncores:
            runner = with_backlog.first(queue)
            wait = (len(runner.tasks) - 1) * (queue.job.pace.task_seconds or 0)
            if wait > LONG_TASK_SECONDS / 10 and _find_room(state, queue):
                state.runners.recall(runner)


def _needs_exact_order(state: SchedulerState, queue: TaskQueue) -> bool:
    """Return True if a prefetched task could start before a higher one, or long after a lower."""
    waiting, is_long = state.jobs.waiting, (queue.job.pace.task_seconds or 0) > LONG_TASK_SECONDS
    return waiting.has_any_before(queue) or (is_long and waiting.has_any_after(queue))


def _may_stay(state: SchedulerState, runner: Runner, queue: TaskQueue) -> bool:
    """Return True if a runner may take more tasks from its queue, or False if it must make way."""
    job, host = queue.job, runner.grant.host
    if (
        (queue.demand.hints.fresh_runner and runner.tasks_run)
        or not host.has_room_for(state.ledger.booked[host].runners)
        or not runner.gpus_admit
        or state.jobs.waiting.has_any_before(queue)
        or (job.cross_checks and not job.avoided_gpus.isdisjoint(runner.grant.gpus))
        or any(other.grant.host is host or other.job is job for other in state.runners.resuming)
    ):
        return False
    turn = state.now - runner.turn_began
    is_overtaking = job.waiting[0] is not queue and job.next_queues()[0] is not queue
    if is_overtaking and turn >= _TURN_SECONDS / 10:
        return False  # An earlier task of the same job waits.
    if turn < _TURN_SECONDS or not state.jobs.waiting.has_others_than(job):
        return True
    return not _has_rival(state, runner) and not _other_model_due(state, runner)


def _has_rival(state: SchedulerState, runner: Runner) -> bool:
    """Return True if it is the turn of another job with the runner's model."""
    job, held = runner.job, state.reservation
    is_reserved = held and any(grant.host is runner.grant.host for grant in held.grants)
    return any(
        other.active < job.active or (is_reserved and held and held.queue.job is other)
        for other in _waiting_jobs(state, LOOK_AHEAD)
        if other.model is job.model and other is not job
        if other.next_queues()[0].precedence <= runner.last_queue.precedence
    )


def _other_model_due(state: SchedulerState, runner: Runner) -> TaskQueue | None:
    """Return a queue of another model that should get this runner's resources."""
    for job in _waiting_jobs(state, LOOK_AHEAD):
        if job.model is not runner.model and job not in state.held_stages:
            queue = job.next_queues()[0]
            is_next = not state.jobs.waiting.has_any_before(queue)
            if is_next and balance.may_replace(state, runner, queue):
                return queue
    return None
