"""Writes and reads a run's event log: JSON lines, bounded however long the run lasts."""

import json
import operator
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...base import files
from ..trials.summaries import DESCRIBED_TASKS

Event = dict[str, Any]

DETAILED_TASKS = 500_000
MAX_BYTES = 64 * 2**20
"""The size of each of the log's three parts, so that no kind of event crowds out the others."""
MAX_TEXT = 16_000
_MICRO = 1e6

# Each part goes by the name of the event which says that it is full.
_ATTEMPTS, _REPORTS, _TASKS = "full", "reports_full", "tasks_full"


class EventLog:
    """Encodes events in memory. One thread may `append` while another calls `write_to`."""

    def __init__(self) -> None:
        self._lines: deque[bytes] = deque()
        self._unwritten = bytearray()
        self._sizes = dict.fromkeys((_ATTEMPTS, _REPORTS, _TASKS), 0)
        self._tasks = 0
        self._gathered: dict[tuple[str, int], defaultdict[str, list[Any]]] = {}

    def append(self, event: Event) -> None:
        """Add an event. Those that describe tasks wait for `flush`."""
        match event["event"]:
            case "ran":
                self._add_successes(event)
            case "tasks" | "restored" as kind:
                # A line for each would slow down a program that submits its tasks one by one.
                columns = self._gathered.setdefault((kind, event["job"]), defaultdict(list))
                for name, column in event["columns"].items():
                    columns[name] += column
            case "ended":
                if (event["index"] or 0) < DESCRIBED_TASKS:
                    self._add(_with_short_texts(event), _TASKS)
            case "labels" | "report" | "stop":
                self._add(event, _REPORTS)
            case "end":
                self._lines.append(files.encode_json(event))
            case _:
                self._add(_with_short_texts(event), _ATTEMPTS)

    def flush(self) -> None:
        """Add the gathered descriptions of tasks. Call this on the thread that appends."""
        for (kind, job), columns in self._gathered.items():
            self._add({"event": kind, "job": job, **columns}, _TASKS)
        self._gathered.clear()

    def write_to(self, file: BinaryIO) -> None:
        """Write the new lines. What a full disk does not take is kept, so no line is torn."""
        self._unwritten += b"".join([self._lines.popleft() for _ in range(len(self._lines))])
        while self._unwritten and not file.closed:
            del self._unwritten[: file.write(bytes(self._unwritten))]

    def _add(self, event: Event, part: str) -> bool:
        """Add an event to one of the log's parts. Return False if that has no room for it."""
        if self._sizes[part] > MAX_BYTES:
            return False
        line = files.encode_json(event)
        self._sizes[part] += len(line)
        fits = self._sizes[part] <= MAX_BYTES
        self._lines.append(line if fits else files.encode_json({"event": part}))
        return fits

    def _add_successes(self, event: Event) -> None:
        is_detailed = self._tasks < DETAILED_TASKS
        self._tasks += len(event["indices"])
        has_room = event["indices"][0] < DESCRIBED_TASKS and self._sizes[_TASKS] <= MAX_BYTES
        if not (has_room and self._add(_packed(event), _TASKS)):
            event = {key: value for key, value in event.items() if key != "results"}
            self._add(_packed(event) if is_detailed else _folded(event), _ATTEMPTS)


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


def _packed(event: Event) -> Event:
    """Turn a `ran` event's times into small integers, which are shorter and quicker to write."""
    packed = dict(event)
    starts, ends = packed.pop("starts"), packed.pop("ends")
    packed["time"] = origin = starts[0]
    packed["after_us"] = [int((start - origin) * _MICRO) for start in starts]
    packed["took_us"] = [int(seconds * _MICRO) for seconds in map(operator.sub, ends, starts)]
    return packed


def _unpacked(event: Event) -> Event:
    origin, tooks = event.pop("time"), event.pop("took_us")
    starts = [origin + after / _MICRO for after in event.pop("after_us")]
    ends = [start + took / _MICRO for start, took in zip(starts, tooks, strict=True)]
    return {**event, "starts": starts, "ends": ends}


def _folded(event: Event) -> Event:
    """Turn a `ran` event into a `span`, which keeps only its first start and its last end."""
    span = dict(event, event="span")
    indices, starts, ends = span.pop("indices"), span.pop("starts"), span.pop("ends")
    return span | {"index": indices[0], "count": len(indices), "start": starts[0], "end": ends[-1]}


def _with_short_texts(event: Event) -> Event:
    """Cut the middle out of each long text, since both ends of a traceback matter."""
    return {
        key: f"{value[: MAX_TEXT // 2]}\n[...]\n{value[-MAX_TEXT // 2 :]}"
        if isinstance(value, str) and len(value) > MAX_TEXT
        else value
        for key, value in event.items()
    }
