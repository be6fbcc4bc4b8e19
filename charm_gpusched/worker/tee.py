"""Copies what a task prints into its log, where the task has no pipes of its own to print into."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .output import BarFlattener


class _Tee:
    """Stands in for a stream. A logging handler may keep it for longer than its task runs."""

    def __init__(self, stream: Any, log: Callable[[str], None]) -> None:
        self.stream = stream
        self.lines: BarFlattener | None = BarFlattener(log)

    def write(self, text: str) -> Any:
        written = self.stream.write(text)
        if self.lines:
            self.lines.take(text)
            self.lines.flush()
        return written

    def writelines(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def copying_output(log: Callable[[str], None]) -> Iterator[None]:
    """Within the block, give `log` a copy of what is written to `sys.stdout` and `sys.stderr`."""
    tees = {name: _Tee(getattr(sys, name), log) for name in ("stdout", "stderr")}
    for name, tee in tees.items():
        if tee.stream:
            setattr(sys, name, tee)
    try:
        yield
    finally:
        for name, tee in tees.items():
            if getattr(sys, name) is tee:
                setattr(sys, name, tee.stream)
            if tee.lines:
                tee.lines.end_line()
            tee.lines = None
