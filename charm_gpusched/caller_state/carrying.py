"""Takes the snapshot that goes with a call: the globals that its code names, and its surroundings.

Each global is pickled at each call, as nothing else shows a change in place. A large one is sent
only if its checksum is new.
"""

import contextlib
import enum
import functools
import pickle
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol

from ..base.errors import SerializationError
from ..base.program import script
from ..base.program.bytecode import names_in
from ..base.program.callables import innermost
from ..values import origins
from ..values.blobs import Buffer
from ..values.checksum import checksum
from ..values.serialize import Packed, Shared, Trace, pack, parts_of
from . import baseline, references
from .plain_data import is_constant
from .references import Reference
from .snapshot import GlobalName, GlobalValues, Snapshot
from .surroundings.reading import SurroundingsReader

_LARGE = 16 << 10
"""The size from which a global is shared as a blob, instead of going in every snapshot."""
_SLOW_SECONDS = 5
"""When checking one global has taken this long in all, the user is told how to avoid that."""
_HOLD_NO_STATE = ("dataclasses", "logging", "pathlib", "typing", "builtins", "functools")


class CarrierConnection(Protocol):
    """The part of the caller's connection that a `Carrier` uses."""

    @property
    def runs_script(self) -> bool: ...
    @property
    def is_in_process(self) -> bool: ...
    def share(self, parts: Sequence[Buffer]) -> Shared: ...


class Carried(NamedTuple):
    """A pickled `Snapshot`, and what the caller has learned while taking it."""

    snapshot: bytes | None = None
    handles: Sequence[Shared] = ()
    """The shared values that the snapshot refers to, which live as long as these handles."""
    setup_key: str = ""
    """A key that changes when new runners are needed: on a reload, or a new initializer input."""
    names: Collection[GlobalName] = ()
    inputs: Sequence[Reference] = ()
    """The globals that the code only reads."""
    definitions: Sequence[Any] = ()
    """All of the user's functions and classes that the code can reach."""
    code: Sequence[Shared] = ()


@dataclass
class _PickledGlobals:
    """One global, or several that share objects, packed."""

    references: list[Reference]
    packed: bytes | Packed
    trace: Trace
    checksum: bytes
    own_checksums: tuple[bytes, ...] = ()
    """The checksum of each global pickled alone, if there are several."""
    layout: object = None
    """What `_layout_if_constant` gave, for a pickle that is kept for later calls."""


class _SharedGlobal(NamedTuple):
    """A large global that has been sent, and is not sent again while its checksum stays."""

    checksum: bytes
    handle: Shared
    namespace: origins.Namespace
    name: GlobalName
    identity: int

    def is_still_there(self) -> bool:
        return "." in self.name.path or id(self.namespace.get(self.name.path)) == self.identity


@dataclass
class _GlobalSearch:
    """What a search from some definitions to all that they name has found so far."""

    known: set[GlobalName]
    definitions: dict[int, Any] = field(default_factory=dict)
    """The definitions that have been searched, by their ids."""
    found: list[Reference] = field(default_factory=list)
    assigned: set[GlobalName] = field(default_factory=set)
    pickled: list[_PickledGlobals] = field(default_factory=list)
    runner_keeps_own: list[tuple[GlobalName, bytes | None]] = field(default_factory=list)
    failed: list[tuple[Reference, Exception]] = field(default_factory=list)


class Carrier:
    """Takes one caller's snapshots. Two threads that use it at once may send a value twice."""

    def __init__(self, connection: CarrierConnection, say_once: Callable[[str], None]) -> None:
        self._connection = connection
        self._say_once = say_once
        self.surroundings = SurroundingsReader(connection.share)
        self._constants: dict[GlobalName, _PickledGlobals] = {}
        self._large: dict[tuple[GlobalName, ...], _SharedGlobal] = {}
        self._seconds: dict[GlobalName, float] = {}

    def for_call(self, function: Trace, setup: Trace, initializer: object) -> Carried:
        """Take the snapshot for a call, from the traces of packing its function and its setup."""
        if self._connection.is_in_process:
            return Carried()
        search = _GlobalSearch(set(_assigned_first(initializer)))
        self._search(search, setup.definitions)
        read_by_setup = search.known - search.assigned
        self._search(search, function.definitions)
        data, code, code_key = self.surroundings.read()
        carried = self._finish(search, data)._replace(code=code)
        # This includes their aliases, since a runner replaces such a group as a whole.
        for_setup = _checksums_of(search, read_by_setup) if read_by_setup else []
        if code_key:
            for_setup.append(code_key.encode())
        return carried._replace(setup_key=checksum(for_setup).hex() if for_setup else "")

    def for_item(self, definitions: Iterable[Any], call: Carried) -> Carried:
        """Take a snapshot of the globals that an item's code names and its call's does not."""
        if self._connection.is_in_process:
            return Carried()
        search = _GlobalSearch(set(call.names), {id(known): known for known in call.definitions})
        self._search(search, definitions)
        return self._finish(search, None)

    def _search(self, search: _GlobalSearch, definitions: Iterable[Any]) -> None:
        waiting = list(definitions)
        while waiting:
            definition = waiting.pop()
            if id(definition) in search.definitions:
                continue
            search.definitions[id(definition)] = definition
            waiting += references.code_in(definition)
            named: Iterable[Reference] = ()
            words: tuple[str, ...] = ()
            if isinstance(definition, type):
                named = references.attributes_of(definition)
            elif type(definition) is FunctionType and origins.is_users(definition.__globals__):
                named = references.globals_of(definition)
                names = names_in(definition.__code__)
                search.assigned.update(_qualified(definition, names.assigned))
                words = names.words
            for reference in named:
                if reference.name not in search.known:
                    search.known.add(reference.name)
                    search.found.append(reference)
                    waiting += self._examine(search, reference)
                if isinstance(reference.value, ModuleType) and script.top_level is None:
                    _add_submodules(search, reference.value, words)

    def _add_own_names(self, search: _GlobalSearch) -> None:
        """Add the globals that hold classes: `pickle` in a task looks a class up by its name."""
        for definition in search.definitions.values():
            own = references.own_name_of(definition) if isinstance(definition, type) else None
            if own and own.name not in search.known:
                search.known.add(own.name)
                with contextlib.suppress(Exception):  # Then nothing can bring it along.
                    search.pickled.append(self._pickle(own, Trace(is_global=True)))

    def _inputs_of_caches(self, search: _GlobalSearch) -> Iterator[tuple[GlobalName, bytes]]:
        """Yield each cached function, with a checksum of the globals that it reads."""
        for definition in search.definitions.values():
            if name := references.name_of_cached(definition):
                self._search(own := _GlobalSearch(set()), [definition])
                yield name, checksum(_checksums_of(own, own.known - own.assigned))

    def _examine(self, search: _GlobalSearch, reference: Reference) -> list[Any]:
        """Pickle a global, or leave it to the runner. Return the definitions in it."""
        name, namespace, value = reference
        began, trace = time.monotonic(), Trace(is_global=True)
        has_own = not origins.travels(namespace)
        if has_own and script.top_level is not None and baseline.is_unchanged(reference, trace):
            search.runner_keeps_own.append((name, baseline.original_digest(name)))
        elif has_own and type(value) is object:
            pass  # A marker, which must stay the one that the module's functions hold.
        else:
            try:
                search.pickled.append(self._pickle(reference, trace))
                trace = search.pickled[-1].trace
            except Exception as error:
                search.failed.append((reference, error))
        if (seconds := time.monotonic() - began) > 0.001:
            self._note_time(name, seconds)
        return trace.definitions

    def _pickle(self, reference: Reference, trace: Trace) -> _PickledGlobals:
        name, _, value = reference
        layout = _layout_if_constant(value)
        earlier = self._constants.get(name)
        if earlier and earlier.references[0].value is value and earlier.layout == layout:
            return earlier
        packed = pack(value, trace=trace)
        pickled = _PickledGlobals([reference], packed, trace, checksum(parts_of(packed)))
        if layout is not None:
            trace.memo, pickled.layout = None, layout
            self._constants[name] = pickled
        return pickled

    def _note_time(self, name: GlobalName, seconds: float) -> None:
        before = self._seconds.get(name, 0)
        self._seconds[name] = before + seconds
        if before > _SLOW_SECONDS:
            self._say_once(
                f"Every call reads through the global {name} to see whether it has changed, and "
                f"that has taken over {_SLOW_SECONDS} s by now. Make fewer and larger calls, "
                "give tasks a handle from pool.put instead, or make an array read-only."
            )

    def _finish(self, search: _GlobalSearch, surroundings: bytes | None) -> Carried:
        for reference, error in search.failed:
            if reference.name not in search.assigned:
                self._refuse(reference, error)
            search.runner_keeps_own.append((reference.name, None))
        self._drop_replaced()
        handles: list[Shared] = []
        self._add_own_names(search)
        search.pickled = _join_aliases(search.pickled)
        values = tuple(self._send(each, handles) for each in search.pickled)
        is_strict, caches = not self._connection.runs_script, tuple(self._inputs_of_caches(search))
        assigned, kept = frozenset(search.assigned & search.known), tuple(search.runner_keeps_own)
        snapshot = Snapshot(values, kept, surroundings, is_strict, caches, assigned)
        is_empty = not (values or kept or caches or surroundings)
        return Carried(
            None if is_empty else _pickled_snapshot(snapshot),
            handles,
            "",
            search.known,
            [reference for reference in search.found if reference.name not in search.assigned],
            list(search.definitions.values()),
        )

    def _drop_replaced(self) -> None:
        """Free the copies of large globals that have been deleted or replaced."""
        for names, sent in list(self._large.items()):
            if not sent.is_still_there():
                self._large.pop(names, None)
                self._constants.pop(sent.name, None)

    def _refuse(self, reference: Reference, error: Exception) -> None:
        """Raise for a global that cannot be pickled, or warn if runners have one of their own."""
        what = f"The global {reference.name}, which the task's code names, cannot be pickled"
        cure = "Create it in the initializer, under `global`, or in the task."
        if not self._connection.runs_script and origins.travels(reference.namespace):
            raise SerializationError(f"{what}: {error}. {cure}") from error
        self._say_once(
            f"{what} ({error}), so tasks do not see the caller's, but what their own process has "
            f"under that name. {cure}"
        )

    def _send(self, pickled: _PickledGlobals, handles: list[Shared]) -> GlobalValues:
        """Return the group's entry for a snapshot, and add the shared values that it needs."""
        names = tuple(reference.name for reference in pickled.references)
        is_imported = script.top_level is None and not any(
            origins.travels(reference.namespace) for reference in pickled.references
        )
        handles += getattr(pickled.packed, "shared", ())
        parts, own = parts_of(pickled.packed), pickled.own_checksums or (pickled.checksum,)
        if sum(map(len, parts)) < _LARGE:
            return GlobalValues(names, pickled.checksum, own, b"".join(parts), is_imported)
        sent = self._large.get(names)
        if sent is None or sent.checksum != pickled.checksum:
            handle, (name, namespace, value) = self._connection.share(parts), pickled.references[0]
            sent = _SharedGlobal(pickled.checksum, handle, namespace, name, id(value))
            self._large[names] = sent
        handles.append(sent.handle)
        return GlobalValues(names, pickled.checksum, own, sent.handle.blob.id, is_imported)


@functools.lru_cache(16)
def _pickled_snapshot(snapshot: Snapshot) -> bytes:
    return pickle.dumps(snapshot, 5)


def _checksums_of(search: _GlobalSearch, names: Collection[GlobalName]) -> list[bytes]:
    return sorted(
        each.checksum
        for each in search.pickled
        if any(reference.name in names for reference in each.references)
    )


def _qualified(function: FunctionType, names: Collection[str]) -> list[GlobalName]:
    return [GlobalName(origins.origin_of(function.__globals__), name) for name in names]


def _assigned_first(initializer: object) -> list[GlobalName]:
    """Return the globals that the initializer assigns before reading, which need not be sent."""
    function = innermost(initializer)
    if type(function) is not FunctionType or not origins.is_users(function.__globals__):
        return []
    return _qualified(function, names_in(function.__code__).assigned_first)


def _add_submodules(search: _GlobalSearch, module: ModuleType, words: tuple[str, ...]) -> None:
    """Send `a.b` as a made-up global so that runners import it: the code names only `a`."""
    for submodule in references.submodules_of(module, words):
        path = f"<{submodule.__name__.replace('.', '/')}>"
        name = GlobalName(origins.Origin("__main__"), path)
        if name not in search.known:
            search.known.add(name)
            reference = Reference(name, vars(sys.modules["__main__"]), submodule)
            packed = b"".join(parts_of(pack(submodule)))
            search.pickled.append(_PickledGlobals([reference], packed, Trace(), checksum([packed])))


def _layout_if_constant(value: Any) -> object:
    """Return a constant array's shape and dtype, `()` for any other constant, and else None."""
    if not is_constant(value):
        return None
    return (value.shape, value.dtype) if hasattr(type(value), "dtype") else ()


def _join_aliases(pickled: list[_PickledGlobals]) -> list[_PickledGlobals]:
    """Pickle together the globals that share objects, as an optimizer does with its model."""
    with_objects = [each for each in pickled if each.trace.memo is not None]
    if len(with_objects) < 2:
        return pickled
    # Two instances of a class that travels by value both hold its parts, and are no aliases.
    classes = [each for each in with_objects if isinstance(each.references[0].value, type)]
    of_classes = {key for each in classes for key in each.trace.memo.copy()}
    groups: list[tuple[list[_PickledGlobals], set[int]]] = []
    for each in with_objects:
        members = [each]
        objects = {key for key, (_, part) in each.trace.memo.copy().items() if _has_state(part)}
        objects -= of_classes
        for group in [group for group in groups if not objects.isdisjoint(group[1])]:
            groups = [other for other in groups if other is not group]
            members, objects = group[0] + members, objects | group[1]
        groups.append((members, objects))
    joined = [each for each in pickled if each.trace.memo is None]
    for members, _ in groups:
        if len(members) == 1:
            joined += members
            continue
        members.sort(key=lambda each: each.references[0].name)
        together = [each.references[0] for each in members]
        own = tuple(each.checksum for each in members)
        packed = pack(tuple(each.value for each in together), trace=Trace(is_global=True))
        joined.append(_PickledGlobals(together, packed, Trace(), checksum(parts_of(packed)), own))
    return joined


def _has_state(value: object) -> bool:
    """Return whether sharing this object makes two globals aliases."""
    return _is_mutable(type(value))  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _is_mutable(kind: type) -> bool:
    if issubclass(kind, list | dict | set | bytearray) or kind.__name__ == "ndarray":
        return True
    if issubclass(kind, type | enum.Enum | ModuleType | Shared):
        return False
    return bool(kind.__dictoffset__) and kind.__module__.partition(".")[0] not in _HOLD_NO_STATE
