"""Turns a run's events into lanes of bars, for the page and the trace to draw."""

import heapq
import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ...scheduler.task_names import TaskId
from ..records.events import Event
from ..records.record import StoredRun
from ..records.trials import load_trials
from .slurm_history import SlurmHistory

_ROUNDING = 5e-6  # The log keeps microseconds, so neighbours may seem to overlap by that much.
_NO_GPU = " (no GPU)"


class Bar(NamedTuple):
    """One attempt at a task, or a batch of successes that the log has folded together."""

    start: float
    end: float
    job: int
    item: int
    outcome: str = "done"
    tasks: int = 1

    @property
    def task_id(self) -> str:
        return f"{self.job}.{self.item}"


class Setback(NamedTuple):
    """An attempt that did not succeed."""

    bar: Bar
    attempt: int
    place: str
    message: str = ""
    traceback: str = ""


class Outage(NamedTuple):
    """A time in which a GPU could take no task."""

    start: float
    end: float
    state: str
    reason: str


class LossMark(NamedTuple):
    """The loss of a host or of PEs. Their outages and lost attempts carry the same message."""

    time: float
    message: str


@dataclass
class Lane:
    """A GPU, or the tasks of one host that use none."""

    id: str
    name: str = ""
    is_worker: bool = False
    bars: list[Bar] = field(default_factory=list)
    outages: list[Outage] = field(default_factory=list)
    since: float = -math.inf
    until: float = math.inf
    """The time for which it was the pool's: that of its SLURM job, or else the whole run."""

    def rows(self) -> list[list[Bar]]:
        """Arrange the bars in the fewest rows in which none overlap, each in the order of time."""
        rows: list[list[Bar]] = []
        occupied: list[tuple[float, int]] = []
        free: list[int] = []
        for bar in sorted(self.bars):
            while occupied and occupied[0][0] <= bar.start + _ROUNDING:
                heapq.heappush(free, heapq.heappop(occupied)[1])
            row = heapq.heappop(free) if free else len(rows)
            if row == len(rows):
                rows.append([])
            rows[row].append(bar)
            heapq.heappush(occupied, (bar.end, row))
        return rows

    def busy_seconds(self) -> float:
        busy, reached = 0.0, -math.inf
        for bar in sorted(self.bars):
            busy += max(0, bar.end - max(bar.start, reached))
            reached = max(reached, bar.end)
        return busy


class Timeline:
    """Everything that the report shows of a run."""

    def __init__(self, run: StoredRun) -> None:
        self.run = run
        self.status = status = run.status()
        events = list(run.events())
        self.trials = load_trials(run, status, events)
        self.start: float = status["started"]
        self.end: float = status["time"]
        self.lanes: dict[str, Lane] = {}
        self.functions: dict[int, str] = {}
        self.setbacks: list[Setback] = []
        self.losses: list[LossMark] = []
        self.slurm_jobs: dict[int, SlurmHistory] = {}
        self.unfinished: list[Setback] = []
        """The attempts that were running when the record ends."""
        self.folded_tasks = 0
        self.log_is_full = self.reports_are_full = False
        self._running = {(row["task"], row["attempt"]): row for row in status["running"]}
        for event in events:
            self._add(event)
        self._add_unfinished()
        self._settle_bounds()

    def _lane(self, lane_id: str) -> Lane:
        if lane_id not in self.lanes:
            self.lanes[lane_id] = Lane(lane_id)
        return self.lanes[lane_id]

    def _place(self, where: Event, bars: list[Bar]) -> str:
        """Add bars to the lanes that an event names, and return those names."""
        lane_ids = where["gpus"] or [where["host"] + _NO_GPU]
        for lane_id in lane_ids:
            self._lane(lane_id).bars += bars
        return ", ".join(lane_ids)

    def _add(self, event: Event) -> None:
        match event["event"]:
            case "run":
                self._add_workers(event["gpus"])
            case "allocation":
                history = SlurmHistory(asked=event["time"])
                self.slurm_jobs.setdefault(event["allocation"], history).add(event)
                self._add_workers(event.get("gpus", []))
                self.end = max(self.end, event["time"])
            case "job":
                self.functions[event["job"]] = event["function"]
            case "ran":
                jobs = itertools.repeat(event["job"])
                columns = event["starts"], event["ends"], jobs, event["indices"]
                self._place(event, list(map(Bar, *columns)))
            case "span":
                self._place(event, [_bar(event, "done", event["count"])])
                self.folded_tasks += event["count"]
            case "attempt" if not self._is_cut_off_by_the_end(event):
                bar = _bar(event, event["outcome"])
                place = self._place(event, [bar])
                texts = event["message"] or "", event["traceback"] or ""
                self.setbacks.append(Setback(bar, event["attempt"], place, *texts))
            case "gpu":
                self._change_state(self._lane(event["gpu"]).outages, event)
            case "lost":
                self.losses.append(LossMark(event["time"], event["message"]))
            case "full":
                self.log_is_full = True
            case "reports_full":
                self.reports_are_full = True
            case "end":
                self.end = event["time"]

    def _add_workers(self, gpus: list[Event]) -> None:
        for gpu in gpus:
            lane = self._lane(gpu["id"])
            lane.name, lane.is_worker = gpu["name"] or "", True

    @staticmethod
    def _change_state(outages: list[Outage], event: Event) -> None:
        if outages and outages[-1].end == math.inf:
            outages[-1] = outages[-1]._replace(end=event["time"])
        if event["state"] != "usable":
            outages.append(Outage(event["time"], math.inf, event["state"], event["reason"] or ""))

    def _is_cut_off_by_the_end(self, attempt: Event) -> bool:
        """Return True if the run's end cancelled this attempt, which then counts as unfinished."""
        is_named = (f"{attempt['job']}.{attempt['index']}", attempt["attempt"]) in self._running
        return is_named and attempt["outcome"] == "cancelled" and self.status["state"] == "ended"

    def _add_unfinished(self) -> None:
        """Add the status's running tasks, unless the log is newer and says how they ended."""
        seen = self.status["time"]
        bars = (bar for lane in self.lanes.values() for bar in lane.bars)
        done_since = {bar.task_id for bar in bars if bar.end > seen and bar.outcome == "done"}
        ended = {(setback.bar.task_id, setback.attempt) for setback in self.setbacks}
        for (task, attempt), row in self._running.items():
            if task not in done_since and (task, attempt) not in ended:
                job, item = TaskId.of(task)
                self.functions.setdefault(job, row["function"])
                bar = Bar(seen - row["seconds"], seen, job, item, "unfinished")
                self.unfinished.append(Setback(bar, attempt, self._place(row, [bar])))

    def _settle_bounds(self) -> None:
        """Widen the start and end to hold every bar: clocks differ, and a status may be old."""
        for lane in self.lanes.values():
            self.start = min([self.start, *(bar.start for bar in lane.bars)])
            self.end = max([self.end, *(bar.end for bar in lane.bars)])
            self.end = max([self.end, *(gap.start for gap in lane.outages)])
        jobs = {_host_of(gpu): job for job in self.slurm_jobs.values() for gpu in job.gpus}
        for lane in self.lanes.values():
            lane.since, lane.until = self.start, self.end
            if job := jobs.get(_host_of(lane.id)):
                pieces: list[Bar | Outage] = [*lane.bars, *lane.outages]
                lane.since = min([job.joined or self.start, *(piece.start for piece in pieces)])
                lane.until = max([job.ended or self.end, *(bar.end for bar in lane.bars)])
            lane.outages = [
                gap._replace(end=max(gap.start, min(gap.end, lane.until))) for gap in lane.outages
            ]


def _host_of(lane_id: str) -> str:
    return lane_id.removesuffix(_NO_GPU).partition(":")[0]


def _bar(event: Event, outcome: str, tasks: int = 1) -> Bar:
    return Bar(event["start"], event["end"], event["job"], event["index"], outcome, tasks)
