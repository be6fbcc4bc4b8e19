"""The package's own exceptions."""

from typing import Any


class GpuSchedError(Exception):
    """The base of every error that charm_gpusched raises itself."""

    partial_results: dict[int, Any]
    """The results that a map call had got when it raised this, by the item's index."""


class ConfigError(GpuSchedError, ValueError):
    """A setting, an option or the way the program was launched cannot work."""


class UnschedulableError(GpuSchedError):
    """No host can ever give what a task asks for."""


class TaskCrashedError(GpuSchedError):
    """A task ended its process instead of returning or raising."""


class TaskTimeoutError(GpuSchedError):
    """An attempt outlasted `timeout`, and its runner was killed."""


class TaskCancelledError(GpuSchedError):
    """A task was cancelled before it had a result."""


class SerializationError(GpuSchedError):
    """A function, an item or a result cannot travel between processes."""


class CheckpointError(ConfigError):
    """A checkpoint directory cannot be used as it is. Nothing in it was changed."""


class ControlError(GpuSchedError):
    """A run refused a command such as `drain`, or did not carry it out in time."""
