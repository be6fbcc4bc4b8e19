"""Passes a runner's stdout or stderr on in whole lines, each marked with its task and GPU."""

import codecs
import re
from collections.abc import Callable

from .protocol import LABEL_END, LABEL_START

_LABEL = re.escape(LABEL_START.decode()) + "([0-9a-z.]+)" + re.escape(LABEL_END.decode())
_LABELS = re.compile(f"(?:{_LABEL})+")
_LONGEST_HELD = 16 << 10


class Output:
    def __init__(self, write: Callable[[str], None], place: str | None) -> None:
        """Without a place, lines pass unmarked."""
        self.boot_text = ""
        """The end of what the script's top level printed, which the user has seen from the PEs."""
        self._write = write
        self._place = place
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._label: str | None = None
        self._held = ""
        self._mid_line = False

    @property
    def holds_text(self) -> bool:
        return bool(self._held)

    def feed(self, data: bytes) -> None:
        """Takes all that the pipe held, so no label is cut in two."""
        first, *rest = _LABELS.split(self._decoder.decode(data))
        self._take(first)
        for label, text in zip(rest[::2], rest[1::2], strict=True):
            self.end_line()
            self._label = label
            self._take(text)

    def flush(self) -> None:
        """Show an unfinished line, such as a progress bar."""
        text, self._held = self._held, ""
        self._show(text)

    def end_line(self) -> None:
        if self._held or self._mid_line:
            self._take("\n")

    def _take(self, text: str) -> None:
        if self._label is None:
            self.boot_text = (self.boot_text + text)[-4096:]
        elif text:
            lines, newline, self._held = (self._held + text).rpartition("\n")
            self._show(lines + newline)
            if len(self._held) > _LONGEST_HELD:
                self.flush()

    def _show(self, text: str) -> None:
        if not text:
            return
        starts_line, self._mid_line = not self._mid_line, not text.endswith("\n")
        if self._place is not None:
            mark = f"[{self._label} {self._place}] "
            text = mark * starts_line + text[:-1].replace("\n", "\n" + mark) + text[-1]
        self._write(text)
