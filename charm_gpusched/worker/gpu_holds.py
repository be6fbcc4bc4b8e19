"""Holds the locks that keep other runs off a worker's GPUs while its runners use them."""

import os
from collections.abc import Sequence

from ..base.model.attempts import RunnerSpec
from ..hosts import gpu_locks


class GpuHolds:
    """Locks a GPU for the first of a worker's runners on it, and unlocks it after the last."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int | None] = {}
        self._gpus_of_runners: dict[int, Sequence[str]] = {}

    def acquire(self, runner: int, spec: RunnerSpec) -> None:
        """Lock a runner's GPUs, or raise GpuTakenError. Call `release` in either case."""
        self._gpus_of_runners[runner] = spec.gpu_uuids
        for uuid in spec.gpu_uuids:
            if uuid not in self._descriptors:
                self._descriptors[uuid] = gpu_locks.lock(uuid, spec.lock_alone)

    def release(self, runner: int) -> None:
        self._gpus_of_runners.pop(runner, None)
        for uuid in set(self._descriptors).difference(*self._gpus_of_runners.values()):
            if (descriptor := self._descriptors.pop(uuid)) is not None:
                os.close(descriptor)
