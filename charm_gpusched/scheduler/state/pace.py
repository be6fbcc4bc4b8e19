"""How fast a job's tasks go: the time that one takes, and how many end in a second."""

from dataclasses import dataclass


@dataclass(slots=True)
class Pace:
    """The rate leaves out loading the model, in the initializer or in a runner's first task.

    So its clock starts with the first success, and again with a runner's second task.
    """

    task_seconds: float | None = None
    """A cautious estimate of the next task's duration, or None before the first success."""
    mean_seconds: float | None = None
    _timed: int = 0
    _since: float | None = None
    _uncounted: int = 0
    """The number of ended tasks that began before `_since`."""
    _is_warm: bool = False

    def add_durations(self, seconds: float, count: int) -> None:
        """Note that `count` tasks have taken `seconds` each."""
        mean, self._timed = self.mean_seconds or 0, self._timed + count
        self.mean_seconds = mean + (seconds - mean) * count / self._timed
        # A slower time is believed at once and a faster one by halves: large batches are the risk.
        self.task_seconds = max(seconds, ((self.task_seconds or 0) + seconds) / 2)

    def add_successes(self, count: int, began: float, were_first: bool, ended_before: int) -> None:
        """Note tasks that have succeeded in one runner, and whether they were its first."""
        if self._since is None or not (were_first or self._is_warm):
            self._since, self._uncounted, self._is_warm = began, ended_before, not were_first
        elif were_first and self._is_warm and began < self._since:
            self._uncounted += count

    def rate(self, ended: int, opened: float, now: float) -> float:
        since = opened if self._since is None else self._since
        return max(ended - self._uncounted, 0) / max(now - since, 1e-9)
