"""A checkpoint directory as one caller knows it, so that each call need not read it all again."""

import threading
from collections.abc import Callable
from pathlib import Path

from ..base import files, lease
from ..base.errors import CheckpointError
from .claim_log import OtherClaims
from .claims import Claims
from .open_files import OpenFiles
from .segments import Segments
from .syncer import Syncer
from .versions import Signature, Version, Versions

FORMAT = 1
_FORMAT_FILE = "checkpoint-format.json"


class DirectoryAccess:
    """What the open calls on a directory share. It ends with the last of them.

    Nothing is held between calls: a lease would keep release 0.1.0 out, and on NFS an open file
    keeps the program from deleting the directory.
    """

    def __init__(self, claims: Claims) -> None:
        self.claims = claims
        # Apart, because closing a written file can be slow, and no load may wait for that.
        self.readers = OpenFiles(files.open_private)
        self.writers = OpenFiles(files.open_for_writing)
        self._lock = threading.Lock()
        self._calls = 1

    def join(self) -> bool:
        """False if it is too late."""
        if not self._calls or not self.claims.has_lease:
            return False
        with self._lock:
            self._calls += bool(self._calls)
            return bool(self._calls)

    def leave(self) -> None:
        with self._lock:
            self._calls -= 1
            if self._calls:
                return
        self.readers.close()
        self.writers.close()
        self.claims.close()


class CheckpointDirectory:
    def __init__(
        self,
        path: Path,
        run_id: str,
        renewer: lease.LeaseRenewer,
        syncer: Syncer,
        notify: Callable[[str], object],
    ) -> None:
        self._path = path
        self._run_id = run_id
        self._renewer = renewer
        self._syncer = syncer
        self._notify = notify
        self._opening = threading.Lock()
        self._access: DirectoryAccess | None = None
        self._others = OtherClaims(path, run_id)
        self._versions = Versions(path, run_id, syncer, notify)
        self._segments: dict[Path, Segments] = {}

    def open(self, call: Signature) -> tuple[DirectoryAccess, Version, Segments]:
        """The caller must `leave` the access."""
        with self._opening:
            access = self._join()
            try:
                version = self._versions.open(call)
                return access, version, self._current_segments(version.folder)
            except BaseException:
                access.leave()
                raise

    def _join(self) -> DirectoryAccess:
        if self._access and self._access.join():
            return self._access
        if not has_format(files.private_folder(self._path)):
            files.write_json(self._path / _FORMAT_FILE, {"format": FORMAT})
            self._syncer.add(self._path / _FORMAT_FILE)
        claims = Claims(self._path, self._run_id, self._others, self._renewer, self._notify)
        if self._access is None:
            claims.remove_dead_leases()
        self._access = DirectoryAccess(claims)
        return self._access

    def _current_segments(self, folder: Path) -> Segments:
        segments = self._segments.get(folder)
        while not (segments and segments.refresh()):
            segments = Segments(folder, self._run_id, self._syncer, self._notify)
        self._segments[folder] = segments
        return segments


def has_format(directory: Path) -> bool:
    """False for a new directory. Raises CheckpointError for a format that is not ours."""
    note = files.read_note(directory / _FORMAT_FILE)
    if note is not None and note.get("format") != FORMAT:
        raise CheckpointError(
            f"The checkpoint in {directory} has format {note.get('format')!r}, and this "
            f"charm_gpusched reads format {FORMAT}. Upgrade charm_gpusched, or give another "
            "directory."
        )
    return note is not None
