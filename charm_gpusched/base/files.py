"""Reads and writes files that only their owner may touch, and that appear whole or not at all."""

import contextlib
import json
import os
import shlex
import stat
import time
from collections.abc import Iterable
from pathlib import Path, PosixPath
from typing import Any, BinaryIO

from .errors import ConfigError

_ENCODER = json.JSONEncoder(separators=(",", ":"), default=str)


class UntrustedFileError(OSError):
    """Another user could have written this file, or it is no ordinary file."""


class NotPrivateError(UntrustedFileError):
    """A file is refused for its owner or mode, so trusting its folder would let it pass."""


class TrustedPath(PosixPath):
    """A path whose owner and mode are not checked. Paths made from it are of this type too."""


def working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise ConfigError(
            "The working directory has been deleted, and tasks would start in it. "
            "Change to another first."
        ) from None


def resolved(folders: Iterable[str]) -> list[str]:
    return [os.path.realpath(os.path.expanduser(folder)) for folder in folders if folder]


def with_trust(path: str | os.PathLike[str], trusted_folders: Iterable[str]) -> Path:
    """Return the absolute path, as a `TrustedPath` if it leads to or into a trusted folder."""
    absolute = Path(os.path.expanduser(path)).absolute()
    for folder in resolved(trusted_folders):
        if Path(os.path.realpath(absolute)).is_relative_to(folder):
            return TrustedPath(absolute)
    return absolute


def require_private(path: Path, info: os.stat_result) -> None:
    """Raise NotPrivateError if another user owns or can write the file, unless it is trusted."""
    if isinstance(path, TrustedPath):
        return
    if info.st_uid != os.geteuid():
        raise NotPrivateError(f"{path} belongs to another user (uid {info.st_uid})")
    if info.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise NotPrivateError(
            f"other users can write to {path} "
            f"(if none of them has, run: chmod -R go-w {shlex.quote(str(path))})"
        )


def private_folder(path: Path) -> Path:
    """Create a folder for this user alone, or check the one that is there."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    require_private(path, path.stat())
    return path


def create(path: Path) -> BinaryIO:
    """Create a private file. It is unbuffered, so the system has whatever was written."""
    return open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", buffering=0)


def open_for_writing(path: Path) -> BinaryIO:
    """Open again what `create` has made. It is buffered, so errors may come only on closing."""
    return open(os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "wb")


def open_private(path: Path) -> BinaryIO:
    """Open for reading. The open file is checked, so it cannot be swapped after the check."""
    # Without O_NONBLOCK, opening a named pipe waits for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        info = os.fstat(descriptor)
        if not stat.S_ISREG(info.st_mode):
            raise UntrustedFileError(f"{path} is not a regular file")
        require_private(path, info)
    except OSError:
        os.close(descriptor)
        raise
    return open(descriptor, "rb")


def write_all(file: BinaryIO, data: bytes | bytearray | memoryview) -> None:
    """Write all the data: one system call writes at most 2 GiB, and less on a disk near full."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def draft_of(path: Path) -> Path:
    """Return a temporary name beside `path` that `published` leaves out."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}")


def published(folder: Path) -> list[Path]:
    """Return the folder's entries in order, without drafts and other hidden files."""
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]


def remove(path: Path) -> None:
    """Delete a file if possible, and ignore a failure."""
    with contextlib.suppress(OSError):
        path.unlink()


def encode_json(value: object) -> bytes:
    return _ENCODER.encode(value).encode() + b"\n"


def write_json(path: Path, value: object) -> None:
    """Replace a file in one step, so that no reader sees half of it."""
    draft = draft_of(path)
    try:
        with create(draft) as file:
            write_all(file, encode_json(value))
        draft.replace(path)
    except BaseException:
        remove(draft)
        raise


def read_json(path: Path, limit: int | None = None) -> dict[str, Any]:
    """Read a JSON object from a private file. Raise ValueError if it is damaged or too large."""
    with open_private(path) as file:
        if limit is not None and os.fstat(file.fileno()).st_size > limit:
            raise ValueError(f"{path} is larger than {limit} bytes")
        try:
            value = json.load(file)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, dict):
        raise ValueError(f"{path} is damaged")
    return value


def read_note(path: Path) -> dict[str, Any] | None:
    """Like `read_json`, but return None if the file is missing or a power cut has left it blank."""
    try:
        return read_json(path)
    except FileNotFoundError:
        return None
    except ValueError:
        with open_private(path) as file:
            if any(file.read()):
                raise
        return None


def modified(path: Path) -> float:
    """Return when a file last changed. Opening it makes an NFS client ask the server."""
    with open_private(path) as file:
        return os.fstat(file.fileno()).st_mtime


def age(path: Path) -> float:
    """Return the seconds since a file changed, by the file system's clock and not this host's."""
    import tempfile  # It imports `random`, which a runner would then seed for every task.

    try:
        with tempfile.TemporaryFile(dir=path.parent, prefix=".") as probe:
            now = os.fstat(probe.fileno()).st_mtime
    except OSError:
        now = time.time()
    return now - modified(path)
