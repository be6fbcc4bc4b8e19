"""Forwards what a runner's tasks print, log and report, to their caller and to the run's record."""

from collections.abc import Sequence
from functools import partial

from ..base.model.attempts import RunnerSpec
from .output import OutputSource, OutputStream, TaskOutput
from .report_batcher import ReportBatcher
from .services import WorkerServices

_PARTIAL_LINE_SECONDS = 0.2
"""How long an unfinished line waits for its end before it is shown."""
_STARTUP_BYTES_KEPT = 4096


class TaskForwarder:
    """Takes all that comes from one runner process, other than its results."""

    def __init__(self, worker: WorkerServices, runner: int, spec: RunnerSpec) -> None:
        self._worker = worker
        self._runner = runner
        self._job: int | None = None
        self._unsent: list[object] = []
        self._flush_is_due = False
        rank = spec.rank.rank if spec.rank else 0
        self.batcher = ReportBatcher(
            runner, rank, worker.tell_scheduler, worker.tell_caller, worker.loop.call_later
        )
        place = (",".join(spec.place.devices) or spec.place.host) if worker.label_output else None
        self._streams = {
            is_error: OutputStream(partial(self._show, is_error), place, self.batcher.log)
            for is_error in (False, True)
        }
        self.awaits_caller = False
        """True while the caller has yet to catch up, and the runner's pipes must not be read."""
        self.startup_errors = b""
        """The end of what the runner wrote to standard error as it started."""

    def begin_job(self, job: int) -> None:
        """Send messages to this job's caller from now on, and any that have had no caller yet."""
        self._job = job
        self._send([])

    def take_messages(self, messages: Sequence[object]) -> None:
        """Forward log records and notices."""
        self.batcher.log_records(messages)
        self._send(messages)

    def take_output(self, data: bytes, is_error: bool, source: OutputSource | None) -> None:
        """Forward output. Without a source it is the top level's, which the PEs have shown."""
        if source:
            self._streams[is_error].feed(data, source)
            self._flush_soon()
        elif is_error:
            self.startup_errors = (self.startup_errors + data)[-_STARTUP_BYTES_KEPT:]

    def end_attempt(self) -> None:
        """Send the last line and the last report of an attempt. Call this before its result."""
        for stream in self._streams.values():
            stream.end_line()
        self.batcher.end_reports()

    def _show(self, is_error: bool, text: str, mark: str) -> None:
        self._send([TaskOutput(text, mark, is_error)])

    def _send(self, messages: Sequence[object]) -> None:
        self._unsent += messages
        if self._unsent and self._job is not None:
            unsent, self._unsent = self._unsent, []
            self.awaits_caller |= self._worker.send_messages(self._job, self._runner, unsent)

    def _flush_soon(self) -> None:
        if not self._flush_is_due and any(s.holds_text for s in self._streams.values()):
            self._flush_is_due = True
            self._worker.loop.call_later(_PARTIAL_LINE_SECONDS, self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        for stream in self._streams.values():
            stream.flush()
        self._flush_soon()
