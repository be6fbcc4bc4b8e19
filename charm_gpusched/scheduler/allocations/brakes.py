"""Keeps the pool from flooding SLURM: the cap on its jobs, and the waits after failures."""

from ...base.text import counted
from ..state.scheduler_state import SchedulerState
from .record import AllocationRecord

MOST_STRIKES = 3
_RESUME = "`charm-gpusched resume allocations`"


class Brakes:
    """A *strike* is a request that brought no work. Those that were made together count once."""

    def __init__(self, state: SchedulerState, most: int) -> None:
        self.most = self.cap = most
        self.asked = self.strikes = 0
        self._state = state
        self._asked_before_strike = 0
        self._extra_tries = 0
        self._next_try = 0.0
        self._last_failure = ""
        self._why_capped: str | None = None

    @property
    def has_stopped(self) -> bool:
        return not self.cap or (self.strikes >= MOST_STRIKES and not self._extra_tries)

    @property
    def note(self) -> str | None:
        """Say why the pool asks for no more jobs, or waits before it does."""
        if self.cap and self.has_stopped:
            return (
                f"The pool has stopped asking for SLURM jobs, as {MOST_STRIKES} tries in a row "
                f"have failed. {self._last_failure} {_RESUME} makes it try again."
            )
        if self.cap and (wait := self._next_try - self._state.now) > 0:
            return f"{self._last_failure} The pool asks for no other job for {wait:.0f} s."
        return self._why_capped

    def allow(self, jobs: int) -> bool:
        """Return True if a pool that has so many jobs may ask for another."""
        return jobs < self.cap and not self.has_stopped and self._state.now >= self._next_try

    def count_request(self) -> int:
        """Return the new allocation's number."""
        self._extra_tries = max(0, self._extra_tries - 1)
        self.asked += 1
        return self.asked

    def strike(self, allocation: AllocationRecord, message: str) -> str | None:
        """Count a failure, and return the notice about it, unless it has been counted already."""
        if allocation.number <= self._asked_before_strike:
            return None
        self.strikes += 1
        self._asked_before_strike, self._last_failure = self.asked, message
        timeout = self._state.settings.host_timeout
        self._next_try = self._state.now + (timeout / 4 if self.strikes == 1 else timeout)
        return self.note

    def note_work(self, allocation: AllocationRecord) -> None:
        if allocation.number > self._asked_before_strike:
            self._clear_strikes()

    def note_good_end(self) -> None:
        """Allow one try in place of a job, as a site's cap on jobs may be what refused the rest."""
        self._extra_tries += self.strikes >= MOST_STRIKES

    def lower_cap(self, jobs: int, message: str) -> str:
        """Keep a cancelled job from being replaced, and return the notice about it."""
        self.cap = min(self.cap, jobs)
        keeps = f"at most {counted(self.cap, 'job')}" if self.cap else "no job"
        self._why_capped = f"{message} The pool now keeps {keeps}, until {_RESUME}."
        return self._why_capped

    def lift(self) -> None:
        self.cap, self._why_capped = self.most, None
        self._clear_strikes()

    def _clear_strikes(self) -> None:
        self.strikes = self._extra_tries = 0
        self._next_try = 0
