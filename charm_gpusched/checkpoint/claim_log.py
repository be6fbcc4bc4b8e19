"""Writes the file in which a run announces its claims, and reads those of other runs.

Each file has one writer, which only appends lines:

    + VERSION KEY...    it wants these items, and is about to look whether another run has them
    =                   it has looked, and keeps what it has not given up
    - VERSION KEY...    it gives up one claim on each. Two calls of a run may claim the same item
"""

import errno
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from ..base import files

_WANT, _DECIDED, _RELEASE = "+", "=", "-"


class ClaimWriter:
    """Appends claims to this run's file.

    After a failed write it appends nothing more, as that would be joined to the half-written line.
    """

    def __init__(self, path: Path, on_failure: Callable[[OSError], None]) -> None:
        files.create(path).close()
        self._path = path
        self._on_failure = on_failure
        self._appending = threading.Lock()
        self._has_failed = False

    def want(self, version: str, keys: Iterable[str]) -> None:
        self._append(_WANT, version, *keys)

    def note_decided(self) -> None:
        self._append(_DECIDED)

    def release(self, version: str, keys: Iterable[str]) -> None:
        self._append(_RELEASE, version, *keys)

    def _append(self, *words: str) -> None:
        line = f"{' '.join(words)}\n".encode()
        with self._appending:
            if self._has_failed:
                return
            try:
                # Opened each time, since it is closing that makes an NFS client send the line.
                with files.open_for_writing(self._path) as file:
                    file.seek(0, os.SEEK_END)
                    files.write_all(file, line)
            except OSError as error:
                self._has_failed = True
                self._on_failure(error)


class Rival(NamedTuple):
    """Another run, live or dead, that claims an item which this one wants."""

    is_deciding: bool
    """True if it may yet give way."""
    lease: str
    """The name of its lease file."""


class OtherClaims:
    """The claims of all other runs. It outlives this run's leases, so no line is read twice."""

    def __init__(self, directory: Path, run_id: str) -> None:
        self.folder = directory / ".claims"
        self._run_id = run_id
        self._reading = threading.Lock()
        self._readers: dict[Path, _ClaimReader] = {}

    def rivals(self, version: str, keys: Collection[str]) -> list[Rival]:
        """Read what the other runs have announced, and return those that claim any of the keys."""
        with self._reading:
            self._readers = {
                path: self._readers.get(path) or _ClaimReader(path)
                for path in files.published(self.folder)
                if path.stem != self._run_id
            }
            for reader in self._readers.values():
                reader.refresh()
            return [
                Rival(reader.is_deciding, path.name)
                for path, reader in self._readers.items()
                if reader.has_any(version, keys)
            ]


class _ClaimReader:
    """One file's claims, as of the last `refresh`."""

    def __init__(self, path: Path) -> None:
        self.is_deciding = False
        self._path = path
        self._claims: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._offset = 0

    def has_any(self, version: str, keys: Iterable[str]) -> bool:
        return version in self._claims and not self._claims[version].keys().isdisjoint(keys)

    def refresh(self) -> None:
        try:
            # Opened each time, since it is opening that makes an NFS client ask the server.
            with files.open_private(self._path) as file:
                file.seek(self._offset)
                for line in file:
                    # Over NFS the end of a line can arrive first, with zeros before it.
                    if not line.endswith(b"\n") or b"\0" in line:
                        break
                    self._apply_line(line.decode(errors="replace").split())
                    self._offset += len(line)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            self._claims.clear()

    def _apply_line(self, words: list[str]) -> None:
        if words == [_DECIDED]:
            self.is_deciding = False
        elif len(words) > 2 and words[0] == _WANT:
            self._claims[words[1]].update(words[2:])
            self.is_deciding = True
        elif len(words) > 2 and words[0] == _RELEASE:
            claims = self._claims[words[1]]
            for key in words[2:]:
                if (count := claims.pop(key, 0)) > 1:
                    claims[key] = count - 1
