"""Where a running program's output goes: straight through, or above live progress bars."""

import codecs
import os
import select
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.progress import progress_line
from ..store.runs import Status, read_status

if TYPE_CHECKING:
    from rich.console import RenderableType

_REFRESH_SECONDS = 0.25
_QUIET_SECONDS = 3
"""A job that is over by then never shows a bar."""
_MOST_BARS = 8


def is_terminal() -> bool:
    return os.isatty(1) and os.isatty(2) and os.environ.get("TERM", "dumb") != "dumb"


class Streams:
    """Our own standard output and error, byte for byte."""

    def __init__(self) -> None:
        self.merged = os.path.sameopenfile(1, 2)

    def write(self, descriptor: int, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:  # Another program has made our terminal non-blocking.
                select.select([], [descriptor], [])


class LiveBars(Streams):
    """A terminal with a bar for each long job at the bottom."""

    def __init__(self, state_dir: Path, run_id: str) -> None:
        from rich.console import Console
        from rich.live import Live

        self.merged = True
        self._run = state_dir, run_id
        self._live = Live(
            console=Console(),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._lock = threading.Lock()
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

    def write(self, descriptor: int, data: bytes) -> None:
        from rich.segment import Segment, Segments

        with self._lock:
            if not self._live.is_started:
                return self._pass_through(data)
            # The bars are redrawn over an unfinished line, so that has to wait for its end.
            lines, newline, self._held_back = (self._held_back + data).rpartition(b"\n")
            if newline:
                text = codecs.decode(lines + newline, self._live.console.encoding, "replace")
                self._live.console.print(Segments([Segment(text)]), crop=False, end="")
        return None

    def _pass_through(self, data: bytes) -> None:
        if data:
            super().write(1, data)
            self._in_mid_line = not data.endswith(b"\n")

    def _paint(self) -> None:
        while not self._over.wait(_REFRESH_SECONDS):
            self._show(_bars(read_status(*self._run)))
        self._show(None)

    def _show(self, bars: "RenderableType | None") -> None:
        with self._lock:
            if bars is None:
                self._live.stop()
                held_back, self._held_back = self._held_back, b""
                self._pass_through(held_back)
                return
            if self._in_mid_line:
                self._pass_through(b"\n")
            self._live.start()
            self._live.update(bars, refresh=True)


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
            ProgressBar(job["total"], job["done"] + job["failed"], width=20),
            Text(progress_line(job, status), no_wrap=True, overflow="ellipsis"),
        )
    return table if jobs else None
