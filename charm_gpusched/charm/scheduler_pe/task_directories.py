"""Looks into a task's `context().directory`, to tell the scheduler whether the task has saved."""

import contextlib
import hashlib
import os

from ...scheduler.messages import DirectoryRead, ReadDirectory
from ...values.serialize import Parcel


def read_directory(command: ReadDirectory) -> DirectoryRead:
    """Make a digest of the files' names, sizes and times. Storage may make this slow."""
    directory = command.payload.directory if isinstance(command.payload, Parcel) else None
    files = []
    for folder, _, names in os.walk(directory) if directory else ():
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):  # The next attempt may be at work there already.
                found = os.lstat(path)
                files.append((path, found.st_size, found.st_mtime_ns))
    digest = hashlib.sha256(repr(sorted(files)).encode()).hexdigest() if files else ""
    return DirectoryRead(command.job, command.task, digest)
