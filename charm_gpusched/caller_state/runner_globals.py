"""Sets the caller's globals in the process that runs its tasks."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..base.errors import SerializationError
from ..base.program import script
from ..values import origins, reducers
from ..values.blobs import BlobId
from ..values.checksum import checksum
from ..values.serialize import Trace, pack, parts_of
from .plain_data import plain_digest
from .snapshot import GlobalName, GlobalValues, Snapshot

_MISSING: Any = object()

Loader = Callable[[bytes | BlobId, set[BlobId]], Any]
"""Unpacks data, and adds to the set the blobs that it has used."""


class _Loaded(NamedTuple):
    """A group of the caller's globals, unpickled."""

    checksum: bytes
    values: Sequence[Any]
    """The values, or nothing if the runner's own are equal to them."""
    blobs: set[BlobId]
    class_states: Sequence[tuple[type, Any]] = ()
    """The state of each class that came by value, which another job's pickles may overwrite."""


class RunnerGlobals:
    """Places the caller's globals in this process, and puts back the originals when they go.

    A global that the initializer or a task has assigned here stays. The exception is one that a
    task has assigned, the caller has changed since, and the code that now runs only reads.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._original: dict[GlobalName, Any] = {}
        """The values that the script's top level or an import has made."""
        self._placed: dict[GlobalName, Any] = {}
        self._loaded: dict[tuple[GlobalName, ...], _Loaded] = {}
        """The unpickled groups, kept from call to call with whatever tasks have put into them."""
        self._compared: set[GlobalName] = set()
        self._set_by_initializer: set[GlobalName] = set()
        self._checksums: dict[GlobalName, bytes] = {}
        """The checksums of the caller's values, as they last came."""
        self._cache_inputs: dict[GlobalName, bytes] = {}

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """Note the globals that are assigned within the block, which no caller may replace."""
        main = vars(sys.modules["__main__"])
        before = dict(main)
        yield
        new = [key for key, value in main.items() if value is not before.get(key, _MISSING)]
        self._set_by_initializer.update(GlobalName(origins.Origin("__main__"), key) for key in new)
        for name in list(self._original):
            with contextlib.suppress(Exception):  # Its class may be missing in this call.
                if self._is_assigned(name):
                    self._set_by_initializer.add(name)

    def replace(self, snapshot: Snapshot, load: Loader) -> None:
        """Place a job's globals, and remove those of earlier jobs."""
        wanted = {name for group in snapshot.values for name in group.names}
        for name in self._placed.keys() - wanted:
            self._restore(name)
        self.add(snapshot, load)

    def add(self, snapshot: Snapshot, load: Loader) -> None:
        """Place further globals, and clear the caches whose inputs have changed."""
        for name, callers in snapshot.runner_keeps_own:
            self._restore(name)
            if name not in self._compared:
                with contextlib.suppress(Exception):  # Its module may be missing on this host.
                    self._warn_if_different(name, callers)
        # Unpickling can run the user's code, which may need another of the globals.
        waiting = list(reversed(snapshot.values))
        while waiting:
            tried = {group: self._place(group, snapshot.assigned, load) for group in waiting}
            errors = {group: error for group, error in tried.items() if error}
            if len(errors) == len(waiting):
                for group, error in errors.items():
                    self._give_up(group, error, snapshot.is_strict)
                break
            waiting = list(errors)
        for name, inputs in snapshot.caches:
            if self._cache_inputs.setdefault(name, inputs) != inputs:
                self._cache_inputs[name] = inputs
                _clear_cache(name)

    def note_update(self, module: str, path: str) -> None:
        """Note that `updateGlobals` has set a global, which counts as if the top level had."""
        name = GlobalName(origins.Origin(module), path)
        self._placed.pop(name, None)
        self._original[name] = _get(name)

    def forget(self, blob: BlobId) -> None:
        """Drop the globals that were loaded from a blob which the caller has freed."""
        for names in [names for names, kept in self._loaded.items() if blob in kept.blobs]:
            del self._loaded[names]
            for name in self._placed.keys() & names:
                self._restore(name)

    def _warn_if_different(self, name: GlobalName, callers: bytes | None) -> None:
        self._compared.add(name)
        if not self._is_assigned(name) and callers and callers != plain_digest(_get(name)):
            self._warn(
                f"The global {name} has another value in the tasks than in their caller, as each "
                "process works it out anew when it runs the top level. If they should agree, "
                f"assign {name} in main(), or pass it as an argument."
            )

    def _place(
        self, group: GlobalValues, assigned: frozenset[GlobalName], load: Loader
    ) -> Exception | None:
        """Load and set a group's globals. Return the error if that fails, for a later try."""
        try:
            checksums = dict(zip(group.names, group.own_checksums, strict=True))
            names = [
                name for name, own in checksums.items() if not self._keeps_own(name, own, assigned)
            ]
            if names:
                loaded = self._loaded.get(group.names)
                if loaded is None or loaded.checksum != group.checksum:
                    loaded = self._loaded[group.names] = self._load(group, load)
                reducers.restore_class_states(loaded.class_states)
                values = dict(zip(group.names, loaded.values, strict=False)) or self._original
                for name in names:
                    self._placed[name] = values[name]
                    _set(name, values[name])
            self._checksums |= checksums
        except Exception as error:
            return error
        return None

    def _load(self, group: GlobalValues, load: Loader) -> _Loaded:
        is_single, blobs = len(group.names) == 1, set[BlobId]()
        own = tuple(self._original[name] for name in group.names)
        if group.unless_equal and not any(value is _MISSING for value in own):
            with contextlib.suppress(Exception):
                packed = pack(own[0] if is_single else own, trace=Trace(is_global=True))
                if checksum(parts_of(packed)) == group.checksum:
                    return _Loaded(group.checksum, (), blobs)
        before = dict(reducers.class_states())
        value = load(group.data, blobs)
        states = [pair for pair in reducers.class_states() if pair[1] is not before.get(pair[0])]
        return _Loaded(group.checksum, [value] if is_single else value, blobs, states)

    def _give_up(self, group: GlobalValues, error: Exception, is_strict: bool) -> None:
        what = f"global {' and '.join(map(str, group.names))} cannot be loaded for tasks"
        if is_strict:
            raise SerializationError(f"the {what}: {error!r}") from error
        for name in self._placed.keys() & group.names:
            self._restore(name)
        self._warn(f"The {what} ({error!r}), so they see what the top level has made of it.")

    def _keeps_own(self, name: GlobalName, callers: bytes, assigned: frozenset[GlobalName]) -> bool:
        return self._is_assigned(name) and (
            name in assigned
            or name in self._set_by_initializer
            or self._checksums.get(name) == callers
        )

    def _is_assigned(self, name: GlobalName) -> bool:
        """Return whether code in this process has assigned the global. Note its original value."""
        current = _get(name)
        if name not in self._original:
            # Tasks may already have assigned the script's globals, but not yet a module's.
            is_scripts = name.origin.module == "__main__" or name.origin.file
            is_known = is_scripts and "." not in name.path and not name.path.startswith("__")
            top_level = {} if name.origin.file else script.top_level or {}
            self._original[name] = top_level.get(name.path, _MISSING) if is_known else current
        return current is not self._placed.get(name, self._original[name])

    def _restore(self, name: GlobalName) -> None:
        if name in self._placed:
            if _get(name) is self._placed[name]:
                _set(name, self._original[name])
            del self._placed[name]


def _clear_cache(name: GlobalName) -> None:
    with contextlib.suppress(KeyError, AttributeError):  # A local function has no lasting cache.
        cached = inspect.unwrap(_get(name), stop=lambda each: hasattr(each, "cache_clear"))
        cached.cache_clear()


def _holder(name: GlobalName) -> tuple[Any, str]:
    """Return the namespace or class that holds a global, and its name there."""
    first, *rest = name.path.split(".")
    if name.origin.module == "__main__":
        namespace = vars(sys.modules["__main__"])
    else:
        namespace = origins.namespace_at(name.origin)
    if not rest:
        return namespace, first
    return functools.reduce(getattr, rest[:-1], namespace[first]), rest[-1]


def _get(name: GlobalName) -> Any:
    holder, key = _holder(name)
    return (holder if isinstance(holder, dict) else vars(holder)).get(key, _MISSING)


def _set(name: GlobalName, value: object) -> None:
    holder, key = _holder(name)
    if not isinstance(holder, dict):
        delattr(holder, key) if value is _MISSING else setattr(holder, key, value)
    elif value is _MISSING:
        del holder[key]
    else:
        holder[key] = value
