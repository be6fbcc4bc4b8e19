"""Undoes what a task has changed in its process, so that later tasks do not inherit it.

What an import changes stays: a module is imported only once, and may rely on it from then on.
"""

import importlib
import os
import resource
import signal
import sys
import time
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

from ..base.processes import environment
from . import switches

_TASKS_BEFORE_TRUST = 20
_RESTORE_SECONDS = 0.1
_VARIABLES: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
_IMPORTS: Any = importlib._bootstrap
_find_and_load = _IMPORTS._find_and_load
_states: "weakref.WeakSet[ProcessState]" = weakref.WeakSet()
_outputs: dict[int, int] = {}
"""Copies of standard output and error, by inode."""
_calls_since_restore: set[str] = set()


def watch_calls() -> None:
    """For a quick look: reading the directory and variables would cost 1% of a 1 ms task."""

    def watch(name: str) -> None:
        @wraps(plain := getattr(os, name))
        def watched(*args: Any, **keywords: Any) -> Any:
            _calls_since_restore.add(name)
            return plain(*args, **keywords)

        watched.__module__ = "os"  # Where pickle will find it.
        setattr(os, name, watched)

    for name in "chdir", "fchdir", "putenv", "unsetenv":  # os.environ calls the last two.
        watch(name)


class ProcessState:
    """The process as it is now."""

    def __init__(self) -> None:
        self._values = _read()
        for descriptor in 1, 2:
            if (inode := _inode(descriptor)) and inode not in _outputs:
                _outputs[inode] = os.dup(descriptor)
        self._tasks = self._tasks_restored = 0
        self._due, self._was_ever_changed = 0.0, False
        _states.add(self)
        _IMPORTS._find_and_load = _import

    @property
    def is_restored(self) -> bool:
        return self._tasks == self._tasks_restored

    def needs_restoring(self) -> bool:
        """Call after each task. `restore` takes up to 0.1 ms, which short and tidy tasks share.

        Meanwhile this looks for the commonest changes.
        """
        self._tasks += 1
        values = self._values
        return bool(
            time.monotonic() >= self._due
            or _calls_since_restore
            or values[2] != sys.path
            or values[3][1] is not sys.stdout
            or (
                ("torch" in sys.modules or "jax" in sys.modules)
                and (values[4] != switches.read() or values[5] != _records_gradients())
            )
        )

    def restore(self) -> str | None:
        """Gives the name of something that cannot be put back, if there is any."""
        lasting = None
        for part, wanted in zip(_PARTS, self._values, strict=True):
            if part.read() != wanted:
                self._was_ever_changed = True
                try:
                    part.write(wanted)
                except (OSError, ValueError, KeyError):
                    lasting = part.name
        _calls_since_restore.clear()
        is_trusted = self._tasks >= _TASKS_BEFORE_TRUST and not self._was_ever_changed
        self._due = time.monotonic() + _RESTORE_SECONDS if is_trusted else 0
        self._tasks_restored = self._tasks
        return lasting

    def _adopt(self, before: list[Any], after: list[Any]) -> None:
        self._values = list(map(_with_change, self._values, before, after))


def _import(name: str, *arguments: Any) -> Any:
    """Stands in for what Python calls to import a module. No public hook tells of the end."""
    if name in sys.modules:
        return _find_and_load(name, *arguments)
    before = _read()
    _IMPORTS._find_and_load = _find_and_load  # For the imports inside this one.
    try:
        return _find_and_load(name, *arguments)
    finally:
        _IMPORTS._find_and_load = _import
        if (after := _read()) != before:
            for state in list(_states):
                state._adopt(before, after)


def _with_change(value: Any, before: Any, after: Any) -> Any:
    if before == after:
        return value
    if isinstance(value, dict):
        changed = {key for key, _ in before.items() ^ after.items()}
        kept = {key: value[key] for key in value if key not in changed}
        return kept | {key: after[key] for key in changed if key in after}
    if isinstance(value, list):
        return [entry for entry in after if entry in value or entry not in before]
    return after


class _Part(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _read() -> list[Any]:
    return [part.read() for part in _PARTS]


def _enter(directory: str | None) -> None:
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
    streams = sys.stdin, sys.stdout, sys.stderr
    return *streams, [getattr(stream, "closed", False) for stream in streams[1:]]


def _set_streams(wanted: tuple[Any, ...]) -> None:
    sys.stdin, sys.stdout, sys.stderr, _ = wanted
    if _streams() != wanted:
        raise ValueError("one has been closed")


def _inode(descriptor: int) -> int | None:
    try:
        return os.fstat(descriptor).st_ino
    except OSError:
        return None


def _umask() -> int:
    os.umask(mask := os.umask(0o022))
    return mask


def _has_alarm() -> bool:
    return signal.getitimer(signal.ITIMER_REAL)[0] > 0


def _records_gradients() -> bool | None:
    is_on = getattr(sys.modules.get("torch"), "is_grad_enabled", None)
    return is_on() if is_on else None


def _set_gradients(is_on: bool | None) -> None:
    if is_on is not None:
        sys.modules["torch"].set_grad_enabled(is_on)


def _list_in_sys(name: str) -> _Part:
    return _Part(
        f"sys.{name}",
        lambda: list(getattr(sys, name)),
        lambda entries: setattr(sys, name, list(entries)),
    )


def _output(descriptor: int) -> _Part:
    return _Part(
        f"file descriptor {descriptor}",
        partial(_inode, descriptor),
        lambda inode: os.dup2(_outputs[inode], descriptor),
    )


def _of_system(name: str, get: Callable[..., Any], put: Callable[..., None], *which: int) -> _Part:
    return _Part(name, partial(get, *which), partial(put, *which))


_PARTS = (
    _Part("the working directory", environment.directory, _enter),
    _Part("os.environ", _VARIABLES.copy, _set_variables),
    _list_in_sys("path"),
    _Part("sys.stdout or sys.stderr", _streams, _set_streams),
    _Part("a library's precision", switches.read, switches.write),
    _Part("PyTorch's gradient mode", _records_gradients, _set_gradients),
    # `needs_restoring` takes those above by their places.
    _list_in_sys("argv"),
    _output(1),
    _output(2),
    _Part("the recursion limit", sys.getrecursionlimit, sys.setrecursionlimit),
    _Part("the umask", _umask, os.umask),
    _Part("the alarm", _has_alarm, lambda _: signal.alarm(0)),
    _of_system("the CPU affinity", os.sched_getaffinity, os.sched_setaffinity, 0),
    _of_system("the nice value", os.getpriority, os.setpriority, os.PRIO_PROCESS, 0),
    *(
        _of_system(name, resource.getrlimit, resource.setrlimit, getattr(resource, name))
        for name in ("RLIMIT_AS", "RLIMIT_CPU", "RLIMIT_FSIZE")
    ),
)
