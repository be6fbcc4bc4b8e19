"""Finds the scripts and settings files that a command names, in bash's trace of what it runs."""

import contextlib
import hashlib
import itertools
import os
import shlex
import sys
from pathlib import Path

_SUFFIXES = (
    *(".py", ".sh", ".bash", ".ipynb", ".r", ".jl", ".lua", ".m", ".pl", ".sbatch", ".slurm"),
    *(".yaml", ".yml", ".json", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin", ".env"),
)
_LARGEST_HASHED = 16 << 20


class NamedFiles:
    """Reads the pipe from a command's shell, and notes each file as it is when first named."""

    START_TRACE = "BASH_XTRACEFD=$_gpusched_notes PS4=$'+$PWD\\t'; set -x"

    def __init__(self, shows_trace: bool) -> None:
        """`shows_trace` says that the user has asked for the trace too, with `set -x`."""
        self._shows_trace = shows_trace
        self._digests: dict[str, str | None] = {}
        self._rest = b""

    def read_trace(self, data: bytes) -> bool:
        """Take more of the trace. Return True if the shell says that its own work has ended."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in map(os.fsdecode, lines):
            directory, _, text = line.lstrip("+").partition("\t")
            if not text or "_gpusched_" in text:
                continue
            if self._shows_trace:
                print("+", text, file=sys.stderr)
            for name in _file_names(text):
                path = os.path.normpath(os.path.join(directory, name))
                if path not in self._digests and (_has_suffix(path) or _is_script(path)):
                    self._digests[path] = digest_of(path)
        return b"ended" in lines

    def inputs(self) -> dict[str, str]:
        """Return a digest for each file, without those that the command seems to have written."""
        return {
            path: digest
            for path, digest in self._digests.items()
            if digest and not (path.endswith(".json") and digest != digest_of(path))
        }

    def as_they_are_now(self) -> dict[str, str]:
        return {path: digest for path in self._digests if (digest := digest_of(path))}


def digest_of(path: str) -> str | None:
    """Identify a file by its content, or a large one by its size and time. None if it has none."""
    with contextlib.suppress(OSError, ValueError):
        if (info := os.stat(path)).st_size > _LARGEST_HASHED:
            return f"{info.st_size} {info.st_mtime_ns}"
        if info.st_size and os.path.isfile(path):
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return None


def _file_names(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError:  # A quoted text goes on in the next line.
        words = text.split()
    names = [word.rpartition("=")[2] for word in words]
    for option, word in itertools.pairwise(words):
        if option == "-m":
            names += (word.replace(".", "/") + end for end in (".py", "/__main__.py"))
    return names


def _has_suffix(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def _is_script(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(2) == b"#!"
    return False
