"""Turns what tasks print into whole lines, each marked with its task and GPU."""

import codecs
import math
import time
from collections.abc import Callable
from typing import NamedTuple

_LONGEST_HELD = 16 << 10
"""The length from which an unfinished line is shown at once."""
_REDRAWS_HELD = 4
"""Enough redraws of a line to see a progress bar behind the blanks that have wiped it."""
_CURSOR_UP = "\x1b[A"
BAR_SECONDS = 5
"""How often a progress bar is shown."""


class TaskOutput(NamedTuple):
    """Text for the standard output or error of a task's caller."""

    text: str
    mark: str
    """The text to put before each line. It is empty if lines are not marked."""
    is_error: bool


class OutputSource(NamedTuple):
    """Whose output something is."""

    job: int
    is_setup: bool
    """True while the runner loads the job's function and runs its initializer."""
    task: int | None = None
    attempt: int = 0


class LineBuffer:
    """Holds text back until its line is complete."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show = show
        self._held = ""
        self._mid_line = False

    @property
    def holds_text(self) -> bool:
        return bool(self._held)

    def take(self, text: str) -> None:
        lines, newline, self._held = (self._held + text).rpartition("\n")
        self._pass_on(lines + newline)
        if len(self._held) > _LONGEST_HELD:
            LineBuffer.flush(self)

    def flush(self) -> None:
        """Show an unfinished line as far as it has come."""
        text, self._held = self._held, ""
        self._pass_on(text)

    def end_line(self) -> None:
        """Finish an unfinished line with a line break."""
        if self._held or self._mid_line:
            self.take("\n")

    def _pass_on(self, text: str) -> None:
        if text:
            self._mid_line = not text.endswith("\n")
            self._show(text)


class BarFlattener(LineBuffer):
    """A line buffer that turns a progress bar into an ordinary line now and then.

    Bars of several tasks would otherwise draw over each other and their marks, and fill the logs.
    """

    _last_bar, _last_bar_time = "", -math.inf

    @property
    def holds_text(self) -> bool:
        return bool(self._held) and not self._was_shown(self._held)

    def take(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if "\r" in text or _CURSOR_UP in text:
            while _CURSOR_UP + "\n" in text:  # This is how tqdm comes back to an inner bar.
                text = text.replace(_CURSOR_UP + "\n", "")
            *lines, rest = text.split("\n")
            if self._mid_line and "\r" in (lines or [rest])[0].rstrip("\r"):
                self._pass_on("\n")
            if "\r" in rest:
                rest = "\r" + "\r".join(rest.split("\r")[-_REDRAWS_HELD:])
            shown = [_last_drawn(line) for line in lines if not self._was_shown(line)]
            text = "\n".join([*shown, rest])
        super().take(text)

    def flush(self) -> None:
        if "\r" not in self._held:
            super().flush()
        elif self.holds_text and time.monotonic() - self._last_bar_time >= BAR_SECONDS:
            self._last_bar, self._last_bar_time = _last_drawn(self._held), time.monotonic()
            self._pass_on(self._last_bar + "\n")

    def end_line(self) -> None:
        super().end_line()
        self._last_bar, self._last_bar_time = "", -math.inf

    def _was_shown(self, line: str) -> bool:
        return "\r" in line.rstrip("\r") and _last_drawn(line) in (self._last_bar, "")


def _last_drawn(line: str) -> str:
    """Return the last text that was drawn on a line, even if it has been wiped since."""
    drawn = line.replace(_CURSOR_UP, "").split("\r")
    return next((text for text in reversed(drawn) if text.strip()), "")


class OutputStream:
    """Passes a runner's standard output, or its standard error, to the caller and to task logs."""

    def __init__(
        self,
        write: Callable[[str, str], None],
        place: str | None,
        log: Callable[[str, int, str], None],
    ) -> None:
        """`write` takes text and its mark, and `log` a task id, an attempt and text.

        Without a `place`, lines are not marked.
        """
        self._buffers: list[LineBuffer] = [BarFlattener(self._log_and_mark)]
        if place is None:
            self._buffers.append(LineBuffer(lambda text: write(text, "")))
        self._write = write
        self._place = place
        self._log = log
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._source: OutputSource | None = None

    @property
    def holds_text(self) -> bool:
        return any(buffer.holds_text for buffer in self._buffers)

    def feed(self, data: bytes, source: OutputSource) -> None:
        if source != self._source:
            self.end_line()
            self._source = source
        self._take(self._decoder.decode(data))

    def flush(self) -> None:
        """Show an unfinished line as far as it has come."""
        for buffer in self._buffers:
            buffer.flush()

    def end_line(self) -> None:
        """Finish an unfinished line, as whoever was printing it has ended."""
        if self._source:
            self._take(self._decoder.decode(b"", final=True))
            for buffer in self._buffers:
                buffer.end_line()
            self._source = None

    def _take(self, text: str) -> None:
        for buffer in self._buffers:
            buffer.take(text)

    def _log_and_mark(self, text: str) -> None:
        assert self._source
        job, is_setup, task, attempt = self._source
        if task is not None:
            self._log(f"{job}.{task}", attempt, text)
        if self._place is not None:
            self._write(text, f"[{job}.{'setup' if is_setup else task} {self._place}] ")


class LineMarker:
    """Puts the marks on the lines of one of the caller's streams, which all tasks share."""

    def __init__(self) -> None:
        self._open_line = ""
        """The mark of the last line, if that is unfinished."""

    def marked(self, text: str, mark: str) -> str:
        """Return what to write for a task's text. It ends another task's unfinished line."""
        start = "" if self._open_line == mark else "\n" + mark if self._open_line else mark
        self._open_line = "" if text.endswith("\n") else mark
        return start + text[:-1].replace("\n", "\n" + mark) + text[-1]
