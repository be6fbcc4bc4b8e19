"""Saved results on disk: files of checksummed records, each with a single writer."""

import contextlib
import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from ..base import files
from .open_files import OpenFiles
from .syncer import Syncer

_MAGIC = b"\xc7GR1"
_FIELDS = struct.Struct("<4s16sQQI")  # magic, content, occurrence, the value's length and CRC-32
_HEADER_SIZE = _FIELDS.size + 4
_SUFFIX = ".results"
_CHUNK = 2**20
_FEW_SEGMENTS = 8
_READER_FILE = ".read-by"
"""Names the last reader of a folder of many segments. Any other that saves there removes it."""
_SEGMENT_SPAN = 2**48
"""A record's address is its segment's number times this, plus its offset. With one int for each,
an index of millions is small, and the garbage collector need not walk through it."""

Results = Mapping[str, bytes | memoryview]


def _seal(fields: bytes, offset: int) -> bytes:
    """A header's checksum covers its position, so records inside a saved value never count."""
    return zlib.crc32(fields + offset.to_bytes(8, "little")).to_bytes(4, "little")


def key_of(content: bytes, occurrence: int) -> str:
    return f"{content.hex()}-{occurrence}"


def parts_of_key(key: str) -> tuple[bytes, int]:
    content, _, occurrence = key.partition("-")
    return bytes.fromhex(content), int(occurrence)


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
        self._paths: list[Path] = []
        self._numbers: dict[Path, int] = {}
        self._records: dict[str, int] = {}
        self._spares: dict[str, list[int]] = {}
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

    def __contains__(self, key: str) -> bool:
        return key in self._records

    def __iter__(self) -> Iterator[str]:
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

    def load(self, key: str, readers: OpenFiles) -> bytes | None:
        first = self._records[key]
        for address in (first, *self._spares.get(key, ())):
            path, offset = self._locate(address)
            try:
                with readers.borrow(path) as file:
                    if (value := _read_value(file, offset, key)) is not None:
                        return value
            except FileNotFoundError:
                return None
        self._report_damage(*self._locate(first))
        return None

    def append(self, results: Results, writers: OpenFiles) -> None:
        """Raises FileNotFoundError if the segment has been deleted."""
        with self._appending:
            path = self._segment_to_extend()
            self._may_be_torn = True
            with writers.borrow(path) as file:
                offsets, size = _write_records(file, self._size, results)
            self._size, self._may_be_torn = size, False
        self._index(path, zip(results, offsets, strict=True))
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

    def _index(self, path: Path, offsets: Iterable[tuple[str, int]]) -> None:
        with self._indexing:
            if path not in self._numbers:
                self._numbers[path] = len(self._paths)
                self._paths.append(path)
            start = self._numbers[path] * _SEGMENT_SPAN
            for key, offset in offsets:
                address = start + offset
                if self._records.setdefault(key, address) != address:
                    self._spares.setdefault(key, []).append(address)

    def _locate(self, address: int) -> tuple[Path, int]:
        number, offset = divmod(address, _SEGMENT_SPAN)
        return self._paths[number], offset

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
        end, in_damage, found = offset, False, []
        while offset + _HEADER_SIZE <= size:
            file.seek(offset)
            header = file.read(_HEADER_SIZE)
            if fields := _parse_header(header, offset):
                key, length, _ = fields
                if offset + _HEADER_SIZE + length <= size:
                    found.append((key, offset))
                    end = offset + _HEADER_SIZE + length
                offset, in_damage = offset + _HEADER_SIZE + length, False
                continue
            following = _find_magic(file, offset + 1)
            # A power cut can leave a file longer than its content, ending in zeros.
            if not in_damage and (following is not None or any(header)):
                self._report_damage(path, offset)
            offset, in_damage = size if following is None else following, True
        self._index(path, found)
        return end

    def _report_damage(self, path: Path, offset: int) -> None:
        if path not in self._damaged:
            self._damaged.add(path)
            self._notify(
                f"{path} has a damaged record at byte {offset}. Results that cannot be read are "
                "computed again; the others still count."
            )


def _write_records(file: BinaryIO, offset: int, results: Results) -> tuple[list[int], int]:
    """Returns where each record begins, and where they end. Large values are not copied."""
    file.seek(offset)
    offsets, batch = [], bytearray()
    for key, value in results.items():
        data = value if type(value) is bytes else memoryview(value).cast("B")
        content, occurrence = parts_of_key(key)
        fields = _FIELDS.pack(_MAGIC, content, occurrence, len(data), zlib.crc32(data))
        batch += fields + _seal(fields, offset)
        offsets.append(offset)
        offset += _HEADER_SIZE + len(data)
        if len(batch) + len(data) < _CHUNK:
            batch += data
        else:
            files.write_all(file, batch)
            files.write_all(file, data)
            batch = bytearray()
    files.write_all(file, batch)
    return offsets, offset


def _parse_header(header: bytes, offset: int) -> tuple[str, int, int] | None:
    """The key, and the value's length and checksum. None if the header is damaged."""
    fields = header[: _FIELDS.size]
    if header[_FIELDS.size :] != _seal(fields, offset):
        return None
    _, content, occurrence, length, checksum = _FIELDS.unpack(fields)
    return key_of(content, occurrence), length, checksum


def _read_value(file: BinaryIO, offset: int, key: str) -> bytes | None:
    file.seek(offset)
    fields = _parse_header(file.read(_HEADER_SIZE), offset)
    if fields is None or fields[0] != key:
        return None
    _, length, checksum = fields
    value = file.read(length)
    return value if len(value) == length and zlib.crc32(value) == checksum else None


def _find_magic(file: BinaryIO, offset: int) -> int | None:
    while True:
        file.seek(offset)
        chunk = file.read(_CHUNK)
        if (found := chunk.find(_MAGIC)) >= 0:
            return offset + found
        if len(chunk) < _CHUNK:
            return None
        offset += _CHUNK - len(_MAGIC)
