"""Saved results on disk: files of checksummed records, each with a single writer."""

import contextlib
import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from . import files
from .open_files import OpenFiles
from .syncer import Syncer

_MAGIC = b"\xc7GR1"
_FIELDS = struct.Struct("<4s24sQI")  # magic, key, the value's length, the value's CRC-32
_HEADER_SIZE = _FIELDS.size + 4
_SUFFIX = ".results"
_CHUNK = 2**20
_FEW_SEGMENTS = 8
_READER_FILE = ".read-by"
"""Names the last reader of a folder of many segments. Any other that saves there removes it."""


class _Record(NamedTuple):
    segment: Path
    offset: int
    length: int
    checksum: int


def _seal(fields: bytes, offset: int) -> bytes:
    """A header's checksum covers its position, so records inside a saved value never count."""
    return zlib.crc32(fields + offset.to_bytes(8, "little")).to_bytes(4, "little")


def record_key(content: bytes, occurrence: int) -> bytes:
    return content + occurrence.to_bytes(8, "little")


def holds_results(folder: Path) -> bool:
    return any(path.stat().st_size >= _HEADER_SIZE for path in folder.glob(f"*{_SUFFIX}"))


class Segments:
    """The results in one folder. Only headers are read at first; a value is checked on loading.

    One thread at a time may `refresh`. Any number may load and append meanwhile.
    """

    def __init__(
        self, folder: Path, run_id: str, syncer: Syncer, notify: Callable[[str], object]
    ) -> None:
        self._folder = folder
        self._name = f"{run_id}.{os.urandom(4).hex()}"
        self._syncer = syncer
        self._notify = notify
        self._indexing = threading.Lock()
        self._records: dict[bytes, _Record] = {}
        self._spares: dict[bytes, list[_Record]] = {}
        self._damaged: set[Path] = set()
        self._scanned: dict[str, tuple[int, int]] = {}
        """For each segment of another writer, its size and where its last whole record ends."""
        self._listed_at: int | None = None
        """The folder's modification time when we last put our name into `_READER_FILE`."""
        self._appending = threading.Lock()
        self._own: tuple[Path, ...] = ()
        """The segments that we have written. Only the last one grows."""
        self._size = 0
        self._may_be_torn = False

    def __contains__(self, key: bytes) -> bool:
        return key in self._records

    def __iter__(self) -> Iterator[bytes]:
        """The keys, each writer's in the order in which it saved them."""
        return iter(self._records)

    def refresh(self) -> bool:
        """Read what others have added. False if results have gone, and the index is wrong."""
        if self._is_last_reader() and self._listed_at == self._folder.stat().st_mtime_ns:
            return True
        if len(self._scanned) > _FEW_SEGMENTS:
            self._listed_at = None
            with contextlib.suppress(OSError):  # It only saves time.
                files.write_json(self._folder / _READER_FILE, {"reader": self._name})
                self._listed_at = self._folder.stat().st_mtime_ns
        known = {*self._scanned, *(path.name for path in self._own)}
        names = {name for name in os.listdir(self._folder) if name.endswith(_SUFFIX)}
        others = [name for name in sorted(names) if not name.startswith((".", self._name))]
        if known <= names and all(map(self._scan, others)):
            return True
        self._listed_at = None
        return False

    def load(self, key: bytes, readers: OpenFiles) -> bytes | None:
        first = self._records[key]
        for record in (first, *self._spares.get(key, ())):
            try:
                with readers.borrow(record.segment) as file:
                    file.seek(record.offset + _HEADER_SIZE)
                    value = file.read(record.length)
            except FileNotFoundError:
                return None
            if len(value) == record.length and zlib.crc32(value) == record.checksum:
                return value
        self._report_damage(first.segment, first.offset)
        return None

    def append(
        self, results: Iterable[tuple[bytes, bytes | memoryview]], writers: OpenFiles
    ) -> None:
        """Raises FileNotFoundError if the segment has been deleted."""
        with self._appending:
            path = self._segment_to_extend()
            self._may_be_torn = True
            with writers.borrow(path) as file:
                records, size = _write_records(path, file, self._size, results)
            self._size, self._may_be_torn = size, False
        for key, record in records:
            self._index(key, record)
        self._syncer.add(path)
        self._alert_readers()

    def flush(self, writers: OpenFiles) -> None:
        """Let other hosts see what was appended: an NFS client sends it when the file closes."""
        with self._appending:
            try:
                writers.discard(self._own[-1])
            except OSError:
                self._may_be_torn = True
                raise
        self._alert_readers()

    def _segment_to_extend(self) -> Path:
        if self._own:
            last = self._own[-1]
            # Asked first, because `stat` makes an NFS client send all that it has buffered.
            if os.access(last, os.F_OK) and not self._may_be_torn:
                return last
            if last.stat().st_size == self._size:
                return last
        # Whatever followed a torn record would be taken for the rest of its value.
        number = f"-{len(self._own)}" if self._own else ""
        path = self._folder / f"{self._name}{number}{_SUFFIX}"
        files.create(path).close()
        self._own, self._size = (*self._own, path), 0
        self._syncer.add(self._folder)
        return path

    def _is_last_reader(self) -> bool:
        if self._listed_at is not None:
            with contextlib.suppress(OSError, ValueError):
                return files.read_json(self._folder / _READER_FILE).get("reader") == self._name
        return False

    def _alert_readers(self) -> None:
        if not self._is_last_reader():
            files.remove(self._folder / _READER_FILE)

    def _index(self, key: bytes, record: _Record) -> None:
        with self._indexing:
            if self._records.setdefault(key, record) is not record:
                self._spares.setdefault(key, []).append(record)

    def _scan(self, name: str) -> bool:
        """Index the records that a segment has gained. False if it has shrunk."""
        path = self._folder / name
        known_size, end = self._scanned.get(name, (0, 0))
        with files.open_private(path) as file:
            size = os.fstat(file.fileno()).st_size
            if size > known_size:
                end = self._index_records(path, file, end, size)
        if size < known_size:
            return False
        self._scanned[name] = size, end
        return True

    def _index_records(self, path: Path, file: BinaryIO, offset: int, size: int) -> int:
        """Returns where the last whole record ends. Its writer may be at work on the next."""
        end, in_damage = offset, False
        while offset + _HEADER_SIZE <= size:
            file.seek(offset)
            header = file.read(_HEADER_SIZE)
            fields = header[: _FIELDS.size]
            if header[_FIELDS.size :] == _seal(fields, offset):
                _, key, length, checksum = _FIELDS.unpack(fields)
                if offset + _HEADER_SIZE + length <= size:
                    self._index(key, _Record(path, offset, length, checksum))
                    end = offset + _HEADER_SIZE + length
                offset, in_damage = offset + _HEADER_SIZE + length, False
                continue
            following = _find_magic(file, offset + 1)
            # A power cut can leave a file longer than its content, ending in zeros.
            if not in_damage and (following is not None or any(header)):
                self._report_damage(path, offset)
            offset, in_damage = size if following is None else following, True
        return end

    def _report_damage(self, path: Path, offset: int) -> None:
        if path not in self._damaged:
            self._damaged.add(path)
            self._notify(
                f"{path} has a damaged record at byte {offset}. Results that cannot be read are "
                "computed again; the others still count."
            )


def _write_records(
    path: Path, file: BinaryIO, offset: int, results: Iterable[tuple[bytes, bytes | memoryview]]
) -> tuple[list[tuple[bytes, _Record]], int]:
    """Returns the records by key, and where they end. Large values are written without a copy."""
    file.seek(offset)
    records, batch = [], bytearray()
    for key, value in results:
        view = memoryview(value).cast("B")
        record = _Record(path, offset, len(view), zlib.crc32(view))
        records.append((key, record))
        fields = _FIELDS.pack(_MAGIC, key, record.length, record.checksum)
        batch += fields + _seal(fields, offset)
        offset += _HEADER_SIZE + len(view)
        if len(batch) + len(view) < _CHUNK:
            batch += view
        else:
            files.write_all(file, batch)
            files.write_all(file, view)
            batch = bytearray()
    files.write_all(file, batch)
    return records, offset


def _find_magic(file: BinaryIO, offset: int) -> int | None:
    while True:
        file.seek(offset)
        chunk = file.read(_CHUNK)
        if (found := chunk.find(_MAGIC)) >= 0:
            return offset + found
        if len(chunk) < _CHUNK:
            return None
        offset += _CHUNK - len(_MAGIC)
