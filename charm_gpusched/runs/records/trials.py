"""Gathers all that a run's record says of each task."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...base.text import counted
from ...scheduler.task_names import TaskId
from ..trials.summaries import Summary
from .events import Event
from .record import Status, StoredRun, read_status


class StoredPoint(NamedTuple):
    """One recorded report. A number that is not finite is the text `nan`, `inf` or `-inf`."""

    time: float
    attempt: int
    rank: int
    step: float | None
    metrics: dict[str, Any]


class _RankRecord(NamedTuple):
    """Where and when one rank has run an attempt. A task without a group has one rank."""

    host: str
    gpus: list[str]
    start: float
    end: float
    gpu_memory: int | None = None
    result: Summary = None


@dataclass(slots=True)
class Trial:
    """What a record holds of one task. Its time and its place are those of its last attempt."""

    function: str = ""
    label: str = ""
    outcome: str = ""
    """One of done, restored, failed, cancelled, running, queued, unfinished and unknown."""
    error: str = ""
    exit_status: int = 1
    """What a shell would give for it, if it has not succeeded."""
    attempt: int = 0
    parameters: dict[str, Any] = field(default_factory=dict)
    """The parts of its item, under names such as "item.lr", or the whole as "item"."""
    result: dict[str, Any] = field(default_factory=dict)
    """The parts of its result, under names such as "result.score", or the whole as "result"."""
    is_described: bool = False
    """False if the record had no room for its parameters, or its format has none."""
    key: str | None = None
    """The name of its result in a checkpoint."""
    saved_by: str | None = None
    """The run that computed its result, if this one has restored it."""
    ranks: dict[int, _RankRecord] = field(default_factory=dict)
    points: list[StoredPoint] = field(default_factory=list)
    """The reports of all attempts and ranks, in the order in which they came."""
    step: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    """The latest value of each metric, in the last attempt that reported."""
    stop: tuple[int, float | None] | None = None
    """The attempt and the step at which `on_report` first returned True."""

    @property
    def host(self) -> str | None:
        return self.ranks[min(self.ranks)].host if self.ranks else None

    @property
    def gpus(self) -> list[str]:
        return list(dict.fromkeys(gpu for n in sorted(self.ranks) for gpu in self.ranks[n].gpus))

    @property
    def start(self) -> float | None:
        return min((rank.start for rank in self.ranks.values()), default=None)

    @property
    def seconds(self) -> float | None:
        return max((round(rank.end - rank.start, 6) for rank in self.ranks.values()), default=None)

    @property
    def gpu_memory(self) -> int | None:
        """The most bytes that it was seen to hold on any one GPU."""
        return max((rank.gpu_memory or 0 for rank in self.ranks.values()), default=0) or None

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

    def ran(self, attempt: int, rank: int, record: _RankRecord) -> None:
        if attempt != self.attempt:
            self.attempt, self.ranks, self.outcome, self.error = attempt, {}, "", ""
        self.ranks[rank] = record

    def fail(self, event: Event) -> None:
        """End it as an `attempt` or `ended` event says, which is as failed or as cancelled."""
        self.outcome, self.error, self.result = event["outcome"], event["message"] or "", {}
        self.exit_status = event.get("exit_status", 1)


def read_trials(status: Status, events: Iterable[Event]) -> dict[str, Trial]:
    """Return every task that the record names, by its id and in order."""
    reader = _TrialReader(status)
    for event in events:
        reader.add(event)
    return reader.finish()


def load_trials(run: StoredRun, status: Status, events: Iterable[Event]) -> dict[str, Trial]:
    """Like `read_trials`, but a restored task gets its attempt from the run that computed it."""
    trials = read_trials(status, events)
    by_origin: defaultdict[str, dict[str | None, Trial]] = defaultdict(dict)
    for trial in trials.values():
        if trial.saved_by:
            by_origin[trial.saved_by][trial.key] = trial
    for run_id, restored in by_origin.items():
        for earlier in _computed_by(StoredRun(run.folder.parent, run_id)):
            if earlier.key in restored:
                trial = restored[earlier.key]
                for name in "attempt", "ranks", "stop", "points", "step", "metrics":
                    setattr(trial, name, getattr(earlier, name))
    return trials


def describe_lost_origins(trials: Iterable[Trial]) -> str | None:
    """Say how many restored tasks `load_trials` has found in no earlier record, if any."""
    if count := sum(trial.outcome == "restored" and not trial.ranks for trial in trials):
        return (
            f"The metrics and times of {counted(count, 'restored task')} are missing, as the "
            "record of the run that computed the results is deleted, or of an older format."
        )
    return None


def _computed_by(run: StoredRun) -> Iterator[Trial]:
    with contextlib.suppress(OSError):  # Its record may have been deleted.
        if status := read_status(run.folder.parent, run.id):
            trials = read_trials(status, run.events()).values()
            yield from (trial for trial in trials if trial.outcome == "done")


class _TrialReader:
    """Builds the trials from one event after another. __init__.py lists the events."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._trials: defaultdict[tuple[int, int], Trial] = defaultdict(Trial)
        self._functions: dict[int, str] = {}
        self._next_attempts: dict[tuple[int, int], int] = {}
        self._endings: dict[tuple[int, int | None], Event] = {}
        """The `ended` events by job and index. An index of None is the rest of its job."""
        self._is_whole = True

    def add(self, event: Event) -> None:
        job, index = event.get("job", 0), event.get("index", 0)
        match event["event"]:
            case "job":
                self._functions[job] = event["function"]
            case "tasks" | "restored" | "labels":
                self._add_descriptions(event)
            case "ran":
                self._add_successes(event)
            case "span" if event["count"] == 1:
                times = {"starts": [event["start"]], "ends": [event["end"]]}
                self._add_successes({**event, **times, "indices": [index]})
            case "attempt":
                self._add_setback(self._trials[job, index], event)
                self._next_attempts[job, index] = event["attempt"] + 1
            case "ended":
                self._endings[job, index] = event
            case "report":
                point = StoredPoint(*(event[name] for name in StoredPoint._fields))
                self._trials[job, index].add(point)
            case "stop":
                self._trials[job, index].stop = event["attempt"], event["step"]
            case "full" | "tasks_full":
                self._is_whole = False

    def finish(self) -> dict[str, Trial]:
        is_live = self._status["state"] == "running"
        for row in self._status["running"]:
            self._add_running(row, "running" if is_live else "unfinished")
        pending = ("queued" if is_live else "unfinished") if self._is_whole else "unknown"
        trials = {}
        for (job, index), trial in sorted(self._trials.items()):
            ending = self._endings.get((job, index))
            if not ending and trial.outcome in ("", "running", "unfinished"):
                ending = self._endings.get((job, None))
            if ending:  # It counts more than a success, which may have crossed a cancellation.
                trial.fail(ending)
            trial.function, trial.outcome = self._functions.get(job, ""), trial.outcome or pending
            trials[f"{job}.{index}"] = trial
        return trials

    def _add_descriptions(self, event: Event) -> None:
        for at, index in enumerate(event["indices"]):
            trial = self._trials[event["job"], index]
            trial.label = event["labels"][at]
            if "parameters" in event:
                trial.parameters = _columns("item", event["parameters"][at])
                trial.is_described = True
            if "keys" in event:
                trial.key = event["keys"][at]
            if "saved_by" in event:
                trial.outcome, trial.saved_by = "restored", event["saved_by"][at]
                trial.result = _columns("result", event["results"][at])

    def _add_successes(self, event: Event) -> None:
        job, memory = event["job"], event.get("gpu_memory")
        results = event.get("results") or [None] * len(event["indices"])
        for index, start, end, result in zip(
            event["indices"], event["starts"], event["ends"], results, strict=True
        ):
            trial = self._trials[job, index]
            attempt = event.get("attempt", self._next_attempts.get((job, index), 0))
            record = _RankRecord(event["host"], event["gpus"], start, end, memory, result)
            trial.ran(attempt, event.get("rank", 0), record)
            memory = None  # It is the first task's.
            if "ranks_left" not in event:
                trial.outcome, trial.result = "done", _columns("result", result)
            elif event["ranks_left"] == 0:
                trial.outcome = "done"
                for rank in sorted(trial.ranks):
                    trial.result |= _columns(f"result.{rank}", trial.ranks[rank].result)

    @staticmethod
    def _add_setback(trial: Trial, event: Event) -> None:
        where = event["host"], event["gpus"], event["start"], event["end"], event.get("gpu_memory")
        trial.ran(event["attempt"], event.get("rank", 0), _RankRecord(*where))
        if event["outcome"] in ("failed", "cancelled") and trial.outcome != "failed":
            trial.fail(event)

    def _add_running(self, row: Event, outcome: str) -> None:
        task = TaskId.of(row["task"])
        trial, seen = self._trials[task], self._status["time"]
        self._functions.setdefault(task.job, row["function"])
        if "label" in row:
            trial.update(row)
        # The log may be newer than the status. What the run's end has cancelled is unfinished.
        if trial.outcome not in ("done", "failed") and trial.attempt <= row["attempt"]:
            where = row["host"], row["gpus"], seen - row["seconds"], seen, row.get("gpu_memory")
            trial.attempt, trial.ranks = row["attempt"], {0: _RankRecord(*where)}
            trial.outcome, trial.error = outcome, ""


def _columns(name: str, summary: Summary) -> dict[str, Any]:
    """Return the values of a summary under their full names."""
    if isinstance(summary, dict):
        return {f"{name}.{key}": _restored(value) for key, value in summary.items()}
    return {} if summary is None else {name: _restored(summary)}


def _restored(value: Summary) -> Any:
    return float(value[0]) if isinstance(value, list) else value
