"""Decides which hosts and PEs are lost.

Each host's watchdog sends a `Heartbeat` several times a second, and the `Judge` in PE 0's watchdog
answers with a `Verdict`. A PE counts as lost only once nothing of it can still be running a task:

- A host that can be reached says so itself, after it has ended that PE's runners.
- One that cannot has a `HostLease`. It ends its own PEs when that runs out, and only
  `FENCE_SECONDS` later is it taken for lost.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

PERIOD = 0.25
"""Seconds between two heartbeats of a host."""
SILENT_SECONDS = 1.5
"""After a silence this long, a host gets no new work until it is heard again."""
FENCE_SECONDS = 3
"""Time for a host to kill its PEs and runners."""


class Heartbeat(NamedTuple):
    host: str
    sent: float
    """The send time, by the sender's clock."""
    stopped: Sequence[int] = ()
    ended: Sequence[int] = ()
    """PEs that will never run a task again, and whose runners have gone."""


class Verdict(NamedTuple):
    sent: float
    """The send time of the heartbeat being answered."""
    condemned: Sequence[int]
    """The PEs that the host is to end."""


class LossFinding(NamedTuple):
    """The judge has found these PEs of one host lost."""

    pes: Sequence[int]
    reason: str
    seconds: float
    """How long the PEs may already have been out of action."""


class Silence(NamedTuple):
    """A host has fallen silent, or is heard again."""

    host: str
    is_silent: bool


class HostLease:
    """A host's right to run tasks. Its times come from a `RunningClock`."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._renewed = 0.0

    def renew(self, verdict: Verdict) -> None:
        # From when the heartbeat left, which is before the judge began to count.
        self._renewed = max(self._renewed, verdict.sent)

    def has_expired(self, now: float) -> bool:
        return now - self._renewed > self._timeout


class Judge:
    """The only judge of what is lost. Its times come from a `RunningClock`."""

    def __init__(self, pes_by_host: Mapping[str, Sequence[int]], timeout: float) -> None:
        """`pes_by_host` must list PE 0's host first."""
        self._timeout = timeout
        self._home = next(iter(pes_by_host))
        self.own_pe = pes_by_host[self._home][0]
        """The PE that this judge reports to."""
        self._pes_by_host = pes_by_host
        self._living = {host: set(pes) for host, pes in pes_by_host.items()}
        self._heard = dict.fromkeys(pes_by_host, 0.0)
        self._silent: set[str] = set()
        self._stopped_since: dict[int, float] = {}
        self._scheduler_is_stopped = False
        self._condemned: dict[int, str] = {}
        self._ended: set[int] = set()
        self._announce_at = math.inf

    def condemn(self, pes: Iterable[int], reason: str) -> None:
        """Have these PEs ended by their hosts. They count as lost once that is done."""
        for pe in pes:
            self._condemned.setdefault(pe, reason)

    def observe(self, beat: Heartbeat, now: float) -> Verdict:
        living = self._living.get(beat.host, set())
        self._heard[beat.host] = now
        if beat.host == self._home:
            self._scheduler_is_stopped = self.own_pe in beat.stopped
        for pe in living:
            # Whoever has stopped PE 0 as well means the whole run.
            if pe not in beat.stopped or self._scheduler_is_stopped:
                self._stopped_since.pop(pe, None)
            elif now - self._stopped_since.setdefault(pe, now) > self._timeout:
                self.condemn([pe], f"stopped for {self._timeout:g} s (host_timeout)")
        if ended := living.intersection(beat.ended) - self._ended:
            self._ended |= ended
            # Others may have ended with it, and its tasks should not be sent to one of those.
            self._announce_at = min(self._announce_at, now + 2 * PERIOD)
        pes = self._pes_by_host[beat.host]
        return Verdict(beat.sent, [pe for pe in pes if pe in self._condemned or pe not in living])

    def take_news(self, now: float) -> list[Silence | LossFinding]:
        """Return what has changed since the last call."""
        news: list[Silence | LossFinding] = []
        is_due = now >= self._announce_at
        for host, living in list(self._living.items()):
            silence = 0 if host == self._home else now - self._heard[host]
            if silence > self._timeout + FENCE_SECONDS:
                reason = f"nothing has come from it for {self._timeout:g} s (host_timeout)"
                news.append(LossFinding(sorted(living), reason, silence))
                living.clear()
            elif is_due:
                news += self._take_ended(living)
            if not living:
                del self._living[host]
            elif (silence > SILENT_SECONDS) != (host in self._silent):
                self._silent ^= {host}
                news.append(Silence(host, host in self._silent))
        if is_due:
            self._announce_at = math.inf
        return news

    def _take_ended(self, living: set[int]) -> list[LossFinding]:
        by_reason: dict[str | None, list[int]] = {}
        for pe in sorted(living & self._ended):
            by_reason.setdefault(self._condemned.get(pe), []).append(pe)
        living -= self._ended
        return [
            LossFinding(pes, reason, self._timeout + FENCE_SECONDS)
            if reason
            else LossFinding(
                pes, f"the process{'es have' if pes[1:] else ' has'} died", FENCE_SECONDS
            )
            for reason, pes in by_reason.items()
        ]


class MuteHosts:
    """Finds hosts none of whose PEs answers PE 0, which heartbeats cannot show."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._counts: dict[str, int] = {}
        self._heard: dict[str, float] = {}

    def find(self, messages: Mapping[str, int], has_work: bool, now: float) -> list[str]:
        """Return the hosts whose count of messages has stood still too long while there is work."""
        for host, count in messages.items():
            if self._counts.get(host) != count or not has_work:
                self._counts[host], self._heard[host] = count, now
        return [host for host in messages if now - self._heard[host] > self._timeout]
