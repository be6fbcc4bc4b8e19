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
    """A runner has it: running, or prefetched behind the running one."""
    DELIVERING = "delivering"
    """Its result is too large for a message, and the caller has yet to fetch it from the worker."""
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class RunnerState(State):
    PENDING = "pending"
    """Has its resources, but does not go ahead until the idle runners in its way have exited."""
    SPARE = "spare"
    """Started ahead, to follow a runner. It holds no resources, and nothing on a GPU."""
    BUSY = "busy"
    IDLE = "idle"
    """Holds no resources in the ledger, though its process may still hold memory."""
    SUSPENDED = "suspended"
    """Its task, which runs in the worker PE, waits for the pool and has lent its resources."""
    RESUMING = "resuming"
    """That task would go on, and waits to get its resources back."""
    STOPPING = "stopping"
    """Told to exit. Until it has, it keeps whatever resources and tasks it had."""
    EXITED = "exited"


class GpuState(State):
    USABLE = "usable"
    OCCUPIED = "occupied"
    """Other processes keep some or all tasks off it, by `gpu_policy`."""
    DRAINED = "drained"
    QUARANTINED = "quarantined"
    LOST = "lost"
    """With its worker or its host."""


_T, _R, _G = TaskState, RunnerState, GpuState
TRANSITIONS: dict[State, set[State]] = {
    _T.QUEUED: {_T.ASSIGNED, _T.FAILED, _T.CANCELLED},
    _T.ASSIGNED: {_T.QUEUED, _T.DELIVERING, _T.DONE, _T.FAILED, _T.CANCELLED},
    _T.DELIVERING: {_T.DONE, _T.ASSIGNED},
    _T.DONE: set(),
    _T.FAILED: set(),
    _T.CANCELLED: set(),
    _R.PENDING: {_R.BUSY, _R.SPARE, _R.STOPPING, _R.EXITED},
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


def transition_all(subjects: Iterable[Any], state: State) -> None:
    """The only way in which a `state` changes. A change that the table lacks is our bug."""
    for each in subjects:
        if state not in TRANSITIONS[each.state]:
            raise AssertionError(f"{each!r} cannot go from {each.state.value} to {state.value}")
        each.state = state


def transition(subject: Any, state: State) -> None:
    transition_all((subject,), state)
