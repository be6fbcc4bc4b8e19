"""Saved results on disk: files of checksummed records, each with a single writer."""

import contextlib
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from . import files

_MAGIC = b"\xc7GR1"
_FIELDS = struct.Struct("<4s24sQI")  # magic, key, the value's length, the value's CRC-32
_HEADER_SIZE = _FIELDS.size + 4
_SUFFIX = ".results"
_CHUNK = 2**20
_SYNC_SECONDS = 1.0
_MAX_OPEN_FILES = 32


class _Record(NamedTuple):
    segment: Path
    offset: int
    length: int
    checksum: int


def _seal(fields: bytes, offset: int) -> bytes:
    """A header's checksum covers its position, so records inside a saved value never count."""
    return zlib.crc32(fields + offset.to_bytes(8, "little")).to_bytes(4, "little")


def holds_results(folder: Path) -> bool:
    return any(path.stat().st_size >= _HEADER_SIZE for path in folder.glob(f"*{_SUFFIX}"))


class Segments:
    """The results in one folder. Only headers are read at first; a value is checked on loading."""

    def __init__(self, folder: Path, writer: str, notify: Callable[[str], object]) -> None:
        self._notify = notify
        self._records: dict[bytes, _Record] = {}
        self._spares: dict[bytes, list[_Record]] = {}
        self._readers: dict[Path, BinaryIO] = {}
        self._damaged: set[Path] = set()
        self._own = folder / f"{writer}{_SUFFIX}"
        self._file: BinaryIO | None = None
        self._size = self._synced_size = 0
        self._synced_at = time.monotonic()
        for path in files.published(folder):
            if path.suffix == _SUFFIX:
                with files.open_private(path) as file:
                    self._scan(path, file)

    def load(self, key: bytes) -> bytes | None:
        first = self._records.get(key)
        if first is None:
            return None
        for record in (first, *self._spares.get(key, ())):
            file = self._reader(record.segment)
            file.seek(record.offset + _HEADER_SIZE)
            value = file.read(record.length)
            if len(value) == record.length and zlib.crc32(value) == record.checksum:
                return value
        self._report_damage(first.segment, first.offset)
        return None

    def append(self, results: Iterable[tuple[bytes, bytes | memoryview]]) -> None:
        """After an OSError the segment may end in a torn record, and must not be added to."""
        batch = bytearray()
        for key, value in results:
            view = memoryview(value).cast("B")
            record = _Record(self._own, self._size + len(batch), len(view), zlib.crc32(view))
            fields = _FIELDS.pack(_MAGIC, key, record.length, record.checksum)
            batch += fields + _seal(fields, record.offset)
            self._index(key, record)
            if len(batch) + len(view) < _CHUNK:
                batch += view
            else:
                self._write(batch)
                self._write(view)
                batch = bytearray()
        if batch:
            self._write(batch)
        if time.monotonic() - self._synced_at >= _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        if self._file and self._synced_size < self._size:
            os.fsync(self._file.fileno())
            if not self._synced_size:
                _sync_folder(self._own.parent)
            self._synced_size, self._synced_at = self._size, time.monotonic()

    def close(self) -> None:
        self._close_readers()
        if self._file:
            self._file.close()

    def _write(self, data: bytearray | memoryview) -> None:
        self._file = self._file or files.create(self._own)
        files.write_all(self._file, data)
        self._size += len(data)

    def _index(self, key: bytes, record: _Record) -> None:
        if self._records.setdefault(key, record) is not record:
            self._spares.setdefault(key, []).append(record)

    def _scan(self, path: Path, file: BinaryIO) -> None:
        size = os.fstat(file.fileno()).st_size
        offset, in_damage = 0, False
        while offset + _HEADER_SIZE <= size:
            file.seek(offset)
            header = file.read(_HEADER_SIZE)
            fields = header[: _FIELDS.size]
            if header[_FIELDS.size :] == _seal(fields, offset):
                _, key, length, checksum = _FIELDS.unpack(fields)
                if offset + _HEADER_SIZE + length <= size:
                    self._index(key, _Record(path, offset, length, checksum))
                offset, in_damage = offset + _HEADER_SIZE + length, False
                continue
            following = _find_magic(file, offset + 1)
            # A power cut can leave a file longer than its content, ending in zeros.
            if not in_damage and (following is not None or any(header)):
                self._report_damage(path, offset)
            offset, in_damage = size if following is None else following, True

    def _reader(self, path: Path) -> BinaryIO:
        if path not in self._readers:
            if len(self._readers) >= _MAX_OPEN_FILES:
                self._close_readers()
            self._readers[path] = files.open_private(path)
        return self._readers[path]

    def _close_readers(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def _report_damage(self, path: Path, offset: int) -> None:
        if path not in self._damaged:
            self._damaged.add(path)
            self._notify(
                f"{path} has a damaged record at byte {offset}. Results that cannot be read are "
                "computed again; the others still count."
            )


def _find_magic(file: BinaryIO, offset: int) -> int | None:
    while True:
        file.seek(offset)
        chunk = file.read(_CHUNK)
        if (found := chunk.find(_MAGIC)) >= 0:
            return offset + found
        if len(chunk) < _CHUNK:
            return None
        offset += _CHUNK - len(_MAGIC)


def _sync_folder(folder: Path) -> None:
    """Make a new file's name last. Not every file system can, or needs to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
