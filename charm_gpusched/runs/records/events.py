"""Writes and reads a run's event log: JSON lines, bounded however long the run lasts."""

import json
import operator
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...base import files

Event = dict[str, Any]

DETAILED_TASKS = 500_000
MAX_BYTES = 64 * 2**20
MAX_TRIAL_BYTES = 64 * 2**20
"""Labels and reports have room of their own, so that they crowd out no attempt."""
MAX_TEXT = 16_000
_MICRO = 1e6


class EventLog:
    """Encodes events in memory. One thread may `append` while another calls `write_to`."""

    def __init__(self) -> None:
        self._lines: deque[bytes] = deque()
        self._unwritten = bytearray()
        self._size = self._trial_size = 0
        self._tasks = 0
        self._full = False

    def append(self, event: Event) -> None:
        kind = event["event"]
        if kind in ("labels", "report", "stop"):
            self._append_about_trial(event)
            return
        if self._full and kind != "end":
            return
        if kind == "ran":
            if not event["indices"]:
                return
            event = _packed(event) if self._tasks < DETAILED_TASKS else _folded(event)
            self._tasks += len(event.get("indices", ()))
        elif kind == "attempt":
            event = {key: _shortened(value) for key, value in event.items()}
        line = files.encode_json(event)
        if self._size + len(line) > MAX_BYTES and kind != "end":
            self._full = True
            line = files.encode_json({"event": "full"})
        self._size += len(line)
        self._lines.append(line)

    def write_to(self, file: BinaryIO) -> None:
        """Write the new lines. What a full disk does not take is kept, so no line is torn."""
        self._unwritten += b"".join([self._lines.popleft() for _ in range(len(self._lines))])
        while self._unwritten and not file.closed:
            del self._unwritten[: file.write(bytes(self._unwritten))]

    def _append_about_trial(self, event: Event) -> None:
        if self._trial_size <= MAX_TRIAL_BYTES:
            line = files.encode_json(event)
            self._trial_size += len(line)
            fits = self._trial_size <= MAX_TRIAL_BYTES
            self._lines.append(line if fits else files.encode_json({"event": "reports_full"}))


class EventReader:
    """Follows an event log that may still be growing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> Iterator[Event]:
        """Yield the events since the last call. A line that a kill has torn is left out."""
        with files.open_private(self._path) as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return  # The rest of it may yet come.
                self._offset += len(line)
                try:
                    event = json.loads(line)
                    if event["event"] == "ran":
                        event = _unpacked(event)
                except (ValueError, KeyError, TypeError):
                    continue
                yield event


def _place(event: Event) -> Event:
    return {"job": event["job"], "host": event["host"], "gpus": list(event["gpus"])}


def _packed(event: Event) -> Event:
    """Turn a `ran` event's times into small integers, which are shorter and quicker to write."""
    starts, ends = event["starts"], event["ends"]
    origin = starts[0]
    return {
        "event": "ran",
        **_place(event),
        "time": origin,
        "indices": list(event["indices"]),
        "after_us": [int((start - origin) * _MICRO) for start in starts],
        "took_us": [int(seconds * _MICRO) for seconds in map(operator.sub, ends, starts)],
    }


def _unpacked(event: Event) -> Event:
    starts = [event["time"] + after / _MICRO for after in event["after_us"]]
    ends = [start + took / _MICRO for start, took in zip(starts, event["took_us"], strict=True)]
    return {
        "event": "ran",
        **_place(event),
        "indices": event["indices"],
        "starts": starts,
        "ends": ends,
    }


def _folded(event: Event) -> Event:
    """Turn a `ran` event into a `span`, which keeps only its first start and its last end."""
    return {
        "event": "span",
        **_place(event),
        "index": event["indices"][0],
        "count": len(event["indices"]),
        "start": min(event["starts"]),
        "end": max(event["ends"]),
    }


def _shortened(value: object) -> object:
    """Cut the middle out of a long text, since both ends of a traceback matter."""
    if isinstance(value, str) and len(value) > MAX_TEXT:
        return f"{value[: MAX_TEXT // 2]}\n[...]\n{value[-MAX_TEXT // 2 :]}"
    return value
