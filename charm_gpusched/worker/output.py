"""Passes a runner's stdout or stderr on in whole lines, each marked with its task and GPU."""

import codecs
import math
import re
import time
from collections.abc import Callable

from .protocol import LABEL_END, LABEL_START

_LABEL = re.escape(LABEL_START.decode()) + "([0-9a-z.]+)" + re.escape(LABEL_END.decode())
_LABELS = re.compile(f"(?:{_LABEL})+")
_LONGEST_HELD = 16 << 10
_REDRAWS_HELD = 4
"""Enough to see a bar behind the blanks that have wiped it."""
_UP = "\x1b[A"
BAR_SECONDS = 5
"""How often a progress bar is shown."""


class Lines:
    """Gathers text into lines."""

    def __init__(self, show: Callable[[str, bool], None]) -> None:
        """`show` takes text, and whether that starts a line."""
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
            Lines.flush(self)

    def flush(self) -> None:
        """Show an unfinished line."""
        text, self._held = self._held, ""
        self._pass_on(text)

    def end(self) -> None:
        if self._held or self._mid_line:
            self.take("\n")

    def _pass_on(self, text: str) -> None:
        if text:
            starts_line, self._mid_line = not self._mid_line, not text.endswith("\n")
            self._show(text, starts_line)


class PlainLines(Lines):
    """A progress bar, which redraws its line, becomes a line of its own now and then.

    Bars of several tasks would otherwise draw over each other and their marks, and fill the logs.
    """

    _last_bar, _last_bar_time = "", -math.inf

    @property
    def holds_text(self) -> bool:
        return bool(self._held) and not self._was_shown(self._held)

    def take(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if "\r" in text or _UP in text:
            while _UP + "\n" in text:  # So tqdm comes back to an inner bar.
                text = text.replace(_UP + "\n", "")
            *lines, rest = text.split("\n")
            if self._mid_line and "\r" in (lines or [rest])[0].rstrip("\r"):
                self._pass_on("\n")
            if "\r" in rest:
                rest = "\r" + "\r".join(rest.split("\r")[-_REDRAWS_HELD:])
            shown = [_as_it_looks(line) for line in lines if not self._was_shown(line)]
            text = "\n".join([*shown, rest])
        super().take(text)

    def flush(self) -> None:
        if "\r" not in self._held:
            super().flush()
        elif self.holds_text and time.monotonic() - self._last_bar_time >= BAR_SECONDS:
            self._last_bar, self._last_bar_time = _as_it_looks(self._held), time.monotonic()
            self._pass_on(self._last_bar + "\n")

    def end(self) -> None:
        super().end()
        self._last_bar, self._last_bar_time = "", -math.inf

    def _was_shown(self, line: str) -> bool:
        return "\r" in line.rstrip("\r") and _as_it_looks(line) in (self._last_bar, "")


def _as_it_looks(line: str) -> str:
    """What was last drawn there, even if it has been wiped since."""
    drawn = line.replace(_UP, "").split("\r")
    return next((text for text in reversed(drawn) if text.strip()), "")


class Output:
    def __init__(
        self, write: Callable[[str], None], place: str | None, log: Callable[[str, int, str], None]
    ) -> None:
        """Without a place, lines pass as they are. `log` takes a task, its attempt and text."""
        self.boot_text = ""
        """The end of what the script's top level printed, which the user has seen from the PEs."""
        self._lines: list[Lines] = [PlainLines(self._show)]
        if place is None:
            self._lines.append(Lines(lambda text, _: write(text)))
        self._write = write
        self._place = place
        self._log = log
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._label: list[str] = []

    @property
    def holds_text(self) -> bool:
        return any(lines.holds_text for lines in self._lines)

    def feed(self, data: bytes) -> None:
        """Takes all that the pipe held, so no label is cut in two."""
        first, *rest = _LABELS.split(self._decoder.decode(data))
        self._take(first)
        for label, text in zip(rest[::2], rest[1::2], strict=True):
            self.end_line()
            self._label = label.split(".")
            self._take(text)

    def flush(self) -> None:
        for lines in self._lines:
            lines.flush()

    def end_line(self) -> None:
        for lines in self._lines:
            lines.end()

    def _take(self, text: str) -> None:
        if not self._label:
            self.boot_text = (self.boot_text + text)[-4096:]
        elif text:
            for lines in self._lines:
                lines.take(text)

    def _show(self, text: str, starts_line: bool) -> None:
        job, index, *more = self._label
        if more:
            self._log(f"{job}.{index}", int(more[0]), text)
        if self._place is not None:
            mark = f"[{job}.{'setup' if 'setup' in more else index} {self._place}] "
            self._write(mark * starts_line + text[:-1].replace("\n", "\n" + mark) + text[-1])
