"""Passes one runner's reports and output on to the scheduler, in batches of a bounded size."""

import pickle
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base.model.attempts import Point
from ..base.model.metrics import merged
from ..caller_state.log_forwarding import LogEntry, as_line
from ..runs.records.log_text import PIECE_BYTES, LogText
from ..runs.trials.reports import Progress, Question
from ..scheduler.messages import MetricsReported

BATCH_SECONDS = 0.2
KEPT_ONE_BY_ONE = 500
"""Of an attempt's reports. Later ones are merged, ever more of them as the attempt goes on."""
_SHARE_OF_AGE_MERGED = 0.01


class Logged(NamedTuple):
    """From a worker to the scheduler, for the record."""

    texts: list[LogText]


@dataclass
class _Reports:
    """Of one attempt."""

    attempt: tuple[int, int, int]
    began: float
    count: int = 0
    last_recorded: float = 0
    unsent: Point | None = None
    unrecorded: Point | None = None
    to_record: list[Point] = field(default_factory=list)

    def add(self, point: Point) -> None:
        self.count += 1
        self.unsent, self.unrecorded = _merge(self.unsent, point), _merge(self.unrecorded, point)
        gap = max(BATCH_SECONDS, (point.time - self.began) * _SHARE_OF_AGE_MERGED)
        if self.count <= KEPT_ONE_BY_ONE or point.time - self.last_recorded >= gap:
            self.record()

    def record(self) -> None:
        if point := self.unrecorded:
            self.to_record.append(point)
            self.unsent = self.unsent or point
            self.last_recorded, self.unrecorded = point.time, None


@dataclass
class _Text:
    """What one attempt has printed since the last batch, without the middle of a flood."""

    data: bytearray = field(default_factory=bytearray)
    skipped: int = 0

    def add(self, text: str) -> None:
        self.data += text.encode(errors="backslashreplace")
        if len(self.data) > 3 * PIECE_BYTES:
            self.skipped += len(self.data) - 2 * PIECE_BYTES
            del self.data[PIECE_BYTES:-PIECE_BYTES]


class ReportBatcher:
    """Any thread may use it."""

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
        self._reports: _Reports | None = None
        self._texts: dict[tuple[str, int], _Text] = {}
        self._last_record: object = None
        self._is_due = False

    def report(self, progress: Progress) -> None:
        with self._lock:
            if self._reports is None or self._reports.attempt != progress[:3]:
                self.end_reports()
                self._reports = _Reports(progress[:3], progress.point.time)
            self._reports.add(progress.point)
            self._send_soon()
        if progress.question is not None:
            self._tell_caller(progress.job, Question(self._runner, self._rank, progress))

    def log(self, task: str, attempt: int, text: str) -> None:
        with self._lock:
            self._texts.setdefault((task, attempt), _Text()).add(text)
            self._send_soon()

    def log_records(self, messages: Iterable[bytes]) -> None:
        """What a task logs is shown by the caller's handlers, and belongs in its log too."""
        for entry in map(pickle.loads, messages):
            # A record comes once for each logger on its way that has handlers.
            if isinstance(entry, LogEntry) and entry.attempt and entry.record != self._last_record:
                self._last_record = entry.record
                self.log(*entry.attempt, as_line(entry))

    def end_reports(self) -> None:
        """Before the scheduler hears that an attempt has ended, it must have its last report."""
        if self._reports:
            with self._lock:
                self._reports.record()
                self._send_reports()

    def flush(self) -> None:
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
            waiting, self._texts = self._texts, {}
            texts = []
            for (task, attempt), text in waiting.items():
                head, tail = bytes(text.data[:PIECE_BYTES]), bytes(text.data[PIECE_BYTES:])
                texts.append(LogText(task, attempt, self._rank, head))
                if tail:
                    texts.append(LogText(task, attempt, self._rank, tail, text.skipped))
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
