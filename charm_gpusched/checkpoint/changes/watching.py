"""Records the environment variables and the files that a checkpointed task reads, in its runner.

Nothing is hooked in a process until it runs such a task.
"""

import contextlib
import functools
import inspect
import json
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator
from itertools import takewhile
from types import CodeType, FrameType
from typing import IO, Any

from ...base.processes.environment import may_travel
from ...base.program.bytecode import names_in
from ...base.program.user_code import PACKAGE_FOLDER, is_installed, is_standard
from ...values.origins import is_users
from ...values.reducers import CACHED_FUNCTION
from ...values.serialize import Packed
from .inputs import FILE, VARIABLE, WRITTEN, Entries, Environment, FileState, Inputs

_MOST_OF_A_SUFFIX, _MOST_OF_A_TASK = 8, 64
"""The files that every result records. They go by suffix, so that no data set hides a YAML file."""
_MOST_FURTHER = 1000
"""The further files that a runner records in one job, each with the first result that read it."""
_MOST_BYTES_FROM_FORKS = 1 << 20

_OF_THE_SESSION = re.compile(
    r"SLURM_(?!ARRAY_TASK_ID$).*|(PBS|LSB|SSH|XDG|CHARM_GPUSCHED)_.*|HOSTNAME|TMPDIR|(OLD)?PWD|_"
)
"""The variables that say where and when a program runs, and not what it computes."""
_PASS_VARIABLES_ON = "get", "getenv", "getenvb", "setdefault", "__contains__", "expandvars"
_CACHE = re.compile(r"/(\.[^/]+|([^/]*_)?cache|torchinductor_[^/]*)/")
_CACHE_VARIABLE = re.compile(r"(HF|TORCH|KERAS|XDG_CACHE)_HOME|(HF_.*|TRITON)_CACHE(_DIR)?")
_OF_THE_SYSTEM = (
    *("/proc/", "/sys/", "/etc/", PACKAGE_FOLDER),
    *(f"{prefix}/{part}/" for prefix in (sys.prefix, "/usr") for part in ("lib", "share", "ssl")),
)

_recordings: list["Recording"] = []
_listed: dict[str, str] = {}
"""The very strings that iterating over `os.environ` has last yielded."""


def may_keep(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Return whether this code of the user's may keep what it reads for later tasks."""
    is_cached = type(namespace.get(code.co_name)) is CACHED_FUNCTION
    return is_cached or code.co_name == "<module>" or bool(names_in(code).assigned)


class Watcher:
    """Remembers, between a runner's tasks, what later results may depend on."""

    def __init__(self) -> None:
        self.lasting: Entries = {}
        """What the initializer has read, or code that may have kept it, by absolute paths."""

    def begin_job(self, environment: Environment) -> None:
        _install_hooks()
        self.environment = environment
        self.further: set[tuple[str, str]] = set()
        caches = [path for name, path in os.environ.items() if _CACHE_VARIABLE.fullmatch(name)]
        own = (os.path.join(os.path.abspath(p), "") for p in (environment.checkpoint, *caches))
        # The checkpoint may be in the very directory that holds the inputs.
        here = os.path.join(environment.directory, "")
        self.ignored = (*_OF_THE_SYSTEM, *(folder for folder in own if not here.startswith(folder)))


class Recording:
    """Collects what one task, or the initializer, reads and writes inside a `with` block."""

    def __init__(self, watcher: Watcher, is_setup: bool = False) -> None:
        self._watcher = watcher
        self._is_setup = is_setup
        self._began, self._process = time.time(), os.getpid()
        self._entries: Entries = {}
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._suffixes: dict[tuple[str, str], int] = {}
        self._further: set[tuple[str, str]] = set()
        self._from_forks: IO[bytes] | None = None

    def __enter__(self) -> None:
        _recordings.append(self)

    def __exit__(self, *_: object) -> None:
        _recordings.remove(self)
        if self._from_forks:
            with self._from_forks as file:
                file.seek(0)
                for kind, name, state in (json.loads(line) for line in file if line[-1:] == b"\n"):
                    if kind == VARIABLE or self._has_room(kind, name):
                        self._entries.setdefault((kind, name), state)

    def call(self, function: Callable[[Any], Any], item: object) -> Any:
        with self:
            return function(item)

    def attach_to(self, result: bytes | Packed) -> bytes | Packed:
        """Return the task's packed result with a trailer, if the task depends on anything."""
        watcher, entries = self._watcher, self._entries
        for key, state in list(watcher.lasting.items()):
            if key[0] == VARIABLE or self._has_room(*key):
                entries.setdefault(key, state)
        if not entries:
            return result
        watcher.further |= self._further
        here = os.path.join(directory := watcher.environment.directory, "")
        named = {(kind, name.removeprefix(here)): each for (kind, name), each in entries.items()}
        trailer = Inputs(directory, named).as_trailer()
        if isinstance(result, bytes):
            return result + trailer
        return result._replace(parts=[*result.parts, trailer], size=result.size + len(trailer))

    def note_variable(self, name: str) -> None:
        # The caller's value counts: the pool or the task may have set this process's.
        if (VARIABLE, name) not in self._entries:
            self._add(VARIABLE, name, self._watcher.environment.variables.get(name, ""))

    def note_write(self, path: str) -> None:
        if path not in self._written and self._may_be_input(path):
            self._written.add(path)
            self._entries.pop((FILE, path), None)
            self._watcher.lasting.pop((FILE, path), None)
            # No task can have read a file that is new.
            if os.path.isfile(path) and self._has_room(WRITTEN, path):
                self._add(WRITTEN, path, None)

    def note_read(self, path: str) -> None:
        if path in self._read or path in self._written or not self._may_be_input(path):
            return
        info = os.stat(path)
        # Native code or a subprocess has written what changed since the task began.
        if not stat.S_ISREG(info.st_mode) or self._began < info.st_ctime <= time.time():
            self._written.add(path)
        elif _is_opened_by_task(path) and self._has_room(FILE, path):
            self._read.add(path)  # First, as taking its digest opens it again.
            self._add(FILE, path, FileState.of(path, info))

    def prepare_for_fork(self) -> None:
        """Open the file through which forks, such as a DataLoader's, pass their entries back."""
        import tempfile  # Runners import this file, and would start later.

        with contextlib.suppress(OSError):
            self._from_forks = self._from_forks or tempfile.TemporaryFile("a+b", 0)  # noqa: SIM115

    def _may_be_input(self, path: str) -> bool:
        if path.startswith(self._watcher.ignored) or is_installed(path) or is_standard(path):
            return False
        # The project itself may lie in a hidden folder.
        shared = os.path.commonpath([path, self._watcher.environment.directory])
        return not _CACHE.search(path.removeprefix(shared.rstrip("/")))

    def _has_room(self, kind: str, path: str) -> bool:
        """Count the file against the bounds, and return whether the result may record it."""
        key, suffix = (kind, path), (kind, os.path.splitext(path)[1])
        if key in self._entries:
            return True
        count = self._suffixes.get(suffix, 0)
        if count < _MOST_OF_A_SUFFIX and sum(self._suffixes.values()) < _MOST_OF_A_TASK:
            self._suffixes[suffix] = count + 1
            return True
        further = self._watcher.further
        if key in further or len(further) + len(self._further) >= _MOST_FURTHER:
            return False
        self._further.add(key)
        return True

    def _add(self, kind: str, name: str, state: object) -> None:
        self._entries[kind, name] = state
        lasting, users = self._watcher.lasting, filter(_is_users, _task_frames())
        if os.getpid() != self._process:
            if (file := self._from_forks) and file.tell() < _MOST_BYTES_FROM_FORKS:
                file.write(json.dumps([kind, name, state]).encode() + b"\n")
        elif (len(lasting) < _MOST_FURTHER or (kind, name) in lasting) and (
            self._is_setup or any(may_keep(frame.f_code, frame.f_globals) for frame in users)
        ):
            lasting[kind, name] = state


def _task_frames() -> Iterator[FrameType]:
    """Yield the frames from the code that has caused the event out to this package's own code."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    while frame and not frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        yield frame
        frame = frame.f_back


def _is_users(frame: FrameType) -> bool:
    return is_users(frame.f_globals)


def _is_opened_by_task(path: str) -> bool:
    """Return False if an import or a traceback opens the file."""
    frames = list(_task_frames())
    inner = [frame.f_code.co_filename for frame in takewhile(lambda f: not _is_users(f), frames)]
    if any(file.startswith("<frozen importlib") or file.endswith("linecache.py") for file in inner):
        return False
    return len(inner) < len(frames) or not path.endswith(".py")


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, is_write = arguments[0], arguments[2] & os.O_ACCMODE != os.O_RDONLY
    elif event == "os.rename":
        path, is_write = arguments[1], True
    else:
        return
    for recording in _recordings[:]:
        # The task's own call raises these, if it must. A descriptor has no path.
        with contextlib.suppress(OSError, TypeError, ValueError):
            note = recording.note_write if is_write else recording.note_read
            note(os.path.abspath(os.fsdecode(path)))


def _on_variable_read(key: str | bytes) -> None:
    # A copy of the whole environment, as for a subprocess, is no use of each variable. Python
    # shares strings of one letter, so there the copy cannot be told.
    if isinstance(key, str) and _listed.get(key) is key and len(key) > 1:
        return
    reader = next((f for f in _task_frames() if not _passes_variables_on(f.f_code)), None)
    name = os.fsdecode(key)
    if reader and _is_users(reader) and may_travel(name) and not _OF_THE_SESSION.fullmatch(name):
        for recording in _recordings[:]:
            recording.note_variable(name)


def _passes_variables_on(code: CodeType) -> bool:
    return code.co_name in _PASS_VARIABLES_ON and is_standard(code.co_filename)


@functools.cache
def _install_hooks() -> None:
    environ: Any = os._Environ  # Python has no audit event for reading a variable.
    get: Callable[[Any, Any], Any] = environ.__getitem__
    iterate: Callable[[Any], Iterator[Any]] = environ.__iter__

    def watched_get(self: Any, key: Any) -> Any:
        if _recordings and isinstance(key, str | bytes):
            _on_variable_read(key)
        return get(self, key)

    def watched_iterate(self: Any) -> Iterator[Any]:
        for key in iterate(self):
            _listed[key] = key
            yield key

    def before_fork() -> None:
        for recording in _recordings[:]:
            recording.prepare_for_fork()

    environ.__getitem__, environ.__iter__ = watched_get, watched_iterate
    sys.addaudithook(_on_audit_event)
    os.register_at_fork(before=before_fork)
