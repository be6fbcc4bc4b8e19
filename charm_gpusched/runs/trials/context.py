"""Provides `context()`, through which a task learns where it runs and reports its progress."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...base.errors import GpuSchedError
from .reports import Reporter


@dataclass(frozen=True)
class Context:
    """Describes a running task and the resources that it has."""

    host: str
    pe: int
    gpu_ids: list[int]
    """The task's GPUs as nvidia-smi numbers them on this host. To CUDA they are 0, 1, ..."""
    gpu_uuids: list[str]
    state: Any = None
    """What the initializer returned."""
    rank: int = 0
    world_size: int = 1
    comm: Any = None
    """The group's mpi4py communicator, with `mpi=True`."""
    task_id: str = ""
    """The id JOB.INDEX. It is empty inside an initializer."""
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
        """Publish the task's progress. With the option `on_report`, return that one's answer."""
        if self.index < 0:
            raise GpuSchedError(
                "report() is for tasks: call context() inside one, and report to that."
            )
        task = current
        if task is None or (task.id, task.attempt) != (self.task_id, self.attempt):
            return None  # A thread has outlived its task.
        return task.reporter.report((task.job, task.task, task.attempt), step, metrics)


class RunningTask(NamedTuple):
    """The makings of a `Context`, which would take too long to build for every short task."""

    base: Context
    job: int
    task: int
    """The task's index, or -1 while the function is loaded and the initializer runs."""
    attempt: int
    directory: str | None
    reporter: Reporter

    @property
    def id(self) -> str:
        return f"{self.job}.{self.task}"


current: RunningTask | None = None
"""The task that this process is running, or has run last."""


def running_attempt() -> tuple[str, int] | None:
    """Return the id and the attempt of the task that is running, if one is."""
    task = current
    return (task.id, task.attempt) if task and task.task >= 0 else None


def context() -> Context:
    """Return the context of the calling task or initializer."""
    task = current
    if task is None:
        raise GpuSchedError("context() is for tasks and initializers, and this is neither.")
    if task.task < 0:
        return task.base
    return replace(
        task.base, task_id=task.id, index=task.task, attempt=task.attempt, _directory=task.directory
    )
