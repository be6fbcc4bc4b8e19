"""A Charm4py pool that keeps every GPU of every host working.

Names are imported on first use, so the command line, `connect` and `context` never load Charm++.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from . import _startup

if TYPE_CHECKING:
    from .api.futures import Future, TaskFuture, as_completed
    from .api.pool import pool
    from .api.reading import read_checkpoint
    from .api.registration import register_joblib
    from .chares.startup import ConstantWorkersPerHostPoolScheduler
    from .core.errors import (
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
    from .core.resources import PlacementGroup, Resources, requires
    from .plain.pool import Pool
    from .runner.context import Context, context
    from .runner.reports import Report
    from .store.control import connect
    from .store.settings import configure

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
    "register_joblib",
    "requires",
]

_HOMES = {
    ".api.futures": ("Future", "TaskFuture", "as_completed"),
    ".api.pool": ("pool",),
    ".api.reading": ("read_checkpoint",),
    ".api.registration": ("register_joblib",),
    ".chares.startup": ("ConstantWorkersPerHostPoolScheduler",),
    ".core.errors": tuple(name for name in __all__ if name.endswith("Error")),
    ".core.resources": ("PlacementGroup", "Resources", "requires"),
    ".plain.pool": ("Pool",),
    ".runner.context": ("Context", "context"),
    ".runner.reports": ("Report",),
    ".store.control": ("connect",),
    ".store.settings": ("configure",),
}

_NAMES = __all__
del globals()["__all__"]  # Worked out on demand: in a plain program, `import *` leaves Charm++ out.


def __getattr__(name: str) -> Any:
    if name == "__all__":
        has_charm = "charm4py" in sys.modules or "NETSTART" in os.environ
        return [n for n in _NAMES if has_charm or n not in _HOMES[".chares.startup"]]
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(home, __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return _NAMES


_startup.install()
