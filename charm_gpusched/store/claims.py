"""How runs share a checkpoint directory: each holds a lease on it, and claims its items.

A claim is a file named after the item, with the content of its owner's lease. Creating a name
succeeds for only one process, on NFS too, and costs the same however many runs there are.
"""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from ..core.errors import CheckpointError
from . import files, lease

_LEASES = ".live"
_CLAIMS = ".claims"
_SHARED = "-shared"
"""Ends the name of a lease whose run claims its items. Release 0.1.0 takes the whole directory."""
_YIELD_SECONDS = 1.0
_ABANDONED_SECONDS = 86400


class Claims:
    """One run's lease on a directory, and the items that it is working on there."""

    def __init__(
        self,
        directory: Path,
        run_id: str,
        renewer: lease.LeaseRenewer,
        notify: Callable[[str], object],
    ) -> None:
        self._run_id = run_id
        self._notify = notify
        self._leases = files.private_folder(directory / _LEASES)
        self._folder = files.private_folder(directory / _CLAIMS)
        self._changed = threading.Condition()
        self._held: Counter[str] = Counter()
        self._changing: set[str] = set()
        """Claims whose files some thread is creating or removing."""
        self._silent: dict[Path, float | None] = {}
        """The last heartbeat of each lease that was watched in vain."""
        self._lease = lease.Lease(
            self._leases / f"{run_id}.{os.urandom(4).hex()}{_SHARED}", renewer
        )
        try:
            self._refuse_exclusive_runs()
        except BaseException:
            self.close()
            raise

    @property
    def has_lease(self) -> bool:
        """False once the directory was deleted, or another run has taken this one for dead."""
        return os.access(self._lease.path, os.F_OK)

    def take(self, name: str) -> None:
        """Raises CheckpointError if another live run has it. Calls of one run may share it."""
        with self._alone_with(name):
            if name in self._held or self._acquire(self._folder / name):
                self._held[name] += 1

    def release(self, names: Collection[str]) -> None:
        # Without the lease, files of these names may be another run's by now.
        are_ours = bool(names) and self.has_lease
        for name in names:
            with self._alone_with(name):
                holders = self._held.pop(name, 0)
                if holders > 1:
                    self._held[name] = holders - 1
                elif holders and are_ours:
                    files.remove(self._folder / name)

    def remove_dead_leases(self) -> None:
        """Tidy up after killed runs, as far as that takes no waiting."""
        for path in self._other_leases():
            alive = lease.alive_by_lock(path)
            with contextlib.suppress(OSError):
                if alive is False or (alive is None and files.age(path) > _ABANDONED_SECONDS):
                    path.unlink()

    def close(self) -> None:
        self._lease.close()

    @contextlib.contextmanager
    def _alone_with(self, name: str) -> Iterator[None]:
        """A lock for one claim, so that a slow disk holds up no thread that wants another."""
        with self._changed:
            self._changed.wait_for(lambda: name not in self._changing)
            self._changing.add(name)
        try:
            yield
        finally:
            with self._changed:
                self._changing.remove(name)
                self._changed.notify_all()

    def _acquire(self, path: Path) -> bool:
        """True once the claim is ours, and False if another caller of this run has it."""
        while True:
            with contextlib.suppress(FileExistsError):
                self._create(path)
                return True
            if (owner := _owner_of(path)) is None:
                continue
            if owner.rpartition(".")[0] == self._run_id:
                return owner == self._lease.path.name
            self._refuse_if_alive(owner)
            # Removing a dead run's claim could remove that of a run which was quicker to replace
            # it. So the right to replace it is claimed first, in the same way.
            successor = path.with_name(f"{path.name}+")
            if not self._acquire(successor):
                return False
            if _owner_of(path) == owner:
                successor.replace(path)
                return True
            files.remove(successor)

    def _create(self, path: Path) -> None:
        try:
            os.link(self._lease.path, path)  # One step, and it uses up neither inode nor block.
        except (FileExistsError, FileNotFoundError):
            raise
        except OSError:  # The file system has no hard links, or no more for this file.
            with files.create(path) as file:
                files.write_all(file, self._lease.content)

    def _refuse_if_alive(self, owner: str) -> None:
        path = self._leases / owner
        if not owner or (beat := lease.last_beat(path)) is None:
            return
        if self._silent.get(path) != beat and self._is_alive(path):
            raise CheckpointError(
                f"An item of this call is in use by {_describe(path)}, which shares the "
                f"checkpoint in {self._folder.parent}. Runs at the same time need different "
                "items. Wait for that run, or give another directory."
            )
        self._remove_dead(path)

    def _is_alive(self, path: Path) -> bool:
        if (alive := lease.alive_by_lock(path)) is not None:
            return alive
        # All are watched, so that one wait serves for every element of a killed job array.
        beats = {other: lease.last_beat(other) for other in (path, *self._other_leases())}
        for other in lease.living(list(beats)):
            if other == path:
                return True
            del beats[other]
        self._silent.update(beats)
        return False

    def _refuse_exclusive_runs(self) -> None:
        """Each run announces itself before it looks, so two can never miss each other."""
        deadline = time.monotonic() + _YIELD_SECONDS
        while True:
            others = [path for path in self._other_leases() if not path.name.endswith(_SHARED)]
            holder = lease.find_alive(others)
            if holder is None:
                break
            # Of two that start together the younger gives way, and the older waits for it to.
            if holder.stem < self._run_id or time.monotonic() > deadline:
                raise CheckpointError(
                    f"The checkpoint in {self._folder.parent} is in use by {_describe(holder)}, "
                    "whose older charm_gpusched cannot share it. "
                    "Wait for it, or give another directory."
                )
            time.sleep(0.02)
        for path in others:
            self._remove_dead(path)

    def _other_leases(self) -> list[Path]:
        return [path for path in files.published(self._leases) if path.stem != self._run_id]

    def _remove_dead(self, path: Path) -> None:
        if lease.is_locked(path):
            self._notify(
                f"Taking over from {_describe(path)} in {self._folder.parent}: its lock is still "
                f"held, but it has given no sign of life for over {lease.SILENCE_SECONDS} s."
            )
        files.remove(path)


def _owner_of(claim: Path) -> str | None:
    """The name of its lease. None if the claim has gone, and empty if it was never finished."""
    deadline = time.monotonic() + lease.WATCH_SECONDS
    with contextlib.suppress(FileNotFoundError):
        while True:
            with contextlib.suppress(ValueError):
                return os.path.basename(str(files.read_json(claim).get("name", "")))
            if time.monotonic() > deadline or files.age(claim) > lease.WATCH_SECONDS:
                return ""
            time.sleep(0.02)
    return None


def _describe(path: Path) -> str:
    return f"run {path.stem} ({lease.describe_owner(path)})"
