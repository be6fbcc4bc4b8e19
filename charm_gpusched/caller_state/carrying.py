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
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from operator import is_not
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..api.connection import Connection
from ..base.errors import SerializationError
from ..base.program import script
from ..base.program.callables import innermost
from ..values import origins
from ..values.serialize import Packed, Shared, Trace, pack, parts_of
from . import baseline, references
from .references import Reference
from .snapshot import GlobalName, GlobalValues, Snapshot, Surroundings, checksum
from .surroundings import SurroundingsReader

_UNCHANGED = Surroundings()
_LARGE = 16 << 10
_SLOW_SECONDS = 5
"""When checking one global has taken this long in all, the user is told how to avoid that."""
_CONSTANTS = (type(None), bool, int, float, complex, str, bytes)
_HOLD_NO_STATE = ("dataclasses", "logging", "pathlib", "typing", "builtins", "functools")


class Carried(NamedTuple):
    snapshot: bytes | None = None
    handles: Sequence[Shared] = ()
    """To what the snapshot refers to."""
    setup_key: str = ""
    """Differs when new runners are needed: after a reload, or for the initializer's globals."""
    names: Collection[GlobalName] = ()
    inputs: Sequence[Reference] = ()
    """The globals that the code only reads."""
    definitions: Sequence[Any] = ()
    """All of the user's code that it can reach."""


@dataclass
class _Pickled:
    references: list[Reference]
    packed: bytes | Packed
    trace: Trace
    checksum: bytes
    own_checksums: tuple[bytes, ...] = ()
    """Of each, if there are several."""


@dataclass
class _Search:
    """From some definitions to all that they name, however indirectly."""

    known: set[GlobalName]
    definitions: dict[int, Any] = field(default_factory=dict)
    found: list[Reference] = field(default_factory=list)
    assigned: set[GlobalName] = field(default_factory=set)
    pickled: list[_Pickled] = field(default_factory=list)
    left: list[tuple[GlobalName, bytes | None]] = field(default_factory=list)
    failed: list[tuple[Reference, Exception]] = field(default_factory=list)


class Carrier:
    """Any thread may use it. Two at once may at worst send a value twice."""

    def __init__(self, connection: Connection, say_once: Callable[[str], None]) -> None:
        self._connection = connection
        self._say_once = say_once
        self._surroundings = SurroundingsReader()
        self._reloads = _Reloads()
        self._constants: dict[GlobalName, tuple[object, _Pickled]] = {}
        self._large: dict[tuple[GlobalName, ...], _Sent] = {}
        self._seconds: dict[GlobalName, float] = {}

    def for_call(self, function: Trace, setup: Trace, initializer: object) -> Carried:
        if self._connection.is_in_process:
            return Carried()
        search = _Search(set(_assigned_first(initializer)))
        self._search(search, setup.definitions)
        read_by_setup = search.known - search.assigned
        self._search(search, function.definitions)
        carried = self._finish(search, self._surroundings.read())
        # With their aliases, since a runner replaces such a group as a whole.
        for_setup = _checksums_of(search, read_by_setup) if read_by_setup else []
        if reloads := self._reloads.count():
            for_setup.append(b"%d" % reloads)
        return carried._replace(setup_key=checksum(for_setup).hex() if for_setup else "")

    def process_state(self) -> object:
        """What `for_call` depends on, beside the code and its globals. For a call without that."""
        if self._connection.is_in_process:
            return None
        if self._large:
            self._drop_replaced()
        return self._surroundings.read(), self._reloads.count()

    def for_item(self, definitions: Iterable[Any], call: Carried) -> Carried:
        if self._connection.is_in_process:
            return Carried()
        search = _Search(set(call.names), {id(known): known for known in call.definitions})
        self._search(search, definitions)
        return self._finish(search, _UNCHANGED)

    def _search(self, search: _Search, definitions: Iterable[Any]) -> None:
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
                names = references.names_in(definition.__code__)
                search.assigned.update(_qualified(definition, names.assigned))
                words = names.words
            for reference in named:
                if reference.name not in search.known:
                    search.known.add(reference.name)
                    search.found.append(reference)
                    waiting += self._examine(search, reference)
                if isinstance(reference.value, ModuleType) and script.top_level is None:
                    _add_submodules(search, reference.value, words)

    def _add_own_names(self, search: _Search) -> None:
        """`pickle` and `torch.save` in a task look a class up by its name, whoever has named it."""
        for definition in search.definitions.values():
            own = references.own_name_of(definition) if isinstance(definition, type) else None
            if own and own.name not in search.known:
                search.known.add(own.name)
                with contextlib.suppress(Exception):  # Then nothing can bring it along.
                    search.pickled.append(self._pickle(own, Trace(is_global=True)))

    def _inputs_of_caches(self, search: _Search) -> Iterator[tuple[GlobalName, bytes]]:
        for definition in search.definitions.values():
            if name := references.name_of_cached(definition):
                self._search(own := _Search(set()), [definition])
                yield name, checksum(_checksums_of(own, own.known - own.assigned))

    def _examine(self, search: _Search, reference: Reference) -> list[Any]:
        """Notes what becomes of a global, and gives the definitions in it."""
        name, namespace, value = reference
        began, trace = time.monotonic(), Trace(is_global=True)
        has_own = not origins.travels(namespace)
        if has_own and script.top_level is not None and baseline.is_unchanged(reference, trace):
            search.left.append((name, baseline.first_plain_checksum(name)))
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

    def _pickle(self, reference: Reference, trace: Trace) -> _Pickled:
        name, _, value = reference
        state = _constant_state(value)
        earlier_state, earlier = self._constants.get(name, (None, None))
        if earlier and earlier.references[0].value is value and earlier_state == state:
            return earlier
        packed = pack(value, trace=trace)
        pickled = _Pickled([reference], packed, trace, checksum(parts_of(packed)))
        if state is not None:
            trace.memo = None
            self._constants[name] = state, pickled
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

    def _finish(self, search: _Search, surroundings: Surroundings) -> Carried:
        for reference, error in search.failed:
            if reference.name not in search.assigned:
                self._refuse(reference, error)
            search.left.append((reference.name, None))
        self._drop_replaced()
        handles: list[Shared] = []
        self._add_own_names(search)
        search.pickled = _join_aliases(search.pickled)
        values = tuple(self._send(each, handles) for each in search.pickled)
        is_strict, caches = not self._connection.runs_script, tuple(self._inputs_of_caches(search))
        assigned = frozenset(search.assigned & search.known)
        snapshot = Snapshot(values, tuple(search.left), surroundings, is_strict, caches, assigned)
        is_empty = not (values or search.left or caches) and surroundings == _UNCHANGED
        return Carried(
            None if is_empty else _pickled_snapshot(snapshot),
            handles,
            "",
            search.known,
            [reference for reference in search.found if reference.name not in search.assigned],
            list(search.definitions.values()),
        )

    def _drop_replaced(self) -> None:
        for names, sent in list(self._large.items()):
            if not sent.is_still_there():
                self._large.pop(names, None)
                if _is_stale(self._constants.get(sent.name)):
                    self._constants.pop(sent.name, None)

    def _refuse(self, reference: Reference, error: Exception) -> None:
        what = f"The global {reference.name}, which the task's code names, cannot be pickled"
        cure = "Create it in the initializer, under `global`, or in the task."
        if not self._connection.runs_script and origins.travels(reference.namespace):
            raise SerializationError(f"{what}: {error}. {cure}") from error
        self._say_once(
            f"{what} ({error}), so tasks do not see the caller's, but what their own process has "
            f"under that name. {cure}"
        )

    def _send(self, pickled: _Pickled, handles: list[Shared]) -> GlobalValues:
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
            handle = Shared(self._connection.keep(parts))
            free = self._connection.free
            weakref.finalize(handle, free, handle.blob, is_shared=True).atexit = False
            first = pickled.references[0]
            sent = _Sent(pickled.checksum, handle, first.namespace, first.name, id(first.value))
            self._large[names] = sent
        handles.append(sent.handle)
        return GlobalValues(names, pickled.checksum, own, sent.handle.blob.id, is_imported)


class _Reloads:
    """Counts how often the user's modules were reloaded, which gives a module a new spec."""

    def __init__(self) -> None:
        self._specs: dict[str, object] = {}
        self._modules = self._count = 0

    def count(self) -> int:
        known = self._specs
        specs = map(getattr, map(sys.modules.get, known), repeat("__spec__"), repeat(None))
        is_reloaded = any(map(is_not, specs, known.values()))
        if is_reloaded or self._modules != len(sys.modules):
            self._count += is_reloaded
            self._modules = len(sys.modules)
            self._specs = {
                name: getattr(module, "__spec__", None)
                for name, module in list(sys.modules.items())
                if type(module) is ModuleType and origins.is_users(vars(module))
            }
        return self._count


class _Sent(NamedTuple):
    checksum: bytes
    handle: Shared
    namespace: origins.Namespace
    name: GlobalName
    identity: int

    def is_still_there(self) -> bool:
        """A global that was deleted or replaced must not keep its copy alive."""
        return "." in self.name.path or id(self.namespace.get(self.name.path)) == self.identity


def _is_stale(constant: tuple[object, _Pickled] | None) -> bool:
    if constant is None:
        return False
    name, namespace, value = constant[1].references[0]
    return namespace.get(name.path) is not value


@functools.lru_cache(16)
def _pickled_snapshot(snapshot: Snapshot) -> bytes:
    return pickle.dumps(snapshot, 5)


def _checksums_of(search: _Search, names: Collection[GlobalName]) -> list[bytes]:
    return sorted(
        each.checksum
        for each in search.pickled
        if any(reference.name in names for reference in each.references)
    )


def _qualified(function: FunctionType, names: Collection[str]) -> list[GlobalName]:
    return [GlobalName(origins.origin_of(function.__globals__), name) for name in names]


def _assigned_first(initializer: object) -> list[GlobalName]:
    function = innermost(initializer)
    if type(function) is not FunctionType or not origins.is_users(function.__globals__):
        return []
    return _qualified(function, references.names_in(function.__code__).assigned_first)


def _add_submodules(search: _Search, module: ModuleType, words: tuple[str, ...]) -> None:
    """`import a.b` gives the global `a` alone. So `a.b` goes as a global that nothing reads."""
    for submodule in references.submodules_of(module, words):
        path = f"<{submodule.__name__.replace('.', '/')}>"
        name = GlobalName(origins.Origin("__main__"), path)
        if name not in search.known:
            search.known.add(name)
            reference = Reference(name, vars(sys.modules["__main__"]), submodule)
            packed = _packed_module(submodule)
            search.pickled.append(_Pickled([reference], packed, Trace(), checksum([packed])))


@functools.cache
def _packed_module(module: ModuleType) -> bytes:
    return b"".join(parts_of(pack(module)))


def _constant_state(value: Any) -> object:
    """For a value that is too simple to change unseen: what to compare. Else None."""
    if type(value) in _CONSTANTS or isinstance(value, ModuleType):
        return ()
    if baseline.is_read_only(value):
        return value.shape, value.dtype
    if type(value) is FunctionType and not (value.__closure__ or vars(value)):
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        if all(type(default) in _CONSTANTS for default in defaults):
            return value.__code__, defaults
    return None


def _join_aliases(pickled: list[_Pickled]) -> list[_Pickled]:
    """Apart, an optimizer would arrive with copies of its model's parameters."""
    with_objects = [each for each in pickled if each.trace.memo is not None]
    if len(with_objects) < 2:
        return pickled
    # Two instances of a class that travels by value both hold its parts, and are no aliases.
    classes = [each for each in with_objects if isinstance(each.references[0].value, type)]
    of_classes = {key for each in classes for key in each.trace.memo.copy()}
    groups: list[tuple[list[_Pickled], set[int]]] = []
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
        joined.append(_Pickled(together, packed, Trace(), checksum(parts_of(packed)), own))
    return joined


def _has_state(value: object) -> bool:
    return _is_mutable(type(value))  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _is_mutable(kind: type) -> bool:
    if issubclass(kind, list | dict | set | bytearray) or kind.__name__ == "ndarray":
        return True
    if issubclass(kind, type | enum.Enum | ModuleType | Shared):
        return False
    return bool(kind.__dictoffset__) and kind.__module__.partition(".")[0] not in _HOLD_NO_STATE
