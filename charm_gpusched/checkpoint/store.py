"""Results kept on disk, so that a rerun computes only what is missing.

Any thread may call any method. While results are being written, no lock is held that `open`,
`key`, `load` or `claim` need, and only `CheckpointStore.close` waits for an fsync.
"""

import contextlib
import os
import shlex
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..base import files, lease
from ..base.errors import CheckpointError
from ..base.text import printable
from ..values.identity.fingerprint import digest_and_classes
from .directory import CheckpointDirectory, DirectoryAccess, has_format
from .segments import Segments, key_of, parts_of_key
from .syncer import Syncer
from .versions import Dependencies, Signature, Version


class CheckpointStore:
    """All checkpoints of one caller. `notify` may be called from any thread."""

    def __init__(
        self,
        run_id: str,
        notify: Callable[[str], object] = print,
        trusted_folders: Sequence[str] = (),
    ) -> None:
        self._run_id = run_id
        self._notify: Callable[[str], object] = lambda message: notify(printable(message))
        self._trusted_folders = files.resolved(trusted_folders)
        self._syncer = Syncer(self._notify)
        self._renewer = lease.LeaseRenewer()
        self._lock = threading.Lock()
        self._directories: dict[Path, CheckpointDirectory] = {}
        self._open: set[Checkpoint] = set()
        self._told: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()
        self._is_closed = False

    def open(
        self,
        directory: str | os.PathLike[str],
        function: Callable[..., Any],
        initializer: Callable[..., Any] | None = None,
        initargs: Sequence[object] = (),
        version: object = None,
        star: bool = False,
        occurrences: dict[bytes, int] | None = None,
        dependencies: Dependencies | None = None,
    ) -> "Checkpoint":
        """`occurrences` lets several calls count their equal items as one sequence."""
        call = Signature.of(function, initializer, initargs, version, star)
        with explained(directory):
            path = files.with_trust(directory, self._trusted_folders)
        if not self._is_closed:
            with explained(path):
                opened = self._directory(path).open(call)
            checkpoint = Checkpoint(self, path, *opened, {} if occurrences is None else occurrences)
            try:
                if dependencies:
                    self._check(checkpoint, dependencies)
            except BaseException:
                checkpoint.close()
                raise
            with self._lock:
                if not self._is_closed:
                    self._open.add(checkpoint)
                    return checkpoint
            checkpoint.close()
        raise CheckpointError(f"The checkpoint in {path} cannot be opened: its pool has closed.")

    def close(self) -> None:
        """Close every call's checkpoint, and wait until the disk itself has what was saved."""
        with self._lock:
            self._is_closed = True
            still_open = list(self._open)
        for checkpoint in still_open:
            try:
                checkpoint.close()
            except CheckpointError as error:
                self._notify(str(error))
        self._renewer.close()
        self._syncer.close()
        self._directories.clear()

    def _check(self, checkpoint: "Checkpoint", dependencies: Dependencies) -> None:
        version = checkpoint._version

        def is_at_work() -> bool:
            with self._lock:
                return any(c._claimed and c._version.folder == version.folder for c in self._open)

        with explained(version.folder):
            checkpoint.warning = version.check_dependencies(dependencies, is_at_work)

    def _directory(self, path: Path) -> CheckpointDirectory:
        with self._lock:
            if path not in self._directories:
                self._directories[path] = CheckpointDirectory(
                    path, self._run_id, self._renewer, self._syncer, self._notify
                )
            return self._directories[path]

    def _is_news(self, subject: object, trouble: str) -> bool:
        """True only the first time, so that trouble which hits many calls is told once."""
        with self._lock:
            told = self._told.setdefault(subject, set())
            is_news = trouble not in told
            told.add(trouble)
        return is_news


class Checkpoint:
    """One call's view of a checkpoint directory. Raises nothing but CheckpointError."""

    def __init__(
        self,
        store: CheckpointStore,
        directory: Path,
        access: DirectoryAccess,
        version: Version,
        segments: Segments,
        occurrences: dict[bytes, int],
    ) -> None:
        self.warning: str | None = None
        """Of a change that the call goes on in spite of."""
        self.tasks_folder = str(version.tasks)
        """Holds each task's own directory, whose name is the item's key."""
        self._store = store
        self._directory = directory
        self._access = access
        self._version = version
        self._segments = segments
        self._occurrences = occurrences
        self._claimed: set[str] = set()
        self._lock = store._lock  # Calls may share `occurrences`.
        self._saving = True
        self._has_saved = False
        self._is_closed = False

    def key(self, item: object) -> str:
        """Names the item by its content, and by how many equal items came before it."""
        digest, classes = digest_and_classes(item)
        if classes:
            # If the folder has been deleted, `save` says so.
            with explained(self._directory), contextlib.suppress(FileNotFoundError):
                self._version.check_classes(classes)
        content = digest[:16]
        with self._lock:
            occurrence = self._occurrences.get(content, 0)
            self._occurrences[content] = occurrence + 1
        return key_of(content, occurrence)

    def load(self, key: str) -> bytes | None:
        if key not in self._segments:
            return None
        with explained(self._directory):
            return self._segments.load(key, self._access.readers)

    def claim(self, keys: Sequence[str]) -> None:
        """Keep other runs from these items until they are saved or the call closes.

        If another live run has one, none is claimed, and that is a CheckpointError.
        """
        if self._is_closed or not keys:
            return
        try:
            self._access.claims.take(self._version.id, keys)
        except CheckpointError:
            with self._lock:  # Or a second try would pass for further occurrences.
                for content, occurrence in map(parts_of_key, reversed(keys)):
                    if self._occurrences[content] == occurrence + 1:
                        self._occurrences[content] = occurrence
            raise
        with self._lock:
            self._claimed.update(keys)
        if self._is_closed:
            self._release(keys)

    def save(self, records: Iterable[tuple[str, bytes | memoryview]]) -> None:
        """Hand results to the system at once. After one failure, the call saves nothing more."""
        results = dict(records)
        if results and self._saving:
            self._saving = False
            with self._writing():
                self._version.check_exists()
                self._segments.append(results, self._access.writers)
                self._has_saved = True
                self._saving = not self._is_closed
                self._check_lease()
        self._release(results)

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._store._open.discard(self)
        try:
            if self._saving and self._has_saved:
                with self._writing():
                    self._segments.flush(self._access.writers)
        finally:
            self._saving = False
            self._release(self._claimed)
            self._access.leave()

    def _release(self, keys: Collection[str]) -> None:
        with self._lock:
            claimed = self._claimed.intersection(keys)
            self._claimed -= claimed
        self._access.claims.release(self._version.id, claimed)

    def _check_lease(self) -> None:
        if not self._access.claims.has_lease and self._store._is_news(self._access, "lease"):
            self._store._notify(
                f"This run's lease on {self._directory} was deleted, perhaps by a run that took "
                "it for dead. Results are still saved, but both may work on the same items."
            )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and self._version.exists():
                raise CheckpointError(
                    f"Results can no longer be saved in {self._directory}: {error.strerror}. "
                    "Those saved so far are intact. Make room there, and a rerun goes on from them."
                ) from error
            whole = not self._access.claims.has_lease
            if self._store._is_news(self._access if whole else self._segments, "gone"):
                raise CheckpointError(
                    f"The checkpoint in {self._directory if whole else self._version.folder} was "
                    "deleted or moved while in use. The calls that had it open save nothing more."
                ) from error


def check_folder(path: str | os.PathLike[str], trusted_folders: Sequence[str]) -> str | None:
    """What would keep a checkpoint out of `path`, with the fix. Leaves nothing behind."""
    folder = Path(path)
    try:
        folder = files.with_trust(path, files.resolved(trusted_folders))
        nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
        if nearest == folder:
            has_format(files.private_folder(folder))
        # Some file systems ignore the mode or the owner that a new file is given.
        with tempfile.TemporaryDirectory(prefix=".", dir=nearest) as name:
            probe = type(folder)(name, "probe")
            files.write_json(probe, {})
            try:
                files.private_folder(probe.parent)
                files.read_json(probe)
            except files.NotPrivateError:
                raise files.NotPrivateError(
                    f"the file system of {folder} does not keep new files private"
                ) from None
    except files.NotPrivateError as error:
        return printable(f"{folder} is refused: {error}. {_how_to_trust(folder)}")
    except (OSError, ValueError) as error:
        return printable(
            f"{folder} cannot be used: {error}. Put that right, or give another directory."
        )
    except CheckpointError as error:
        return printable(str(error))
    return None


@contextlib.contextmanager
def explained(directory: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except files.UntrustedFileError as error:
        way_on = f" {_how_to_trust(directory)}" if isinstance(error, files.NotPrivateError) else ""
        raise CheckpointError(
            f"The checkpoint is refused, because loading a result can run code: {error}.{way_on}"
        ) from None
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"The checkpoint in {directory} cannot be used: {error}. "
            "Put that right, or give another directory."
        ) from error


def _how_to_trust(directory: str | os.PathLike[str]) -> str:
    return (
        "If you trust everyone who can write there, list it in the setting trusted_folders: "
        f"export CHARM_GPUSCHED_TRUSTED_FOLDERS={shlex.quote(os.fspath(directory))}"
    )
