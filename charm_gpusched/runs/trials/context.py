"""What a task can know about itself."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...base.errors import GpuSchedError
from .reports import Reporter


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

    def report(self, /, step: Any = None, **metrics: Any) -> Any:
        """Publish the task's progress. With the option `on_report`, wait for that one's answer."""
        if self.index < 0:
            raise GpuSchedError(
                "report() is for tasks: call context() inside one, and report to that."
            )
        if (now := current) is None or (f"{now[1]}.{now[2]}", now[3]) != (
            self.task_id,
            self.attempt,
        ):
            return None  # A thread has outlived its task.
        return now[5].report(now[1:4], step, metrics)


Current = tuple[Context, int, int, int, str | None, Reporter]
current: Current | None = None
"""The runner's context, job, index, attempt, directory and reporter: cheap to set for each task."""


def running_attempt() -> tuple[str, int] | None:
    """Return the id and the attempt of the task that is running, if one is."""
    now = current
    return (f"{now[1]}.{now[2]}", now[3]) if now and now[2] >= 0 else None


def context() -> Context:
    """Where and as what the calling task runs."""
    if current is None:
        raise GpuSchedError("context() is for tasks and initializers, and this is neither.")
    base, job, index, attempt, directory, _ = current
    if index < 0:
        return base
    return replace(
        base, task_id=f"{job}.{index}", index=index, attempt=attempt, _directory=directory
    )
