"""Holds the locks that keep other runs off a worker's GPUs while its runners use them."""

import os
from collections import Counter

from ..base.model.attempts import RunnerSpec
from ..hosts import gpu_locks


class GpuHolds:
    """Locks a GPU for the first of a worker's runners on it, and unlocks it after the last."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int | None] = {}
        self._users: Counter[str] = Counter()
        self._held_by: dict[int, list[str]] = {}

    def acquire(self, runner: int, spec: RunnerSpec) -> None:
        """Lock a runner's GPUs, or raise GpuTakenError. Call `release` in either case."""
        held = self._held_by[runner] = []
        for uuid in spec.gpu_uuids:
            if not self._users[uuid]:
                self._descriptors[uuid] = gpu_locks.lock(uuid, spec.lock_alone)
            self._users[uuid] += 1
            held.append(uuid)

    def release(self, runner: int) -> None:
        for uuid in self._held_by.pop(runner, ()):
            self._users[uuid] -= 1
            if not self._users[uuid] and (descriptor := self._descriptors.pop(uuid)) is not None:
                os.close(descriptor)
