"""Describes the variables and files that a task has read, and tells whether they have changed.

The description is a trailer on the task's packed result, which unpickling ignores. So it reaches
the caller, and the disk, together with the result.
"""

import functools
import hashlib
import json
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ...base.processes.environment import directory
from ...base.processes.start_time import start_time
from ...values.blobs import Buffer

VARIABLE, FILE, WRITTEN = "variable", "file", "written"
LARGE = 8 << 20
"""The size above which a file goes by its size, its time and a sample of its content."""

_MAGIC = b"\xc7gpusched inputs"
_SAMPLES, _SAMPLE_BYTES = 16, 64 << 10
_COARSEST_CLOCK = 2
"""The seconds within which some file systems give two writes the same time."""

Entries = dict[tuple[str, str], Any]
"""By kind and name: a variable's digest, a file's `FileState`, or None for a written file."""


class Change(NamedTuple):
    """Something that differs from when results were saved, with a digest from then and now."""

    name: str
    old: str
    new: str


class FileState(NamedTuple):
    """A file as it was when it was read. Times are in seconds."""

    size: int
    modified: float
    read_at: float
    digest: str

    @classmethod
    def of(cls, path: str, info: os.stat_result) -> "FileState":
        now = time.time()
        is_settled = info.st_ctime < now - _COARSEST_CLOCK
        digest = _digest_of_file if is_settled else _digest_of_file.__wrapped__
        return cls(info.st_size, info.st_mtime, now, digest(path, info.st_size, info.st_ctime))

    @property
    def version(self) -> str:
        return f"{self.digest}@{self.modified}" if self.size > LARGE else self.digest

    def changed_to(self, path: str) -> str | None:
        """Return the file's `version` if it has changed. Raise OSError if it cannot be read."""
        info = os.stat(path)
        has_same_time = (info.st_size, info.st_mtime) == (self.size, self.modified)
        if has_same_time and info.st_ctime < self.read_at - _COARSEST_CLOCK:
            return None
        now = FileState.of(path, info)
        if now.version == self.version:
            return None
        # Another time alone says nothing of this host's own copy, or of what this program has made.
        is_copy = info.st_ctime < self.read_at or self.read_at < start_time() <= info.st_ctime
        return None if is_copy and now.digest == self.digest else now.version


class Environment(NamedTuple):
    """What a call's inputs are compared with. It also tells runners to record them."""

    directory: str
    variables: Mapping[str, str]
    """A digest of each of the caller's variables."""
    checkpoint: str

    @classmethod
    def read(cls, checkpoint: str) -> "Environment":
        variables = {name: _digest_of_text(value) for name, value in os.environ.items()}
        return cls(directory() or "/", variables, checkpoint)

    def changes_in(self, inputs: "Inputs") -> Iterator[Change]:
        for (kind, name), then in inputs.entries.items():
            if kind == VARIABLE and then != (now := self.variables.get(name, "")):
                yield Change(f"{kind} {name}", then, now)
            elif kind == FILE:
                # The project may have been copied, or the program started elsewhere.
                state = FileState(*then)
                paths = (os.path.join(each, name) for each in (self.directory, inputs.directory))
                path = next(filter(_is_readable, paths), None)
                if path and (version := state.changed_to(path)):
                    yield Change(f"{kind} {name}", state.version, version)


class Inputs(NamedTuple):
    """What one task has read. Files below `directory` are named relative to it."""

    directory: str
    entries: Entries

    @classmethod
    def of_result(cls, packed: Buffer) -> "Inputs | None":
        if packed[-len(_MAGIC) :] != _MAGIC:
            return None
        end = len(packed) - len(_MAGIC) - 4
        start = end - int.from_bytes(packed[end : end + 4], "little")
        directory, entries = json.loads(bytes(packed[start:end]))
        return cls(directory, {(kind, name): state for kind, name, state in entries})

    def as_trailer(self) -> bytes:
        entries = [(*key, state) for key, state in self.entries.items()]
        text = json.dumps([self.directory, entries], separators=(",", ":")).encode()
        return text + len(text).to_bytes(4, "little") + _MAGIC


def joint_trailer(results: Iterable[Buffer]) -> bytes:
    """Return one trailer for the results of a group's members."""
    found = list(filter(None, map(Inputs.of_result, results)))
    entries = {key: state for inputs in found for key, state in inputs.entries.items()}
    return Inputs(found[0].directory, entries).as_trailer() if found else b""


def _is_readable(path: str) -> bool:
    return os.access(path, os.R_OK) and stat.S_ISREG(os.stat(path).st_mode)


@functools.lru_cache(1024)
def _digest_of_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


@functools.lru_cache(4096)
def _digest_of_file(path: str, size: int, _changed_at: float) -> str:
    digest = hashlib.sha256(b"%d," % size)
    with open(path, "rb") as file:
        if size <= LARGE:
            digest.update(file.read(size))
        else:
            for sample in range(_SAMPLES):
                file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
