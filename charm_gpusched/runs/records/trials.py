"""Reads each task's label and reported metrics from a run's record."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .events import Event
from .record import Status


class StoredPoint(NamedTuple):
    """One recorded report. A number that is not finite is the text `nan`, `inf` or `-inf`."""

    time: float
    attempt: int
    rank: int
    step: float | None
    metrics: dict[str, Any]


@dataclass
class Trial:
    """What a record holds of one task's label and reports."""

    label: str = ""
    points: list[StoredPoint] = field(default_factory=list)
    """The reports of all attempts and ranks, in the order in which they came."""
    step: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    """The latest value of each metric, in the last attempt that reported."""
    stop: tuple[int, float | None] | None = None
    """The attempt and the step at which `on_report` first returned True."""

    @property
    def was_stopped(self) -> bool:
        """True if the last attempt was told to stop, and has reported no later step."""
        if not self.stop or not self.points:
            return False
        attempt, step = self.stop
        return attempt == self.points[-1].attempt and step in (None, self.step)

    def add(self, point: StoredPoint) -> None:
        if self.points and self.points[-1].attempt != point.attempt:
            self.step, self.metrics = None, {}
        self.points.append(point)
        self.step = self.step if point.step is None else point.step
        self.metrics.update(point.metrics)

    def update(self, row: Event) -> None:
        """Merge in a row of the status, which has unrecorded reports but may be out of date."""
        self.label = row["label"]
        if not self.points or self.points[-1].attempt < row["attempt"]:
            self.step, self.metrics = row["step"], dict(row["metrics"])
        elif None in (self.step, row["step"]) or self.step <= row["step"]:
            self.step = self.step if row["step"] is None else row["step"]
            self.metrics.update(row["metrics"])


def read_trials(status: Status, events: Iterable[Event]) -> dict[str, Trial]:
    """Return the trials by task id. Masses of quick tasks have none, and nor has format 1."""
    trials: defaultdict[str, Trial] = defaultdict(Trial)
    for event in events:
        if event["event"] == "labels":
            for index, label in zip(event["indices"], event["labels"], strict=True):
                trials[f"{event['job']}.{index}"].label = label
        elif event["event"] == "report":
            point = StoredPoint(*(event[name] for name in StoredPoint._fields))
            trials[f"{event['job']}.{event['index']}"].add(point)
        elif event["event"] == "stop":
            trials[f"{event['job']}.{event['index']}"].stop = event["attempt"], event["step"]
    for row in status["running"]:
        if "label" in row:
            trials[row["task"]].update(row)
    return dict(trials)
