"""The states of tasks, runners and GPUs, and every change between them that may happen."""

from collections.abc import Iterable
from enum import Enum
from typing import Any


class State(Enum):
    # Enum's own hash runs Python code, and a state is looked up for every task.
    __hash__ = object.__hash__


class TaskState(State):
    QUEUED = "queued"
    ASSIGNED = "assigned"
    """A runner is running it, or holds it behind the running task."""
    DELIVERING = "delivering"
    """Its result is too large for a message, and the caller has yet to fetch it from the worker."""
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class RunnerState(State):
    PENDING = "pending"
    """It has its resources, but waits until the idle runners in its way have exited."""
    SPARE = "spare"
    """It was started ahead to follow another runner, and holds no resources and no GPU memory."""
    BUSY = "busy"
    IDLE = "idle"
    """It holds no resources in the ledger, though its process may still hold memory."""
    SUSPENDED = "suspended"
    """Its task, which runs in the worker PE, waits for the pool and has lent its resources."""
    RESUMING = "resuming"
    """Its suspended task is ready to go on, and waits to get its resources back."""
    STOPPING = "stopping"
    """It was told to exit. Until it has, it keeps whatever resources and tasks it had."""
    EXITED = "exited"


class GpuState(State):
    USABLE = "usable"
    OCCUPIED = "occupied"
    """Other processes keep some or all tasks off it, by `gpu_policy`."""
    DRAINED = "drained"
    QUARANTINED = "quarantined"
    LOST = "lost"
    """Its worker or its host is lost."""


_T, _R, _G = TaskState, RunnerState, GpuState
TRANSITIONS: dict[State, set[State]] = {
    _T.QUEUED: {_T.ASSIGNED, _T.FAILED, _T.CANCELLED},
    _T.ASSIGNED: {_T.QUEUED, _T.DELIVERING, _T.DONE, _T.FAILED, _T.CANCELLED},
    _T.DELIVERING: {_T.DONE, _T.ASSIGNED},
    _T.DONE: set(),
    _T.FAILED: set(),
    _T.CANCELLED: set(),
    _R.PENDING: {_R.BUSY, _R.IDLE, _R.SPARE, _R.STOPPING, _R.EXITED},
    _R.SPARE: {_R.PENDING, _R.STOPPING, _R.EXITED},
    _R.BUSY: {_R.IDLE, _R.SUSPENDED, _R.STOPPING, _R.EXITED},
    _R.IDLE: {_R.BUSY, _R.STOPPING, _R.EXITED},
    _R.SUSPENDED: {_R.RESUMING, _R.EXITED},
    _R.RESUMING: {_R.BUSY, _R.EXITED},
    _R.STOPPING: {_R.EXITED},
    _R.EXITED: set(),
    _G.USABLE: {_G.OCCUPIED, _G.DRAINED, _G.QUARANTINED, _G.LOST},
    _G.OCCUPIED: {_G.USABLE, _G.DRAINED, _G.QUARANTINED, _G.LOST},
    _G.DRAINED: {_G.USABLE, _G.OCCUPIED, _G.QUARANTINED, _G.LOST},
    _G.QUARANTINED: {_G.USABLE, _G.OCCUPIED, _G.LOST},
    _G.LOST: set(),
}


def transition(subjects: Iterable[Any], state: State) -> None:
    """Move tasks, runners or GPUs to a state. A change that the table lacks is a bug of ours."""
    for each in subjects:
        if state not in TRANSITIONS[each.state]:
            raise AssertionError(f"{each!r} cannot go from {each.state.value} to {state.value}")
        each.state = state
