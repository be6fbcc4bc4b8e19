"""Reads and writes segments: files of checksummed results, each with a single writer.

One writer for each file means that saving needs neither locks nor O_APPEND, which NFS may lack. A
record is `_FIELDS`, the 4 bytes of `_seal`, and the value as values/serialize.py packs it. Its
content is the first half of the item's SHA-256 digest (values/identity/fingerprint.py).

After a bad header, the reader searches for the next good one. Of several records with one key, the
first intact one counts, in the order of the files' names.
"""

import os
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..base import files
from .syncer import Syncer

_MAGIC = b"\xc7GR1"
_FIELDS = struct.Struct("<4s16sQQI")  # magic, content, occurrence, the value's length and CRC-32
_HEADER_SIZE = _FIELDS.size + 4
_SUFFIX = ".results"
_CHUNK = 2**20
_MANY_SEGMENTS = 32
_REST_PER_SEGMENT = 0.001
"""Seconds between looks at a folder of many segments, so that looking takes little of a run."""

Results = Mapping[str, bytes | memoryview]


class _RecordHeader(NamedTuple):
    key: str
    length: int
    checksum: int


def _seal(fields: bytes, offset: int) -> bytes:
    """Checksum a header with its position, so that records inside a saved value never count."""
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
        self._records: dict[str, tuple[Path, int]] = {}
        """The segment and the offset of each key's first record."""
        self._duplicates: dict[str, list[tuple[Path, int]]] = {}
        self._damaged: set[Path] = set()
        self._scanned: dict[str, tuple[int, int]] = {}
        """For each segment of another writer, its size and where its last whole record ends."""
        self._next_scan = 0.0
        self._appending = threading.Lock()
        self._own: tuple[Path, ...] = ()
        """The segments that this object has written. Only the last one grows."""
        self._size = 0

    def __contains__(self, key: str) -> bool:
        return key in self._records

    def __iter__(self) -> Iterator[str]:
        """Yield the keys, each writer's in the order in which it saved them."""
        return iter(self._records)

    def refresh(self) -> bool:
        """Index what others have added. Return False if results have gone, so the index is void."""
        is_resting = time.monotonic() < self._next_scan
        if is_resting and (self._folder / next(iter(self._scanned))).exists():  # Not deleted.
            return True
        known = {*self._scanned, *(path.name for path in self._own)}
        names = {name for name in os.listdir(self._folder) if name.endswith(_SUFFIX)}
        others = [name for name in sorted(names) if not name.startswith((".", self._name))]
        if not (known <= names and all(map(self._scan, others))):
            return False
        if len(others) > _MANY_SEGMENTS:
            self._next_scan = time.monotonic() + len(others) * _REST_PER_SEGMENT
        return True

    def load(self, key: str) -> bytes | None:
        """Return the first intact value with this key, or None if all are damaged or gone."""
        first = self._records[key]
        for path, offset in (first, *self._duplicates.get(key, ())):
            try:
                with files.open_private(path) as file:
                    if (value := _read_value(file, offset, key)) is not None:
                        return value
            except FileNotFoundError:
                return None
        self._report_damage(*first)
        return None

    def writer_of(self, key: str) -> str:
        """Return the id of the run that wrote this key's first record."""
        return self._records[key][0].name.partition(".")[0]

    def append(self, results: Results) -> None:
        """Write the results. Raise FileNotFoundError if the segment has been deleted."""
        with self._appending:
            # After a failed write, further records would be taken for the rest of the torn one.
            if not self._own or self._own[-1].stat().st_size != self._size:
                self._start_segment()
            path = self._own[-1]
            # Opened each time, since it is closing that makes an NFS client send the records.
            with files.open_for_writing(path) as file:
                offsets = _write_records(file, self._size, results)
                size = file.tell()
            self._size = size
        self._index(path, zip(results, offsets, strict=True))
        self._syncer.add(path)

    def _start_segment(self) -> None:
        number = f"-{len(self._own)}" if self._own else ""
        path = self._folder / f"{self._name}{number}{_SUFFIX}"
        files.create(path).close()
        self._own, self._size = (*self._own, path), 0
        self._syncer.add(self._folder)

    def _index(self, path: Path, offsets: Iterable[tuple[str, int]]) -> None:
        for key, offset in offsets:
            if self._records.setdefault(key, place := (path, offset)) is not place:
                self._duplicates.setdefault(key, []).append(place)

    def _scan(self, name: str) -> bool:
        """Index the records that a segment has gained. Return False if it has shrunk."""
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
        """Index the records from `offset` on, skipping damage. Return where the last one ends."""
        end, in_damage, found = offset, False, []
        while offset + _HEADER_SIZE <= size:
            file.seek(offset)
            raw = file.read(_HEADER_SIZE)
            if header := _parse_header(raw, offset):
                record_end = offset + _HEADER_SIZE + header.length
                if record_end <= size:
                    found.append((header.key, offset))
                    end = record_end
                offset, in_damage = record_end, False
                continue
            following = _find_magic(file, offset + 1)
            # A power cut can leave a file longer than its content, ending in zeros.
            if not in_damage and (following is not None or any(raw)):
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


def _write_records(file: BinaryIO, offset: int, results: Results) -> list[int]:
    """Write records at `offset`, and return where each begins."""
    file.seek(offset)
    offsets = []
    for key, value in results.items():
        data = value if type(value) is bytes else memoryview(value).cast("B")
        content, occurrence = parts_of_key(key)
        fields = _FIELDS.pack(_MAGIC, content, occurrence, len(data), zlib.crc32(data))
        file.write(fields + _seal(fields, offset))
        file.write(data)
        offsets.append(offset)
        offset += _HEADER_SIZE + len(data)
    return offsets


def _parse_header(raw: bytes, offset: int) -> _RecordHeader | None:
    """Return None if the header is damaged."""
    fields = raw[: _FIELDS.size]
    if raw[_FIELDS.size :] != _seal(fields, offset):
        return None
    _, content, occurrence, length, checksum = _FIELDS.unpack(fields)
    return _RecordHeader(key_of(content, occurrence), length, checksum)


def _read_value(file: BinaryIO, offset: int, key: str) -> bytes | None:
    file.seek(offset)
    header = _parse_header(file.read(_HEADER_SIZE), offset)
    if header is None or header.key != key:
        return None
    value = file.read(header.length)
    return value if len(value) == header.length and zlib.crc32(value) == header.checksum else None


def _find_magic(file: BinaryIO, offset: int) -> int | None:
    while True:
        file.seek(offset)
        chunk = file.read(_CHUNK)
        if (found := chunk.find(_MAGIC)) >= 0:
            return offset + found
        if len(chunk) < _CHUNK:
            return None
        offset += _CHUNK - len(_MAGIC)
