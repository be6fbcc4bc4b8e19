"""Shows a running program's output: straight through, or above live progress bars."""

import contextlib
import os
import select
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..records.record import Status, read_status
from .progress import progress_line

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_REFRESH_SECONDS = 0.25
_QUIET_SECONDS = 3
"""A job that is over by then never shows a bar."""
_MOST_BARS = 8


def is_terminal() -> bool:
    return os.isatty(1) and os.isatty(2) and os.environ.get("TERM", "dumb") != "dumb"


class Streams:
    """Writes to our own standard output and error, byte for byte."""

    def write(self, descriptor: int, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:  # Another program has made our terminal non-blocking.
                select.select([], [descriptor], [])


class LiveBars(Streams):
    """Writes to a terminal, and keeps a bar for each long job at its bottom."""

    def __init__(self, state_dir: Path, run_id: str) -> None:
        from rich.console import Console

        self._run = state_dir, run_id
        self._console = Console()
        self._live: Live | None = None
        self._lock = threading.RLock()
        self._over = threading.Event()
        self._painter = threading.Thread(target=self._paint, daemon=True)
        self._in_mid_line = False
        self._held_back = b""

    def __enter__(self) -> "LiveBars":
        self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._painter.join()

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Remove the bars and restore the cursor meanwhile, as when the shell gets the terminal."""
        with self._lock:
            self._hide()
            yield

    def write(self, descriptor: int, data: bytes) -> None:
        from rich.segment import Segment, Segments

        with self._lock:
            if self._live is None:
                self._pass_through(data)
                return
            # The bars are redrawn over an unfinished line, so that has to wait for its end.
            lines, newline, self._held_back = (self._held_back + data).rpartition(b"\n")
            if newline:
                text = (lines + newline).decode(self._console.encoding, "replace")
                self._console.print(Segments([Segment(text)]), crop=False, end="")

    def _pass_through(self, data: bytes) -> None:
        if data:
            super().write(1, data)
            self._in_mid_line = not data.endswith(b"\n")

    def _paint(self) -> None:
        while not self._over.wait(_REFRESH_SECONDS):
            if bars := _bars(read_status(*self._run)):
                self._show(bars)
            else:
                self._hide()
        self._hide()

    def _show(self, bars: "RenderableType") -> None:
        from rich.live import Live

        with self._lock:
            if self._live is None:
                if self._in_mid_line:
                    self._pass_through(b"\n")
                # A restarted Live would erase as many lines as it last had.
                self._live = Live(console=self._console, auto_refresh=False, transient=True)
                self._live.start()
            self._live.update(bars, refresh=True)

    def _hide(self) -> None:
        with self._lock:
            if self._live is not None:
                self._live.stop()
                self._pass_through(self._held_back)
                self._live, self._held_back = None, b""


def _bars(status: Status | None) -> "RenderableType | None":
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    if status is None or status["state"] != "running":
        return None
    table = Table.grid(padding=(0, 1))
    jobs = [job for job in status["jobs"] if job["progress"] and job["seconds"] > _QUIET_SECONDS]
    for job in jobs[:_MOST_BARS]:
        table.add_row(
            ProgressBar(job["total"], job["done"] + job["failed"] + job["cancelled"], width=20),
            Text(progress_line(job, status), no_wrap=True, overflow="ellipsis"),
        )
    return table if jobs else None
