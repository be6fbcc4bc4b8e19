"""Text that a task has printed, as it travels from a worker to the record and on to a reader."""

import re
from typing import NamedTuple

from ...base.text import printable

PIECE_BYTES = 512 << 10
"""A log keeps this much of its beginning, and at least as much of its end."""

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class LogText(NamedTuple):
    task: str
    attempt: int
    rank: int
    data: bytes
    skipped: int = 0
    """The number of bytes that were left out just before `data`."""


def printable_log(log: str) -> str:
    """Drop colours, and spell out all control characters but newlines and tabs."""
    parts = re.split(r"([\n\t])", _COLOURS.sub("", log))
    return "".join(part if part in "\n\t" else printable(part) for part in parts)
