"""How a job's setup has fared on each host: loading the script, function and initializer."""

from dataclasses import dataclass, field

from ...base.model.attempts import Failure

DELAYS = (0, 1, 3, 9)
"""Seconds before each try on one host, so that the tries outlast a short outage of storage."""


@dataclass(eq=False)
class SetupRecord:
    has_worked: bool = False
    failed_tries: dict[str, int] = field(default_factory=dict)
    """By host, since it last worked there. Runners that start side by side are one try."""
    last_failure: Failure | None = None
    needs_cold_start: bool = False
    """A spare has given up, so the job gets no more."""

    @property
    def left_out(self) -> frozenset[str]:
        """The hosts on which the job starts no more runners."""
        return frozenset(host for host, n in self.failed_tries.items() if n >= len(DELAYS))

    def delay_on(self, host: str) -> float:
        return DELAYS[min(self.failed_tries.get(host, 0), len(DELAYS) - 1)]
