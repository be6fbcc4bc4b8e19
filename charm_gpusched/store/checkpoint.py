"""Results kept on disk, so that a rerun computes only what is missing."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import CheckpointError
from ..core.text import printable
from . import files, lease
from .fingerprint import Hasher
from .segments import Segments
from .versions import Signature, Version

FORMAT = 1
_FORMAT_FILE = "checkpoint-format.json"
_YIELD_SECONDS = 1.0


class Checkpoint:
    """One call's view of a checkpoint directory. Raises nothing but CheckpointError."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        run_id: str,
        function: Callable[..., Any],
        initializer: Callable[..., Any] | None = None,
        initargs: Sequence[object] = (),
        version: object = None,
        star: bool = False,
        notify: Callable[[str], object] = print,
        occurrences: dict[bytes, int] | None = None,
    ) -> None:
        """`occurrences` lets several calls in turn count their equal items as one sequence."""
        self._directory = Path(directory).expanduser().absolute()
        self._occurrences = {} if occurrences is None else occurrences
        self._saving = True
        call = Signature.of(function, initializer, initargs, version, star)
        writer = f"{run_id}.{os.urandom(4).hex()}"

        def tell(message: str) -> None:
            notify(printable(message))

        with self._explained(), contextlib.ExitStack() as undo:
            _check_format(files.private_folder(self._directory))
            live = files.private_folder(self._directory / ".live")
            self._lease = lease.Lease(live / writer)
            undo.callback(self._lease.close)
            _refuse_other_runs(live, run_id)
            self._version = Version(self._directory, call, run_id, tell)
            self._segments = Segments(self._version.folder, writer, tell)
            undo.pop_all()

    def key(self, item: object) -> str:
        """Names the item by its content, and by how many equal items came before it."""
        hasher = Hasher()
        content = hasher.digest(item)[:16]
        if hasher.classes:
            with self._explained():
                self._version.check_classes(hasher.classes)
        occurrence = self._occurrences.get(content, 0)
        self._occurrences[content] = occurrence + 1
        return f"{content.hex()}-{occurrence}"

    def load(self, key: str) -> bytes | None:
        with self._explained():
            return self._segments.load(_packed(key))

    def save(self, records: Iterable[tuple[str, bytes | memoryview]]) -> None:
        """Hand results to the system at once. After one failure, nothing more is saved."""
        if self._saving:
            with self._writing():
                self._segments.append((_packed(key), value) for key, value in records)

    def sync(self) -> None:
        """Wait until the disk itself has what was saved."""
        if self._saving:
            with self._writing():
                self._segments.sync()

    def task_directory(self, key: str) -> str:
        return os.path.join(self._version.tasks, key)

    def close(self) -> None:
        try:
            self.sync()
        finally:
            self._saving = False
            with contextlib.suppress(OSError):  # Syncing has reported whatever this could.
                self._segments.close()
            self._lease.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except files.UntrustedFileError as error:
            raise CheckpointError(
                f"The checkpoint is refused, because loading a result can run code: {error}."
            ) from None
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"The checkpoint in {self._directory} cannot be used: {error}. "
                "Put that right, or give another directory."
            ) from error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._saving = False  # Whatever interrupts a write may leave half a record.
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"Results can no longer be saved in {self._directory}: {error.strerror}. "
                "Those saved so far are intact. Make room there, and a rerun goes on from them."
            ) from error
        self._saving = True


def _packed(key: str) -> bytes:
    content, _, occurrence = key.partition("-")
    return bytes.fromhex(content) + int(occurrence).to_bytes(8, "little")


def _check_format(directory: Path) -> None:
    path = directory / _FORMAT_FILE
    if not path.exists():
        files.write_json(path, {"format": FORMAT}, durable=True)
    found = files.read_json(path).get("format")
    if found != FORMAT:
        raise CheckpointError(
            f"The checkpoint in {directory} has format {found!r}, and this charm_gpusched reads "
            f"format {FORMAT}. Upgrade charm_gpusched, or give another directory."
        )


def _refuse_other_runs(live: Path, run_id: str) -> None:
    """Each run announces itself before it looks, so two can never miss each other."""
    deadline = time.monotonic() + _YIELD_SECONDS
    while True:
        others = [path for path in files.published(live) if path.stem != run_id]
        rival = lease.find_alive(others)
        if rival is None:
            break
        # Of two that start together the younger gives way, and the older waits for it to.
        if rival.stem < run_id or time.monotonic() > deadline:
            raise CheckpointError(
                f"The checkpoint in {live.parent} is in use by run {rival.stem} "
                f"({lease.describe_owner(rival)}). Wait for it, or give another directory."
            )
        time.sleep(0.02)
    for path in others:
        files.remove(path)
