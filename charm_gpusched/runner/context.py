"""What a task can know about itself."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..core.errors import GpuSchedError


@dataclass(frozen=True)
class Context:
    host: str
    pe: int
    gpu_ids: list[int]
    """As nvidia-smi shows them on this host. To CUDA, the task's GPUs are 0, 1 and so on."""
    gpu_uuids: list[str]
    state: Any = None
    """What the initializer returned."""
    rank: int = 0
    world_size: int = 1
    comm: Any = None
    """The group's mpi4py communicator, with `mpi=True`."""
    task_id: str = ""
    """Empty inside an initializer."""
    index: int = -1
    attempt: int = 0
    _directory: str | None = field(default=None, repr=False)

    @property
    def directory(self) -> Path | None:
        """The item's own folder under `checkpoint`, kept across retries and reruns."""
        if self._directory is None:
            return None
        path = Path(self._directory)
        for folder in path.parent, path:
            os.makedirs(folder, 0o700, exist_ok=True)
        return path


Current = tuple[Context, int, int, int, str | None]
current: Current | None = None
"""The runner's context, then job, index, attempt and directory: cheap to set for every task."""


def context() -> Context:
    """Where and as what the calling task runs."""
    if current is None:
        raise GpuSchedError("context() is for tasks and initializers, and this is neither.")
    base, job, index, attempt, directory = current
    if index < 0:
        return base
    return replace(
        base, task_id=f"{job}.{index}", index=index, attempt=attempt, _directory=directory
    )
