"""A Charm4py pool that keeps every GPU of every host working.

Names are imported on first use, so the command line, `connect` and `context` never load Charm++.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from .base.program import sources
from .charm import start_hook

if TYPE_CHECKING:
    from .api.calls.futures import Future, TaskFuture, as_completed
    from .api.default import pool
    from .api.plain.pool import Pool
    from .api.registration import register_joblib
    from .base.errors import (
        CheckpointError,
        ConfigError,
        ControlError,
        GpuSchedError,
        SerializationError,
        TaskCancelledError,
        TaskCrashedError,
        TaskTimeoutError,
        UnschedulableError,
    )
    from .base.settings.loading import configure
    from .charm.scheduler_pe.constant_workers_per_host import ConstantWorkersPerHostPoolScheduler
    from .checkpoint.reading import read_checkpoint
    from .runs.records.control import connect
    from .runs.records.results import read_results
    from .runs.trials.context import Context, context
    from .runs.trials.reports import Report
    from .scheduler.resources import PlacementGroup, Resources, requires

__all__ = [
    "CheckpointError",
    "ConfigError",
    "ConstantWorkersPerHostPoolScheduler",
    "Context",
    "ControlError",
    "Future",
    "GpuSchedError",
    "PlacementGroup",
    "Pool",
    "Report",
    "Resources",
    "SerializationError",
    "TaskCancelledError",
    "TaskCrashedError",
    "TaskFuture",
    "TaskTimeoutError",
    "UnschedulableError",
    "as_completed",
    "configure",
    "connect",
    "context",
    "pool",
    "read_checkpoint",
    "read_results",
    "register_joblib",
    "requires",
]

_HOMES = {
    ".api.registration": ("register_joblib",),
    ".api.calls.futures": ("Future", "TaskFuture", "as_completed"),
    ".api.plain.pool": ("Pool",),
    ".api.default": ("pool",),
    ".base.errors": tuple(name for name in __all__ if name.endswith("Error")),
    ".base.settings.loading": ("configure",),
    ".charm.scheduler_pe.constant_workers_per_host": ("ConstantWorkersPerHostPoolScheduler",),
    ".checkpoint.reading": ("read_checkpoint",),
    ".runs.records.control": ("connect",),
    ".runs.records.results": ("read_results",),
    ".runs.trials.context": ("Context", "context"),
    ".runs.trials.reports": ("Report",),
    ".scheduler.resources": ("PlacementGroup", "Resources", "requires"),
}

_NAMES = __all__
del globals()["__all__"]  # Worked out on demand: in a plain program, `import *` leaves Charm++ out.


def __getattr__(name: str) -> Any:
    if name == "__all__":
        has_charm = "charm4py" in sys.modules or "NETSTART" in os.environ
        return [n for n in _NAMES if has_charm or n != "ConstantWorkersPerHostPoolScheduler"]
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(home, __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return _NAMES


sources.watch_imports()
start_hook.install()
