"""What each task has printed: `LogWriter` keeps it in the run's folder, and `TaskLog` reads it.

A task has a folder of pieces named ATTEMPT.RANK.OFFSET, which are only ever appended to or removed.
So a reader can follow a log, and tell from the offsets what is missing.
"""

import contextlib
import os
import re
import shutil
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...base import files
from .log_text import PIECE_BYTES, LogText

MAX_RUN_BYTES = 256 << 20
MAX_RUN_TASKS = 10_000
_PIECE_NAME = re.compile(r"(\d+)\.(\d+)\.(\d+)")


@dataclass
class _LogFile:
    """One file of a log, with the bytes that have yet to be written to it."""

    name: str
    size: int = 0
    written: int = 0
    unwritten: bytearray = field(default_factory=bytearray)


@dataclass
class _RankLog:
    """What is kept of one attempt and rank: the first piece and the last two."""

    pieces: list[_LogFile] = field(default_factory=list)
    offset: int = 0


@dataclass
class _TaskEntry:
    """The writer's account of one task's log."""

    is_early: bool
    """True if it began while the run's logs were under half of their caps."""
    has_failed: bool = False
    is_on_disk: bool = False
    size: int = 0
    streams: dict[tuple[int, int], _RankLog] = field(default_factory=dict)
    obsolete: list[str] = field(default_factory=list)
    """The names of dropped pieces whose files have yet to be removed."""


class LogWriter:
    """Gathers logs in memory, within the caps. Only `write_to` touches files, on one thread."""

    def __init__(self) -> None:
        self.running: Collection[str] = ()
        """The tasks whose logs must stay."""
        self._lock = threading.Lock()
        self._logs: dict[str, _TaskEntry] = {}
        self._size = 0
        self._changed: dict[str, _TaskEntry] = {}
        self._dropped: list[str] = []

    def add(self, texts: Iterable[LogText]) -> None:
        with self._lock:
            for text in texts:
                if (log := self._logs.get(text.task)) is None:
                    log = self._logs[text.task] = _TaskEntry(is_early=not self._is_beyond(0.5))
                self._changed[text.task] = log
                self._append(log, text)
            if self._is_beyond(1):
                self._make_room()

    def note_failure(self, task: str) -> None:
        if log := self._logs.get(task):
            log.has_failed = True

    def write_to(self, folder: Path, most_tasks: int = MAX_RUN_TASKS) -> None:
        """Write the changed logs. What a full disk does not take is kept for the next try."""
        with self._lock:
            dropped, self._dropped = self._dropped, []
            due = sorted(self._changed.items(), key=lambda pair: -self._worth(*pair))
        for task in dropped:
            shutil.rmtree(folder / task, ignore_errors=True)
        for task, log in due[:most_tasks]:
            try:
                self._write(folder / task, log)
            except OSError:
                with self._lock:
                    if task in self._logs:
                        self._changed[task] = self._logs[task]
                raise

    def _append(self, log: _TaskEntry, text: LogText) -> None:
        stream = log.streams.setdefault((text.attempt, text.rank), _RankLog())
        pieces, data, has_gap, before = stream.pieces, text.data, bool(text.skipped), log.size
        stream.offset += text.skipped
        while data:
            if has_gap or not pieces or pieces[-1].size == PIECE_BYTES:
                pieces.append(_LogFile(f"{text.attempt}.{text.rank}.{stream.offset}"))
                has_gap = False
            if len(pieces) > 3:
                old = pieces.pop(1)
                log.size -= old.size
                log.obsolete += [old.name] * log.is_on_disk
            piece = pieces[-1]
            part, data = data[: PIECE_BYTES - piece.size], data[PIECE_BYTES - piece.size :]
            piece.unwritten += part
            piece.size += len(part)
            stream.offset += len(part)
            log.size += len(part)
        self._size += log.size - before

    def _is_beyond(self, share: float) -> bool:
        return self._size > share * MAX_RUN_BYTES or len(self._logs) > share * MAX_RUN_TASKS

    def _worth(self, task: str, log: _TaskEntry) -> int:
        """Rank running tasks above failed ones, and those above the run's first."""
        return 4 * (task in self.running) + 2 * log.has_failed + log.is_early

    def _make_room(self) -> None:
        """Drop the oldest logs of the least worth, so that the run's first and latest stay."""
        for task, log in sorted(self._logs.items(), key=lambda pair: self._worth(*pair)):
            if task in self.running or not self._is_beyond(0.9):
                break
            del self._logs[task]
            self._changed.pop(task, None)
            self._size -= log.size
            self._dropped += [task] * log.is_on_disk

    def _write(self, folder: Path, log: _TaskEntry) -> None:
        with self._lock:
            if self._changed.get(folder.name) is not log:
                return
            del self._changed[folder.name]
            log.is_on_disk = True
            obsolete, log.obsolete = log.obsolete, []
            pieces = [piece for stream in log.streams.values() for piece in stream.pieces]
            due = [(piece, bytes(piece.unwritten)) for piece in pieces if piece.unwritten]
        for name in obsolete:
            files.remove(folder / name)
        folder.parent.mkdir(0o700, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        for piece, data in due:
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(folder / piece.name, flags, 0o600), "wb", buffering=0) as file:
                file.seek(piece.written)
                files.write_all(file, data)
            with self._lock:
                piece.written += len(data)
                del piece.unwritten[: len(data)]


class _PieceName(NamedTuple):
    attempt: int
    rank: int
    offset: int


class TaskLog:
    """Reads a task's log as the task wrote it. `printable_log` makes that safe for a terminal."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read_up_to: dict[tuple[int, int], int] = {}

    def read(self) -> Iterator[LogText]:
        """Yield all that has come since the last call, by attempt and rank."""
        for piece in self._pieces():
            stream = piece.attempt, piece.rank
            reached = self._read_up_to.get(stream, 0)
            start = max(reached, piece.offset)
            if data := self._content(piece, start - piece.offset):
                self._read_up_to[stream] = start + len(data)
                yield LogText(self._folder.name, *stream, data, start - reached)

    def end(self, lines: int = 20, attempt: int | None = None) -> str:
        """Return each rank's last lines in an attempt, by default in the last that printed."""
        pieces = self._pieces()
        wanted = pieces[-1].attempt if attempt is None and pieces else attempt
        by_rank: dict[int, bytes] = {}
        for text in TaskLog(self._folder).read():
            if text.attempt == wanted:
                earlier = b"" if text.skipped else by_rank.get(text.rank, b"")
                by_rank[text.rank] = earlier + text.data
        return "\n".join(
            f"[rank {rank}] " * (len(by_rank) > 1) + line.decode(errors="replace")
            for rank, data in by_rank.items()
            for line in data.splitlines()[-lines:]
        )

    def _pieces(self) -> list[_PieceName]:
        try:
            matches = map(_PIECE_NAME.fullmatch, os.listdir(self._folder))
        except OSError:
            return []
        return sorted(_PieceName(*map(int, match.groups())) for match in matches if match)

    def _content(self, piece: _PieceName, start: int) -> bytes:
        path = self._folder / ".".join(map(str, piece))
        # The run may have removed it since it was listed.
        with contextlib.suppress(FileNotFoundError), files.open_private(path) as file:
            file.seek(start)
            return file.read()
        return b""
