"""Opens a checkpoint for each call, through which the call loads, claims and saves its results.

Any thread may call any method. While results are being written, no lock is held that `open`,
`key`, `load` or `claim` need, and only `CheckpointStore.close` waits for an fsync.
"""

import contextlib
import functools
import os
import shlex
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..base import files
from ..base.errors import CheckpointError
from ..base.text import printable
from ..values.identity.fingerprint import fingerprint
from .changes.inputs import Environment
from .changes.refusal import Dependency, check_inputs
from .directory import CheckpointDirectory, format_of
from .memmaps import Memmaps
from .segments import key_of, parts_of_key
from .signature import Signature
from .syncer import Syncer
from .versions import class_dependencies


class CheckpointStore:
    """All checkpoints of one caller. It may call `notify` from any thread."""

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
        self._lock = threading.Lock()
        self._directories: dict[Path, CheckpointDirectory] = {}
        self._open: set[Checkpoint] = set()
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
        dependencies: Iterable[Dependency] = (),
        environment: Environment | None = None,
    ) -> "Checkpoint":
        """Open a call's checkpoint. Calls that share `occurrences` count equal items together.

        With an `environment`, a saved result is refused if what its task has read has changed.
        """
        with explained(directory):
            path = files.with_trust(directory, self._trusted_folders)
            is_old = path.is_dir() and format_of(files.private_folder(path)) == 1
        call = Signature.of(function, initializer, initargs, version, star, is_old)
        with explained(path), contextlib.ExitStack() as on_error:
            shared = self._directory(path)
            checkpoint = Checkpoint(self, shared, call, occurrences, dependencies, environment)
            on_error.callback(checkpoint.close)
            with self._lock:
                self._refuse_if_closed(path)
                self._open.add(checkpoint)
            on_error.pop_all()
        return checkpoint

    def close(self) -> None:
        """Close every call's checkpoint, and wait until the disk itself has what was saved."""
        with self._lock:
            self._is_closed = True
            still_open = list(self._open)
        for checkpoint in still_open:
            checkpoint.close()
        self._syncer.close()
        self._directories.clear()

    def _directory(self, path: Path) -> CheckpointDirectory:
        with self._lock:
            self._refuse_if_closed(path)
            if path not in self._directories:
                directory = CheckpointDirectory(path, self._run_id, self._syncer, self._notify)
                self._directories[path] = directory
            return self._directories[path]

    def _refuse_if_closed(self, path: Path) -> None:
        if self._is_closed:
            raise CheckpointError(
                f"The checkpoint in {path} cannot be opened: its pool has closed."
            )

    def _is_busy(self, folder: Path) -> bool:
        """Return whether a call is computing results for this version."""
        with self._lock:
            return any(other.claimed and other.version.folder == folder for other in self._open)


class Checkpoint:
    """One call's view of a checkpoint directory. Its methods raise only CheckpointError."""

    def __init__(
        self,
        store: CheckpointStore,
        directory: CheckpointDirectory,
        call: Signature,
        occurrences: dict[bytes, int] | None,
        dependencies: Iterable[Dependency],
        environment: Environment | None,
    ) -> None:
        dependencies = list(dependencies)
        opened = directory.open(call, dependencies, store._is_busy)
        self._claims, self.version, self._segments = opened
        self.environment = environment
        self._memmaps = Memmaps(self.version, checks_inputs=environment is not None)
        self._checked = {(each.name, each.state) for each in dependencies}
        self.tasks_folder = str(self.version.tasks)
        """The folder of the tasks' own directories, each of which is named by its item's key."""
        self.claimed: set[str] = set()
        self._store = store
        self._directory = directory
        self._occurrences = {} if occurrences is None else occurrences
        self._lock = store._lock  # Calls may share `occurrences`.
        self._has_failed = self._is_closed = False

    def watch(self, memmaps: Iterable[Any], why: str) -> None:
        """Have saved results depend on the files behind those of these arrays that are writable."""
        with explained(self._directory.path), contextlib.suppress(FileNotFoundError):
            self._memmaps.add(memmaps, why)

    def key(self, item: object, dependencies: Iterable[Dependency] = ()) -> str:
        """Name the item by its content, and by how many equal items came before it.

        Refuse a change in its `dependencies`, or in its classes, of which a key has only names.
        """
        digests, classes = fingerprint(item, is_format_1=bool(self.version.call.former))
        if (classes or dependencies) and self.version.call.label is None:
            self._check([*dependencies, *class_dependencies(classes)])
        content = digests[0][:16]
        for former in digests[1:]:
            if key_of(former[:16], 0) in self._segments:
                content = former[:16]
        with self._lock:
            occurrence = self._occurrences.get(content, 0)
            self._occurrences[content] = occurrence + 1
        return key_of(content, occurrence)

    def load(self, key: str) -> bytes | None:
        """Return the saved result, for `stored_names.unpack_saved`, or None if there is none."""
        if key not in self._segments:
            return None
        with explained(self._directory.path):
            self._memmaps.refuse_if_emptied()
            saved, version = self._segments.load(key), self.version
            if saved and self.environment:
                name = version.call.name
                check_inputs(saved, self.environment, self._segments, name, version.folder)
            return saved

    def saved_by(self, key: str) -> str:
        """Return the id of the run that saved this result."""
        return self._segments.writer_of(key)

    def claim(self, keys: Sequence[str]) -> None:
        """Keep other runs from these items until they are saved or the call closes.

        If another live run has one, claim none and raise CheckpointError.
        """
        if self._is_closed or not keys:
            return
        try:
            self._claims.take(self.version.id, keys)
        except CheckpointError:
            with self._lock:  # Uncount them, or a second try would pass for further occurrences.
                for content, occurrence in map(parts_of_key, reversed(keys)):
                    if self._occurrences[content] == occurrence + 1:
                        self._occurrences[content] = occurrence
            raise
        with self._lock:
            self.claimed.update(keys)
        if self._is_closed:
            self._release(keys)

    def save(self, records: Iterable[tuple[str, bytes | memoryview]]) -> None:
        """Hand results to the system at once. After one failure, the call saves nothing more."""
        results = dict(records)
        if results and not (self._has_failed or self._is_closed):
            try:
                self.version.check_exists()
                self._memmaps.note_writes()
                self._segments.append(results)
            except OSError as error:
                self._has_failed = True
                self._raise_if_news(error)
            else:
                self._claims.report_lost_lease()
        self._release(results)

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._store._open.discard(self)
        self._release(self.claimed)
        self._directory.leave(self._claims)

    def _check(self, dependencies: Iterable[Dependency]) -> None:
        """Refuse a change in what items use."""
        new = [each for each in dependencies if (each.name, each.state) not in self._checked]
        if not new:
            return
        is_busy = functools.partial(self._store._is_busy, self.version.folder)
        # If the folder has been deleted, `save` says so.
        with explained(self._directory.path), contextlib.suppress(FileNotFoundError):
            self.version.check(new, is_busy)
        self._checked.update((each.name, each.state) for each in new)

    def _release(self, keys: Collection[str]) -> None:
        with self._lock:
            claimed = self.claimed.intersection(keys)
            self.claimed -= claimed
        self._claims.release(self.version.id, claimed)

    def _raise_if_news(self, error: OSError) -> None:
        """Explain a failed write. A deletion hits every open call, and only the first raises."""
        path = self._directory.path
        if not isinstance(error, FileNotFoundError) and self.version.exists():
            raise CheckpointError(
                f"Results can no longer be saved in {path}: {error.strerror}. "
                "Those saved so far are intact. Make room there, and a rerun goes on from them."
            ) from error
        is_whole = not self._claims.has_lease
        deleted = self._claims if is_whole else self._segments
        if deleted not in self._directory.reported_deleted:
            self._directory.reported_deleted.add(deleted)
            raise CheckpointError(
                f"The checkpoint in {path if is_whole else self.version.folder} was deleted or "
                "moved while in use. The calls that had it open save nothing more."
            ) from error


def check_folder(path: str | os.PathLike[str], trusted_folders: Sequence[str]) -> str | None:
    """Return what would keep a checkpoint out of `path`, with the fix. Leave nothing behind."""
    folder = Path(path)
    try:
        folder = files.with_trust(path, files.resolved(trusted_folders))
        nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
        if nearest == folder:
            format_of(files.private_folder(folder))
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
    """Turn errors of the file system into a CheckpointError that names the fix."""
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
