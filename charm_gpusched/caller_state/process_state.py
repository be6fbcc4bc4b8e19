"""Undoes what a task has changed in its process, so that later tasks do not inherit it.

What an import changes stays: a module is imported only once, and may rely on it from then on.
"""

import contextlib
import importlib
import os
import resource
import signal
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..base.processes import environment
from . import switches

# Two private parts of Python, each the same in all versions that the package supports.
# Going through `os.environ` would decode every variable, and take longer than a short task.
_VARIABLES: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
# No public hook tells when an import has ended.
_IMPORT_SYSTEM: Any = importlib._bootstrap
_find_and_load = _IMPORT_SYSTEM._find_and_load

_states: "weakref.WeakSet[ProcessState]" = weakref.WeakSet()
_output_copies: dict[tuple[int, int], int] = {}
"""Duplicates of standard output and error, by descriptor and inode, for putting those back."""


class ProcessState:
    """Remembers how the process is at this moment, and can put that back."""

    def __init__(self) -> None:
        self._values, self._umask, self._outputs = _read_aspects(), _read_umask(), _copy_outputs()
        _states.add(self)
        _IMPORT_SYSTEM._find_and_load = _import_and_keep_changes

    def restore(self) -> str | None:
        """Undo all changes. Return the name of something that cannot be put back, if any."""
        # Setting these is much quicker than finding out whether they have changed.
        if self._umask is not None:
            os.umask(self._umask)
        for descriptor, copy in self._outputs:
            os.dup2(copy, descriptor)
        values, lasting = _read_aspects(), None
        if values != self._values:
            for aspect, value, wanted in zip(_ASPECTS, values, self._values, strict=True):
                try:
                    if value != wanted:
                        aspect.write(wanted)
                except (OSError, ValueError):
                    lasting = aspect.name
        return lasting


def _import_and_keep_changes(name: str, *arguments: Any) -> Any:
    """Import a module, and make what that changes a part of every remembered state."""
    if name in sys.modules:
        return _find_and_load(name, *arguments)
    before, umask_before, outputs_before = _read_aspects(), _read_umask(), _output_inodes()
    _IMPORT_SYSTEM._find_and_load = _find_and_load  # The imports inside this one are part of it.
    try:
        return _find_and_load(name, *arguments)
    finally:
        _IMPORT_SYSTEM._find_and_load = _import_and_keep_changes
        after, umask_after = _read_aspects(), _read_umask()
        for state in list(_states):
            state._values = list(map(_with_change, state._values, before, after))
            if None not in (umask_before, umask_after):
                state._umask = _with_change(state._umask, umask_before, umask_after)
            if _output_inodes() != outputs_before:
                state._outputs = _copy_outputs()


def _with_change(value: Any, before: Any, after: Any) -> Any:
    """Return `value` with the change that led from `before` to `after`."""
    if before == after:
        return value
    if isinstance(value, dict):
        changed = {key for key, _ in before.items() ^ after.items()}
        kept = {key: value[key] for key in value if key not in changed}
        return kept | {key: after[key] for key in changed if key in after}
    if isinstance(value, list):
        return [entry for entry in after if entry in value or entry not in before]
    return after


def _read_umask() -> int | None:
    """Return the umask, if the kernel shows it. `os.umask` would change it under other threads."""
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"Umask:"):
                return int(line.removeprefix(b"Umask:"), 8)
    return None


def _output_inodes() -> dict[int, int]:
    """Return the inodes of standard output and error, by descriptor, for those that are open."""
    inodes = {}
    for descriptor in 1, 2:
        with contextlib.suppress(OSError):
            inodes[descriptor] = os.fstat(descriptor).st_ino
    return inodes


def _copy_outputs() -> list[tuple[int, int]]:
    """Return the descriptors of standard output and error, each with a lasting duplicate."""
    inodes = _output_inodes()
    for descriptor, inode in inodes.items():
        if (descriptor, inode) not in _output_copies:
            _output_copies[descriptor, inode] = os.dup(descriptor)
    return [(descriptor, _output_copies[descriptor, inode]) for descriptor, inode in inodes.items()]


def _read_aspects() -> list[Any]:
    return [read() for read in _READERS]


def _set_directory(directory: str | None) -> None:
    try:
        os.chdir(directory or "")
    except OSError:
        if environment.directory():  # Otherwise it was deleted under the task, which need not mind.
            raise


def _set_variables(wanted: dict[bytes, bytes]) -> None:
    for name in {name for name, _ in wanted.items() ^ _VARIABLES.items()}:
        if name in wanted:
            os.environb[name] = wanted[name]
        else:
            del os.environb[name]


def _streams() -> tuple[Any, ...]:
    out, err = sys.stdout, sys.stderr
    return sys.stdin, out, err, getattr(out, "closed", False), getattr(err, "closed", False)


def _set_streams(wanted: tuple[Any, ...]) -> None:
    sys.stdin, sys.stdout, sys.stderr, *_ = wanted
    if _streams() != wanted:
        raise ValueError("a stream has been closed")


def _has_alarm() -> bool:
    seconds_left, _ = signal.getitimer(signal.ITIMER_REAL)
    return seconds_left > 0


def _records_gradients() -> bool | None:
    is_on = getattr(sys.modules.get("torch"), "is_grad_enabled", None)
    return is_on() if is_on else None


def _set_gradients(is_on: bool | None) -> None:
    if is_on is not None:
        sys.modules["torch"].set_grad_enabled(is_on)


class _Aspect(NamedTuple):
    """Something about the process that a task may change. It is read after every task."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _list_in_sys(name: str) -> _Aspect:
    return _Aspect(
        f"sys.{name}",
        lambda: list(getattr(sys, name)),
        lambda entries: setattr(sys, name, list(entries)),
    )


def _in_kernel(name: str, get: Callable[..., Any], put: Callable[..., None], *key: int) -> _Aspect:
    return _Aspect(name, partial(get, *key), partial(put, *key))


_ASPECTS = (
    _Aspect("the working directory", environment.directory, _set_directory),
    _Aspect("os.environ", _VARIABLES.copy, _set_variables),
    _list_in_sys("path"),
    _list_in_sys("argv"),
    _Aspect("sys.stdout or sys.stderr", _streams, _set_streams),
    _Aspect("a library's precision", switches.read, switches.write),
    _Aspect("PyTorch's gradient mode", _records_gradients, _set_gradients),
    _Aspect("the recursion limit", sys.getrecursionlimit, sys.setrecursionlimit),
    _Aspect("the alarm", _has_alarm, lambda _: signal.alarm(0)),
    _in_kernel("the CPU affinity", os.sched_getaffinity, os.sched_setaffinity, 0),
    _in_kernel("the nice value", os.getpriority, os.setpriority, os.PRIO_PROCESS, 0),
    *(
        _in_kernel(name, resource.getrlimit, resource.setrlimit, getattr(resource, name))
        for name in ("RLIMIT_AS", "RLIMIT_CPU", "RLIMIT_FSIZE")
    ),
)
_READERS = [aspect.read for aspect in _ASPECTS]
