"""Passes one runner's reports and output on to the scheduler, in batches."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base.model.attempts import Point
from ..base.model.metrics import merged
from ..caller_state.surroundings.log_forwarding import LogEntry, as_line
from ..runs.records.log_text import LogText
from ..runs.trials.reports import Question, TaskReport
from ..scheduler.messages import MetricsReported

BATCH_SECONDS = 0.2
KEPT_ONE_BY_ONE = 500
"""How many of an attempt's reports are recorded singly. Later ones are merged, ever more so."""
_SHARE_OF_AGE_MERGED = 0.01


class Logged(NamedTuple):
    """Carries tasks' output from a worker to the scheduler, which writes it to their logs."""

    texts: list[LogText]


@dataclass
class _AttemptReports:
    """The reports of one attempt that have yet to be sent or recorded."""

    attempt: tuple[int, int, int]
    """The job, the task's index and the attempt's number."""
    began: float
    count: int = 0
    last_recorded: float = 0
    unsent: Point | None = None
    """All reports since the last batch, merged, for the live status."""
    unrecorded: Point | None = None
    """All reports since the last point of the recorded curve, merged."""
    to_record: list[Point] = field(default_factory=list)

    def add(self, point: Point) -> None:
        self.count += 1
        self.unsent, self.unrecorded = _merge(self.unsent, point), _merge(self.unrecorded, point)
        gap = max(BATCH_SECONDS, (point.time - self.began) * _SHARE_OF_AGE_MERGED)
        if self.count <= KEPT_ONE_BY_ONE or point.time - self.last_recorded >= gap:
            self.record()

    def record(self) -> None:
        """Make a point of the curve out of the reports that are not part of one yet."""
        if point := self.unrecorded:
            self.to_record.append(point)
            self.unsent = self.unsent or point
            self.last_recorded, self.unrecorded = point.time, None


class ReportBatcher:
    """Gathers reports and output for `BATCH_SECONDS` at a time. Any thread may use it."""

    def __init__(
        self,
        runner: int,
        rank: int,
        tell_scheduler: Callable[[object], None],
        tell_caller: Callable[[int, object], None],
        call_later: Callable[[float, Callable[[], None]], object],
    ) -> None:
        self._runner, self._rank = runner, rank
        self._tell_scheduler = tell_scheduler
        self._tell_caller = tell_caller
        self._call_later = call_later
        self._lock = threading.RLock()
        self._reports: _AttemptReports | None = None
        self._texts: defaultdict[tuple[str, int], bytearray] = defaultdict(bytearray)
        self._last_record: object = None
        self._is_due = False

    def report(self, report: TaskReport) -> None:
        """Add a report to the batch. A question for `on_report` also goes to the caller at once."""
        attempt = report.job, report.task, report.attempt
        with self._lock:
            if self._reports is None or self._reports.attempt != attempt:
                self.end_reports()
                self._reports = _AttemptReports(attempt, report.point.time)
            self._reports.add(report.point)
            self._send_soon()
        if report.question is not None:
            self._tell_caller(report.job, Question(self._runner, self._rank, report))

    def log(self, task: str, attempt: int, text: str) -> None:
        """Add text to the log of an attempt."""
        with self._lock:
            self._texts[task, attempt] += text.encode(errors="backslashreplace")
            self._send_soon()

    def log_records(self, messages: Iterable[object]) -> None:
        """Add the `logging` records among these messages to the logs of their attempts."""
        for entry in messages:
            # A record comes once for each logger on its way that has handlers.
            if isinstance(entry, LogEntry) and entry.attempt and entry.record != self._last_record:
                self._last_record = entry.record
                self.log(*entry.attempt, as_line(entry))

    def end_reports(self) -> None:
        """Send an attempt's last reports, which the scheduler must have before its outcome."""
        if self._reports:
            with self._lock:
                self._reports.record()
                self._send_reports()

    def flush(self) -> None:
        """Send all reports and output now."""
        self.end_reports()
        self._send()

    def _send_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._call_later(BATCH_SECONDS, self._send)

    def _send(self) -> None:
        with self._lock:
            self._is_due = False
            self._send_reports()
            texts = [LogText(*key, self._rank, bytes(data)) for key, data in self._texts.items()]
            self._texts.clear()
            if texts:
                self._tell_scheduler(Logged(texts))

    def _send_reports(self) -> None:
        if (reports := self._reports) and (latest := reports.unsent):
            to_record, reports.to_record, reports.unsent = reports.to_record, [], None
            event = MetricsReported(self._runner, *reports.attempt, self._rank, latest, to_record)
            self._tell_scheduler(event)


def _merge(earlier: Point | None, later: Point) -> Point:
    if earlier is None:
        return later
    step = earlier.step if later.step is None else later.step
    return Point(later.time, step, merged(earlier.metrics, later.metrics))
