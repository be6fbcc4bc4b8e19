"""Decides when to ask for a SLURM job, and when to withdraw one or give it back."""

from collections import Counter
from itertools import islice
from math import inf

from ..messages import RequestAllocation
from ..placement.dispatch import LOOK_AHEAD, expected_end
from ..state.scheduler_state import SchedulerState
from .brakes import Brakes
from .demand import Shapes, jobs_wanted
from .record import AllocationRecord, Phase

MOST_ON_THEIR_WAY = 4
PATIENCE = 3
"""Seconds for which demand must stay up, or down, before the pool acts on it."""
_WORK_SECONDS = 60
_CAUSE_SECONDS = 3
"""The time that SLURM gets to say why a job's workers have gone. A release could hide that."""


class Scaling:
    def __init__(self, state: SchedulerState, most: int) -> None:
        self.allocations: dict[int, AllocationRecord] = {}
        """Those that have not ended, by number."""
        self.shapes, self.brakes = Shapes(), Brakes(state, most)
        self.withdraw_after: float = PATIENCE
        self._state = state
        self._wanted_since = inf
        self._has_withdrawn = False

    def note_work(self, allocation: AllocationRecord) -> None:
        if not allocation.has_worked:
            allocation.has_worked, allocation.is_useless = True, False
            self.brakes.note_work(allocation)

    def give_back_unneeded(self, keeps_idle_ones: bool) -> None:
        state = self._state
        queues = (q for job in islice(state.jobs.waiting, LOOK_AHEAD) for q in job.next_queues())
        soonest_end = min((expected_end(state, queue) for queue in queues), default=None)
        for allocation in self.allocations.values():
            if allocation.phase is Phase.ENDING:
                allocation.release_if_ready()
            elif allocation.has_lost_workers:
                if state.now >= allocation.last_loss + _CAUSE_SECONDS:
                    allocation.was_broken = True
                    allocation.give_back("it has lost all its workers")
            elif any(runner.queue for runner in allocation.runners):
                self._review_busy(allocation)
            elif allocation.phase is Phase.RUNNING and not keeps_idle_ones:
                self._review_idle(allocation, soonest_end)

    def _review_busy(self, allocation: AllocationRecord) -> None:
        allocation.needed_at, allocation.is_useless = self._state.now, False
        is_due = not allocation.has_worked and self._state.now - allocation.idle_at >= _WORK_SECONDS
        # A setup that fails again and again may take as long, and is no work.
        if is_due and any(runner.tasks and not runner.is_loading for runner in allocation.runners):
            self.note_work(allocation)

    def _review_idle(self, allocation: AllocationRecord, soonest_end: float | None) -> None:
        """`soonest_end` is when the shortest task that waits would end, or None if none waits."""
        allocation.idle_at = now = self._state.now
        is_late = (soonest_end or 0) > allocation.ends_at and not allocation.is_fresh(now)
        if not is_late:
            allocation.is_useless = soonest_end is not None and not allocation.has_worked
        reason = "it has too little time left for the tasks that wait" if is_late else "it was idle"
        if allocation.is_useless:
            reason = "it could run none of the tasks that wait"
        is_unneeded = is_late or now - allocation.needed_at >= self._longest_idle
        if is_unneeded and not allocation.keeps_results:
            allocation.give_back(reason)

    def follow_demand(self) -> None:
        """Ask for the jobs that are missing, and withdraw those that no task has waited for."""
        state, allocations = self._state, self.allocations.values()
        phases = Counter(each.phase for each in allocations)
        queued = [each for each in allocations if each.is_in_queue]
        coming = len(queued) + phases[Phase.STARTING]
        # A job that may have been cancelled is not replaced until that is known.
        in_doubt = sum(each.is_in_doubt for each in allocations)
        wanted = jobs_wanted(state, self.shapes, enough=MOST_ON_THEIR_WAY + in_doubt)
        for place, allocation in enumerate(queued, phases[Phase.STARTING]):
            if place < wanted:
                allocation.needed_at = state.now
            elif state.now - allocation.needed_at >= self.withdraw_after:
                self._has_withdrawn = True
                allocation.give_back("no task waits for it")
        self._wanted_since = min(self._wanted_since, state.now) if wanted else inf
        if phases[Phase.RUNNING] and state.now - self._wanted_since < PATIENCE:
            return
        room = MOST_ON_THEIR_WAY - coming - sum(each.is_useless for each in allocations)
        if self.brakes.strikes or not self.shapes:
            room = min(room, 1 - phases[Phase.ASKED] - phases[Phase.STARTING])
        for _ in range(min(wanted - coming - in_doubt, room)):
            if self.brakes.allow(len(allocations)):
                self._ask()

    def _ask(self) -> None:
        if self._has_withdrawn:  # Demand comes in bursts, so jobs had better stay in the queue.
            self._has_withdrawn = False
            self.withdraw_after = min(4 * self.withdraw_after, self._longest_idle)
        state, number = self._state, self.brakes.count_request()
        self.allocations[number] = AllocationRecord(number, state, needed_at=state.now)
        self.allocations[number].move(Phase.ASKED)
        state.step.out.for_slurm.append(RequestAllocation(number))

    @property
    def _longest_idle(self) -> float:
        return max(self._state.settings.idle_timeout, PATIENCE)
