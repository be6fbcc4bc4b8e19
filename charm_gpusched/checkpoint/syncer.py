"""Gets written files onto the disk itself, in a thread, so that no writer waits for that."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

SYNC_SECONDS = 1.0


class Syncer:
    """Syncs what has been added, at most once in `SYNC_SECONDS`. Keeps no file open."""

    def __init__(self, notify: Callable[[str], object]) -> None:
        self._notify = notify
        self._lock = threading.Lock()
        self._dirty: dict[Path, None] = {}
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._has_failed = False

    def add(self, path: Path) -> None:
        """Note a file that was written, or a folder that has gained one."""
        with self._lock:
            self._dirty[path] = None
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="gpusched-sync", daemon=True)
                self._thread.start()

    def close(self) -> None:
        """End the thread, and sync what is left."""
        self._closed.set()
        with self._lock:
            thread = self._thread
        if thread:
            thread.join()
        self._sync()

    def _run(self) -> None:
        while not self._closed.wait(SYNC_SECONDS):
            self._sync()

    def _sync(self) -> None:
        with self._lock:
            dirty, self._dirty = self._dirty, {}
        for path in dirty:
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
            except FileNotFoundError:
                pass
            except OSError as error:
                # Not every file system can sync a folder, or needs to.
                if not self._has_failed and not os.path.isdir(path):
                    self._has_failed = True
                    self._notify(
                        f"{path} could not be synced to the disk: {error.strerror}. "
                        "A rerun computes whatever results were lost there."
                    )
