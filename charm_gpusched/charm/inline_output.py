"""Copies what a task in the worker PE prints into its log. The PE's descriptors are Charm++'s."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from ..worker.output import PlainLines


class _Tee:
    """It may outlive its task, in a logging handler for one, and then only passes text on."""

    def __init__(self, stream: Any, log: Callable[[str], None]) -> None:
        self.stream = stream
        self.lines: PlainLines | None = PlainLines(lambda text, _: log(text))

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


class CopiedOutput:
    """From its making until `close`."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._tees = {name: _Tee(getattr(sys, name), log) for name in ("stdout", "stderr")}
        for name, tee in self._tees.items():
            if tee.stream:
                setattr(sys, name, tee)

    def close(self) -> None:
        for name, tee in self._tees.items():
            if getattr(sys, name) is tee:
                setattr(sys, name, tee.stream)
            if tee.lines:
                tee.lines.end()
            tee.lines = None
