"""Keeps what a run knows of one checkpoint directory, so that no call reads it all again."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from ..base import files
from ..base.errors import CheckpointError
from .changes.refusal import Dependency
from .claim_log import OtherClaims
from .claims import Claims
from .segments import Segments
from .signature import Signature
from .syncer import Syncer
from .versions import Version, Versions

FORMAT = 2
_FORMAT_FILE = "checkpoint-format.json"


class CheckpointDirectory:
    """One directory, as one run uses it. The calls that are open share one lease on it.

    No lease is held between calls: on NFS, its open file would keep the program from deleting
    the directory.
    """

    def __init__(
        self, path: Path, run_id: str, syncer: Syncer, notify: Callable[[str], object]
    ) -> None:
        self.path = path
        self.reported_deleted: weakref.WeakSet[Claims | Segments] = weakref.WeakSet()
        """What the user knows to be deleted, so that further calls need not say it again."""
        self._run_id = run_id
        self._syncer = syncer
        self._notify = notify
        self._lock = threading.RLock()
        self._claims: Claims | None = None
        self._open_calls: Counter[Claims] = Counter()
        """Older calls keep their own claims if the directory was deleted under them."""
        self._others = OtherClaims(path, run_id)
        self._versions = Versions(path, run_id, syncer, notify)
        self._segments: dict[Path, Segments] = {}

    def open(
        self, call: Signature, dependencies: Iterable[Dependency], is_busy: Callable[[Path], bool]
    ) -> tuple[Claims, Version, Segments]:
        """Open the call's version, with an up-to-date index. The caller must `leave` later."""
        with self._lock:
            claims = self._current_claims()
            self._open_calls[claims] += 1
            try:
                version = self._versions.open(call, dependencies, is_busy)
                return claims, version, self._current_segments(version.folder)
            except BaseException:
                self.leave(claims)
                raise

    def leave(self, claims: Claims) -> None:
        with self._lock:
            self._open_calls[claims] -= 1
            if not self._open_calls[claims]:
                del self._open_calls[claims]
                claims.close()

    def _current_claims(self) -> Claims:
        if self._claims and self._claims in self._open_calls and self._claims.has_lease:
            return self._claims
        if not format_of(files.private_folder(self.path)):
            files.write_json(self.path / _FORMAT_FILE, {"format": FORMAT})
            self._syncer.add(self.path / _FORMAT_FILE)
        is_first = self._claims is None
        self._claims = Claims(self.path, self._run_id, self._others, self._notify)
        if is_first:
            self._claims.remove_dead_leases()
        return self._claims

    def _current_segments(self, folder: Path) -> Segments:
        segments = self._segments.get(folder)
        while not (segments and segments.refresh()):
            segments = Segments(folder, self._run_id, self._syncer, self._notify)
        self._segments[folder] = segments
        return segments


def format_of(directory: Path) -> int | None:
    """Return None for a new directory. Raise CheckpointError for a format that is not ours."""
    if (note := files.read_note(directory / _FORMAT_FILE)) is None:
        return None
    if note.get("format") not in range(1, FORMAT + 1):
        raise CheckpointError(
            f"The checkpoint in {directory} has format {note.get('format')!r}, and this "
            f"charm_gpusched reads formats up to {FORMAT}. Upgrade charm_gpusched, or give another "
            "directory."
        )
    return int(note["format"])
