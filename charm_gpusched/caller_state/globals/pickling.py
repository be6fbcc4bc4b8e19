"""Pickles what goes from a caller to its tasks, and notes the user's code that it meets.

The user's named functions and all of their classes are only referred to. Their attributes travel
once, as slots of the call's snapshot, so every pickle of a call means the same ones.
"""

import contextlib
import enum
import functools
import gc
import io
import logging
import mmap
import operator
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from itertools import compress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ...base.errors import SerializationError
from ...base.program.callables import innermost, wrapped_by
from ...base.program.user_code import IMMUTABLE_TYPE, is_library_class
from ...values import array_views, origins, reducers
from ...values.blobs import Buffer
from ...values.identity.own_code import is_own
from ...values.origins import Namespace
from ...values.serialize import Shared, ValuePickler
from .. import random_streams
from .likeness import visible_state
from .memos import all_met

Link = tuple[bytes, int]
"""Names an object in another pickle: by that one's key, and the object's place in its memo."""

FUNCTION = b""
"""The key of the pickle of a task's function."""

_noted: "ContextVar[Noted]" = ContextVar("noted")
_NO_STATE = (
    *(type, enum.Enum, ModuleType, types.MappingProxyType, types.BuiltinFunctionType),
    *(logging.Logger, io.IOBase, pickle.PickleBuffer),
)
_tokens: weakref.WeakKeyDictionary[FunctionType, bytes] = weakref.WeakKeyDictionary()
"""A name for each function that goes by reference, which is the same in all processes."""
_functions: weakref.WeakValueDictionary[tuple[bytes, bytes], Any] = weakref.WeakValueDictionary()
"""Those functions by their tokens and their code, which an automatic reload may exchange."""


class Whole(NamedTuple):
    """A namespace in which the code may reach any global."""

    namespace: Namespace


class Library(NamedTuple):
    """A library's module or class that is passed around, so that any code may use its members."""

    holder: Any


def passed_around(holder: Any) -> list[Whole | Library]:
    """Return what to search for a module, or a library's class, that is used as a value."""
    if issubclass(type(holder), type):
        return [Library(holder)] if _may_be_patched(holder) else []
    namespace = object.__getattribute__(holder, "__dict__")
    return [Whole(namespace) if origins.is_users(namespace) else Library(holder)]


def _may_be_patched(cls: type) -> bool:
    return not cls.__flags__ & IMMUTABLE_TYPE and not is_own(str(cls.__module__))


class Imported(NamedTuple):
    """Is pickled as a module, but does not count as one that is `passed_around`."""

    module: ModuleType

    @staticmethod
    def of(value: object) -> object:
        """Return the value of a slot as it is pickled: the code that names a module is searched."""
        return Imported(value) if issubclass(type(value), ModuleType) else value  # type: ignore[arg-type]


class Noted(NamedTuple):
    """The objects in a pickle that a runner must look after."""

    generators: list[Any]
    caches: list[Any]


class CallPickler(ValuePickler):
    """Pickles a call's function, an item, globals, or a value for `pool.put`."""

    def __init__(self, keeps_stream: Callable[[object], bool] | None = None) -> None:
        """`keeps_stream` tells whether a random generator is meant for one task alone."""
        super().__init__()
        self.keeps_stream = keeps_stream
        self.definitions: list[Any] = []
        """The user's functions and classes that were met, and what is `passed_around`."""
        self.noted = Noted([], [])
        self.memmaps: list[Any] = []
        self._by_name: set[int] = set()

    def changeable(self) -> dict[int, Any]:
        """Return the copied objects that can change by their ids, maybe with its own attributes."""
        met = all_met(self)
        kinds = _changeable_kinds(met)
        found = {id(each): each for each in compress(met, map(kinds.__contains__, map(type, met)))}
        for key in *self._by_name, id(self.dispatch_table):
            found.pop(key, None)
        return found

    def objects(self) -> dict[int, tuple[int, Any]]:
        """Return each copied object that can change, with its place in the memo, by its id."""
        memo = self.memo.copy()
        if not (kinds := _changeable_kinds(map(operator.itemgetter(1), memo.values()))):
            return {}
        return {
            key: entry
            for key, entry in memo.items()
            if type(entry[1]) in kinds and key not in self._by_name
        }

    def reducer_override(self, value: Any) -> Any:
        kind: type = type(value)
        if kind is FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, type):
            if origins.is_users_class(value):
                self.definitions.append(value)
                if not reducers.is_found_by_name(value):
                    header = value.__qualname__, kind, value.__bases__
                    return _class_by_id, (*header, *reducers.class_skeleton(value))
            else:
                self.definitions += passed_around(value)
        elif kind is Imported:
            return reducers.reduce_module(value.module)
        elif kind is Shared:
            self.definitions += value.definitions
            self.memmaps += value.memmaps
        elif issubclass(kind, ModuleType):
            self.definitions += passed_around(value)
        elif member := _name_in_library(value):
            self._by_name.add(id(value))
            return _import_member, member
        elif reduced := self._reduce_special(value, kind):
            return reduced
        return super().reducer_override(value)

    def _reduce_function(self, function: FunctionType) -> Any:
        if function is _function_by_token:  # Every call has it, and cloudpickle's test is slow.
            self._by_name.add(id(function))
            return NotImplemented
        if not origins.is_users(function.__globals__):
            if "__wrapped__" in vars(function) and (reduced := self._reduce_wrapper(function)):
                return reduced
            if (reduced := super().reducer_override(function)) is NotImplemented:
                self._by_name.add(id(function))
            return reduced
        self.definitions.append(function)
        if not goes_by_reference(function):
            return reducers.reduce_users_function(function)
        self._by_name.add(id(function))
        token = _tokens.get(function) or _tokens.setdefault(function, os.urandom(8))
        skeleton = reducers.function_skeleton(function)
        _functions.setdefault((token, skeleton[0]), function)
        return _function_by_token, (token, function.__module__, function.__qualname__, skeleton)

    def _reduce_wrapper(self, wrapper: Any) -> Any:
        """Note a library's wrapper of the user's code. Reduce it only if it has a cache."""
        inner = innermost(wrapper)
        if not origins.is_users(
            getattr(inner, "__globals__", None) or origins.namespace_of_class(inner)
        ):
            return None
        self.definitions.append(wrapper)
        if reducers.is_found_by_name(wrapper):
            self._by_name.add(id(wrapper))
            reduced = _import_member, (wrapper.__module__, wrapper.__qualname__)
        elif type(wrapper) is FunctionType or not is_cache(wrapper):
            return None
        elif (reduced := super().reducer_override(wrapper)) is NotImplemented:
            reduced = wrapper.__reduce_ex__(5)
        self.noted.caches.append(wrapper)
        noted = _rebuild_noted, ("caches", *reduced[:3])
        if reducers.is_single_dispatch(wrapper):  # Any module may have registered a type.
            return *noted, dict(wrapper.registry), None, None, reducers.rebuild_registry
        return noted

    def _reduce_special(self, value: Any, kind: type) -> Any:
        """Handle the objects for which a copy would not do. Return None for any other."""
        if issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
            if (root := array_views.mapping_of(value)) is None:
                return array_views.reduce_view(value, self.overlaps)
            self.memmaps.append(root)
            return array_views.reduce_mapped(value, root)
        if self._overlaps and self._overlaps.regions and (frame := array_views.reduce_frame(value)):
            return frame
        if random_streams.is_generator(kind) and not (
            self.keeps_stream and self.keeps_stream(value)
        ):
            self.noted.generators.append(value)
            return _rebuild_noted, ("generators", *value.__reduce_ex__(5)[:3])
        if kind is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
            raise TypeError("it holds an open file")  # cloudpickle would send its text instead.
        if kind.__module__ == "multiprocessing.shared_memory":
            # Other hosts lack it, and a runner that has opened it removes it when it ends.
            raise SerializationError("it holds a block of shared memory. Use a numpy.memmap")
        if kind is threading.local:
            return threading.local, (), dict(vars(value)) or None
        return None if wrapped_by(value) is None else self._reduce_wrapper(value)


class GlobalsPickler(CallPickler):
    """Goes on past what cannot be pickled, such as a lock. Its pickle then cannot be sent."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[Exception] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        try:
            reduced = super().reducer_override(value)
            if (
                reduced is NotImplemented
                and kind is not FunctionType
                and not issubclass(kind, type)
            ):
                reduce = self.dispatch_table.get(kind)
                reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        except Exception as error:
            is_unique = _has_no_like(value, kind)
            self.errors.append(
                SerializationError(str(error)) if is_unique else error.with_traceback(None)
            )
            self._note_code_in(value)
            return tuple, ([kind.__qualname__, visible_state(value)],)
        if type(reduced) is str:  # Such as a compiled function, of which a process has only one.
            self._by_name.add(id(value))
            self._note_code_in(value)
        return reduced

    def _note_code_in(self, value: object) -> None:
        """Note the user's functions that a native object holds, as a ufunc does."""
        functions = (each for each in gc.get_referents(value) if type(each) is FunctionType)
        self.definitions += [each for each in functions if origins.is_users(each.__globals__)]


class LinkingPickler(CallPickler):
    """Refers to the objects that other pickles hold, instead of copying them."""

    links: Mapping[int, Link]

    def persistent_id(self, value: object) -> Link | None:
        return self.links.get(id(value))


def load_with_memo(
    stream: Buffer, buffers: Iterable[Buffer], follow: Callable[[Link], Any] | None = None
) -> tuple[Any, Any]:
    """Unpickle a value whose links `follow` resolves. Return the value and the memo."""
    unpickler = _Unpickler(io.BytesIO(stream), buffers=buffers)
    unpickler.follow = follow
    return unpickler.load(), unpickler.memo


@contextlib.contextmanager
def noting() -> Iterator[Noted]:
    """Collect the random generators and the caches that are unpickled within the block."""
    token = _noted.set(noted := Noted([], []))
    try:
        yield noted
    finally:
        _noted.reset(token)


def _rebuild_noted(kind: str, make: Any, arguments: tuple[Any, ...], state: object = None) -> Any:
    value = make(*arguments)
    if state is not None:
        value.__setstate__(state)
    if noted := _noted.get(None):
        getattr(noted, kind).append(value)
    return value


def _import_member(module: str, name: str) -> Any:
    return operator.attrgetter(name)(origins.module_at(origins.Origin(module)))


def is_cache(value: object) -> bool:
    """Return True for a wrapper that keeps a function's results, or its compiled code."""
    return wrapped_by(value) is not None and (
        hasattr(value, "cache_clear") or hasattr(value, "clear_cache")
    )


class _Unpickler(pickle.Unpickler):
    follow: Any

    def persistent_load(self, link: Link) -> Any:
        return self.follow(link)


def goes_by_reference(function: FunctionType) -> bool:
    """Return True for a function of the user's that has, or has had, a name in its module."""
    return function in _tokens or reducers.has_own_name(function)


def _function_by_token(
    token: bytes, module: str, name: str, skeleton: tuple[bytes, str, str]
) -> Any:
    """Return this process's one function for the caller's: its own if that has the same code."""
    if (function := _functions.get((token, skeleton[0]))) is None:
        function, own = reducers.rebuild_function(*skeleton), reducers.look_up(module, name)
        is_same = type(own) is FunctionType and own.__globals__ is function.__globals__
        if is_same and own.__code__ == function.__code__ and own not in _tokens:
            function = own
        function.__module__, function.__qualname__ = module, name
        _functions[token, skeleton[0]], _tokens[function] = function, token
    return function


def _class_by_id(
    name: str, metaclass: type, bases: Any, known_as: str, make: Any, parts: Any
) -> type:
    """Return this process's one class for the caller's. A new one has no attributes yet."""

    def make_class() -> type:
        with _without_users_hooks(metaclass, bases):
            cls: type = make(*parts)
        cls.__qualname__ = name
        return cls

    return reducers.class_with_id(known_as, make_class)


@contextlib.contextmanager
def _without_users_hooks(metaclass: type, bases: tuple[type, ...]) -> Iterator[None]:
    """Keep the user's code from registering a class again, as the caller's registry travels too."""
    places = {(cls, "__init_subclass__") for base in bases for cls in base.__mro__}
    places |= {(cls, name) for cls in metaclass.__mro__ for name in ("__new__", "__init__")}
    hooks = [(c, n, vars(c)[n]) for c, n in places if n in vars(c) and origins.is_users_class(c)]
    for cls, name, _ in hooks:
        delattr(cls, name)
    try:
        yield
    finally:
        for cls, name, hook in hooks:
            setattr(cls, name, hook)


def _name_in_library(value: Any) -> tuple[str, str] | None:
    """Return the module and the name under which a library holds this very object, if one does."""
    kind: Any = type(value)
    member = _library_members(kind).get(id(value))
    return member if member and reducers.look_up(*member) is value else None


@functools.lru_cache(1024)
def _library_members(kind: type) -> dict[int, tuple[str, str]]:
    """Return a library's own objects of a class by id, such as the generator behind `random`."""
    home = str(kind.__module__)
    names = {home, home.partition(".")[0]} - {"builtins"} if is_library_class(kind) else ()
    return {
        id(member): (module, name)
        for module in sorted(names & sys.modules.keys())
        for name, member in list(vars(sys.modules[module]).items())
        if type(member) is kind
    }


def _changeable_kinds(objects: Iterable[object]) -> set[type]:
    kinds: set[type] = set(map(type, objects))
    return set(filter(_can_change, kinds))


@functools.lru_cache(1024)
def _can_change(kind: type) -> bool:
    """Return True if it matters whether two values hold one object of this class or two."""
    package = str(kind.__module__).partition(".")[0]
    if kind is object or issubclass(kind, _NO_STATE) or package in ("typing", "dataclasses"):
        return False
    is_ours = package == __name__.partition(".")[0]
    return not is_ours and (kind.__hash__ in (None, object.__hash__) or bool(kind.__dictoffset__))


def _has_no_like(value: Any, kind: type) -> bool:
    """Return True if a runner's own object will not do: the state is hidden, or is shared."""
    if kind is mmap.mmap:
        return "ACCESS_READ" not in repr(value)
    is_shared = kind.__module__ in ("multiprocessing.sharedctypes", "multiprocessing.queues")
    return is_shared or kind is types.GeneratorType
