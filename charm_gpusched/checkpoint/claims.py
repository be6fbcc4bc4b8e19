"""Lets runs share a checkpoint directory: each holds a lease on it, and claims its items.

A run announces a batch of items in a file of its own, and then reads the files of the others. So
of two that want an item, at least one sees the other. Whoever sees another gives way, except that
the older run first waits for a younger one that is still deciding.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

from ..base import files, lease
from ..base.errors import CheckpointError
from .claim_log import ClaimWriter, OtherClaims

_LEASES = ".live"
_DECISION_SECONDS = 5.0
"""How long a younger run gets to decide. It may first have to watch a dead run's heartbeat."""
_POLL_SECONDS = 0.02
_ABANDONED_SECONDS = 86400


class Claims:
    """One run's lease on a directory, and the items that it is working on there."""

    def __init__(
        self, directory: Path, run_id: str, others: OtherClaims, notify: Callable[[str], object]
    ) -> None:
        self._run_id = run_id
        self._notify = notify
        self._leases = files.private_folder(directory / _LEASES)
        self._folder = files.private_folder(others.folder)
        self._taking = threading.Lock()
        self._others = others
        self._has_warned = self._has_reported_loss = False
        self._silent: dict[Path, float | None] = {}
        """The last heartbeat of each lease that was judged dead, so that no call waits again."""
        self._lease = lease.FileLease(self._leases / f"{run_id}.{os.urandom(4).hex()}-shared")
        try:
            self._own = ClaimWriter(self._folder / self._lease.path.name, self._warn)
        except BaseException:
            self.close()
            raise

    @property
    def has_lease(self) -> bool:
        """Return False once the directory was deleted, or another run took this one for dead."""
        return os.access(self._lease.path, os.F_OK)

    def report_lost_lease(self) -> None:
        """Tell the user, once, if the lease is gone."""
        if not self._has_reported_loss and not self.has_lease:
            self._has_reported_loss = True
            self._notify(
                f"This run's lease on {self._folder.parent} was deleted, perhaps by a run that "
                "took it for dead. Results are still saved, but both may work on the same items."
            )

    def take(self, version: str, keys: Collection[str]) -> None:
        """Claim all the keys, or none and raise CheckpointError if another live run has one."""
        with self._taking:
            try:
                self._own.want(version, keys)
                self._refuse_if_in_use(version, keys)
            except OSError as error:
                self._warn(error)
            except BaseException:
                self._own.release(version, keys)
                raise
            finally:
                self._own.note_decided()

    def release(self, version: str, keys: Collection[str]) -> None:
        if keys:
            self._own.release(version, keys)

    def remove_dead_leases(self) -> None:
        """Tidy up after killed runs, as far as that takes no waiting."""
        for path in self._other_leases():
            alive = lease.alive_by_lock(path)
            with contextlib.suppress(OSError):
                if alive is False or (alive is None and files.age(path) > _ABANDONED_SECONDS):
                    path.unlink()
        for path in files.published(self._folder):
            if not os.access(self._leases / path.name, os.F_OK):
                files.remove(path)

    def close(self) -> None:
        files.remove(self._folder / self._lease.path.name)
        self._lease.close()

    def _refuse_if_in_use(self, version: str, keys: Collection[str]) -> None:
        deadline = time.monotonic() + _DECISION_SECONDS
        dead: set[str] = set()  # Their files may be impossible to remove.
        while rivals := [r for r in self._others.rivals(version, keys) if r.lease not in dead]:
            rival = min(rivals)  # One that has decided, or else the oldest.
            holder = self._leases / rival.lease
            if not self._is_alive(holder):
                self._remove_dead(holder)
                dead.add(rival.lease)
            elif rival.is_deciding and holder.stem > self._run_id and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            else:
                raise CheckpointError(
                    f"An item of this call is in use by {_describe(holder)}, which shares the "
                    f"checkpoint in {self._folder.parent}. Runs at the same time need different "
                    "items. Wait for that run, or give another directory."
                )

    def _is_alive(self, path: Path) -> bool:
        if (beat := lease.last_beat(path)) is None or self._silent.get(path) == beat:
            return False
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

    def _other_leases(self) -> list[Path]:
        return [path for path in files.published(self._leases) if path.stem != self._run_id]

    def _remove_dead(self, path: Path) -> None:
        if lease.is_locked(path):
            self._notify(
                f"Taking over from {_describe(path)} in {self._folder.parent}: its lock is still "
                f"held, but it has given no sign of life for over {lease.SILENCE_SECONDS} s."
            )
        files.remove(path)
        files.remove(self._folder / path.name)

    def _warn(self, error: OSError) -> None:
        """Warn of a failed write. A full disk must not end a run that can still get results."""
        if not self._has_warned and self.has_lease:  # Saving reports a lost lease.
            self._has_warned = True
            self._notify(
                f"Items cannot be claimed in {self._folder.parent}: {error}. This run goes on, "
                "but another that is given the same items would work on them too."
            )


def _describe(path: Path) -> str:
    return f"run {path.stem} ({lease.describe_owner(path)})"
