"""Refuses saved results once a writable memmap no longer holds what belongs with them.

Such an array is identified by its file, since tasks may write to it. Whether they do shows while
the call runs. An input must then stay as it was, and an output must not be emptied.
"""

import dataclasses
import os
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..base import files
from ..values.identity.fingerprint import digest, name_of_memmap
from .changes.inputs import Change, FileState
from .changes.refusal import require_acceptance
from .segments import holds_results
from .versions import Version

_BLANK = "blank:"
_ZEROS = f"{_BLANK}0"
_CHUNK_BYTES = 1 << 20
_WHY_EMPTIED = (
    ' It was emptied, as mode="w+" does, so what the saved tasks wrote is lost. Open it with '
    'mode="r+" whenever it exists, and discard the results.'
)

_met: weakref.WeakValueDictionary[tuple[Path, int], Any] = weakref.WeakValueDictionary()
"""The arrays that calls have used, by version and id. One with mode "w+" empties its file once."""


class _Extent(NamedTuple):
    """The part of a file that a memmap covers. Holding the array would keep the file open."""

    path: str
    offset: int
    size: int
    item_size: int

    def state(self) -> FileState:
        return FileState.of(self.path, os.stat(self.path))

    def outline(self) -> str:
        """Return the one value that fills the region, or else the file's digest."""
        step = self.item_size * (_CHUNK_BYTES // self.item_size + 1)
        with open(self.path, "rb") as file:
            first = os.pread(file.fileno(), self.item_size, self.offset)
            blank = first * (step // self.item_size)
            file.seek(self.offset)
            chunks = (file.read(min(step, self.size - at)) for at in range(0, self.size, step))
            is_blank = all(map(blank.startswith, chunks))
        return f"{_BLANK}{int.from_bytes(first, 'little'):x}" if is_blank else self.state().digest


@dataclasses.dataclass
class _Note:
    """What a version's folder records of one memmap."""

    file: list[Any]
    """The `FileState` from before any task ran."""
    before: str
    """The outline from then."""
    after: str | None = None
    """The outline since tasks have written to it, or None if they only read it."""
    emptied_at: float | None = None

    @classmethod
    def of(cls, region: _Extent) -> "_Note":
        return cls(list(region.state()), region.outline())

    @property
    def is_filled(self) -> bool:
        return self.after not in (None, self.before)


class Memmaps:
    """The writable memmaps that one call's tasks can reach."""

    def __init__(self, version: Version, checks_inputs: bool) -> None:
        self._version, self._checks_inputs = version, checks_inputs
        self._folder, self._function = version.folder, version.call.name
        self._notes: dict[tuple[str, int], tuple[_Extent, _Note]] = {}
        self._emptied: list[tuple[str, int]] = []
        self._why = ""

    def add(self, arrays: Iterable[Any], why: str) -> None:
        """Watch these memmaps. Refuse one that tasks only read, if it has changed.

        `why` is a sentence for a refusal, if they may count although no code names them.
        """
        self._why = why
        for array in arrays:
            key = name_of_memmap(array), array.offset
            if array.mode in ("r+", "w+") and key not in self._notes:
                region = _Extent(str(array.filename), array.offset, array.nbytes, array.itemsize)
                was_truncated = array.mode == "w+" and (self._folder, id(array)) not in _met
                self._keep(key, region, self._checked_note(key, region, was_truncated))
                _met[self._folder, id(array)] = array

    def note_writes(self) -> None:
        """Record which memmaps tasks have written to. Call this before saving their results."""
        for key, (region, note) in list(self._notes.items()):
            if not note.is_filled and os.path.exists(region.path):
                # On some file systems, a write through a mapping leaves the file's time alone.
                has_changed = FileState(*note.file).changed_to(region.path)
                after = region.outline() if has_changed or note.before.startswith(_BLANK) else None
                if after != note.after and (has_changed or after not in (None, note.before)):
                    self._keep(key, region, dataclasses.replace(note, after=after))

    def refuse_if_emptied(self) -> None:
        """Call this before restoring a result. A call that restores none has lost nothing."""
        if emptied := {key: self._notes[key] for key in self._emptied}:
            changes = [
                Change(f"memmap {name}", "", str(note.emptied_at))
                for (name, _), (_, note) in emptied.items()
            ]
            whose = f", to which {self._function} writes,"
            require_acceptance(changes, whose, self._folder, _WHY_EMPTIED + self._why)
            self._emptied = []
            for key, (region, note) in emptied.items():
                self._keep(key, region, dataclasses.replace(note, emptied_at=None))

    def _checked_note(self, key: tuple[str, int], region: _Extent, was_truncated: bool) -> _Note:
        stored = files.read_note(self._path(key))
        if not stored or not holds_results(self._folder):
            return _Note.of(region)
        note = _Note(**stored)
        if (was_truncated and (note.after or note.before == region.outline() == _ZEROS)) or (
            note.is_filled and region.outline() == note.before
        ):
            # The record outlasts the mode: opening the file with "r+" next brings nothing back.
            emptied_at = note.emptied_at or time.time()
            note = dataclasses.replace(_Note.of(region), emptied_at=emptied_at)
        elif not note.after and (now := (then := FileState(*note.file)).changed_to(region.path)):
            if self._checks_inputs:
                change = Change(f"memmap {key[0]}", then.version, now)
                whose = f", which {self._function} reads,"
                require_acceptance([change], whose, self._folder, self._why)
            note = dataclasses.replace(_Note.of(region), emptied_at=note.emptied_at)
        if note.emptied_at:
            self._emptied.append(key)
        return note

    def _keep(self, key: tuple[str, int], region: _Extent, note: _Note) -> None:
        files.private_folder(self._path(key).parent)
        self._version.write(self._path(key), dataclasses.asdict(note))
        self._notes[key] = region, note

    def _path(self, key: tuple[str, int]) -> Path:
        return self._folder / "memmaps" / digest(key).hex()[:16]
