"""A task's end of `context().report`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Report:
    """What `on_report` is called with."""

    task_id: str
    index: int
    item: Any
    """As it was given to the pool. For `apply` and an executor, the positional arguments."""
    attempt: int
    step: float | None
    metrics: dict[str, Any]
    rank: int = 0
