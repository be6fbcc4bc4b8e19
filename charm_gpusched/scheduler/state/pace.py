"""How fast a job's tasks end, without the time that its first model took to load."""

from dataclasses import dataclass


@dataclass
class Pace:
    """The clock starts with the first task that succeeds, which is after the initializer.

    A runner's first task of the job may load a model itself, so it starts again with a second.
    """

    since: float | None = None
    uncounted: int = 0
    """Tasks that have ended, and had begun before then."""
    is_warm: bool = False

    def note(self, ended: int, count: int, began: float, was_first: bool) -> None:
        """`count` tasks have succeeded in one runner, after `ended` others of the job had ended."""
        if self.since is None or not (was_first or self.is_warm):
            self.since, self.uncounted, self.is_warm = began, ended, not was_first
        elif was_first and self.is_warm and began < self.since:
            self.uncounted += count

    def rate(self, ended: int, opened: float, now: float) -> float:
        """Tasks a second."""
        since = opened if self.since is None else self.since
        return max(ended - self.uncounted, 0) / max(now - since, 1e-9)
