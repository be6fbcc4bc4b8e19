"""Finds the slots that one of the user's functions, classes or modules can reach by itself."""

import builtins
import contextlib
import enum
import functools
import sys
from collections.abc import Iterable, Iterator, Set
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from ...base.program import pinning, sources
from ...base.program.bytecode import UsedNames, absolute_import, is_special, names_in
from ...base.program.callables import cell_contents, methods_in, wrapped_by
from ...base.program.user_code import is_installed
from ...values import origins, reducers
from ...values.origins import Namespace, Origin
from .pickling import Whole, goes_by_reference, is_cache, passed_around
from .slots import ABSENT, NAMES, STATE, SUBCLASSES, Reference, Slot

_EVERY_MODULE_HAS = frozenset({"__name__", "__builtins__", "__spec__", "__loader__", "__path__"})
_FUNCTIONS_ON_GLOBALS = frozenset({"globals", "eval", "exec"})
_CONSTANTS = type(None), bool, int, float, str

Found = Iterator[Any]
"""Yields `Reference`s, the `UsedNames` of code, names of modules to import, and more to search."""


def reached_by(definition: Any) -> Found:
    """Search a function, a class, a wrapper such as a cache, or the `Whole` of a namespace."""
    if type(definition) is Whole:
        yield from _whole(definition.namespace)
    elif isinstance(definition, type):
        yield from _of_class(definition)
    elif _is_users_function(definition):
        if goes_by_reference(definition):
            slot = Slot(definition, STATE)
            yield Reference(slot, False, slot.read())
            yield from _own_name(definition)
        yield from _of_code(names_in(definition.__code__), definition.__globals__)
    else:
        yield from _own_name(definition)
        yield from _code_in([definition])


def _own_name(definition: Any) -> Found:
    """Yield the global that holds a definition, by which `pickle` in a task looks it up."""
    namespace = origins.namespace_of_class(definition)
    name = getattr(definition, "__qualname__", "")
    if origins.is_users(namespace) and namespace.get(name, ABSENT) is definition:
        yield Reference(Slot(origins.origin_of(namespace), name), False, definition)


def _of_code(names: UsedNames, namespace: Namespace, importers: set[str] | None = None) -> Found:
    """Search some code. In a module that the caller lacks, `importers` are those seen so far."""
    modules: list[tuple[str, Any]] = []
    searched = importers or set()
    origin = origins.origin_of(namespace) if names.globals and not importers else None
    for name in names.globals if origin else ():
        value = namespace.get(name, ABSENT)
        if _is_carried(name, namespace) and (value is not ABSENT or name not in vars(builtins)):
            yield Reference(Slot(origin, name), True, value)
            if issubclass(type(value), ModuleType) or _is_librarys_class(value):
                modules.append((name, value))
    for name, dots in names.imports:
        name = absolute_import(name, dots, namespace.get("__package__") or "")
        is_library = (
            name in sys.modules
            and not origins.is_users(members := _attributes(sys.modules[name]))
            and members.get("__file__")
        )
        for each in name, *(f"{name}.{word}" for word, _ in names.imported if not is_library):
            if (module := sys.modules.get(each)) is not None:
                modules.append((each.rpartition(".")[2], module))
            elif each not in searched and (unloaded := _names_in_module(each)):
                used, package = unloaded
                searched.add(each)
                yield from _of_code(used, {"__package__": package}, searched)
        if (top := sys.modules.get(root := name.partition(".")[0])) is not None:
            modules.append((root, top))
    yield names
    if modules:
        yield from _in_modules(modules, names)
    if origin and _ways_to_any_global(names):
        yield Whole(namespace)
    if _reaches_any_module(names):
        for name, other in sources.users_modules():
            if name != "__main__" or other is namespace:
                yield Whole(other)


def _ways_to_any_global(names: UsedNames) -> list[str]:
    """Say by what means some code may reach any global of its own module."""
    ways = [f"calls {word}()" for word in names.read & _FUNCTIONS_ON_GLOBALS]
    return ways + [f"uses {word}" for word in names.reflection]


def _reaches_any_module(names: UsedNames) -> bool:
    return names.imports_any or ("modules" in names.words and "sys" in names.words)


def why_all_globals_count(definitions: Iterable[Any]) -> str:
    """Return a sentence on the first of these functions that may reach any global, if one does."""
    for each in definitions:
        if type(each) is FunctionType and origins.is_users(each.__globals__):
            names = names_in(each.__code__)
            if (ways := _ways_to_any_global(names)) or _reaches_any_module(names):
                way = min(ways, default="finds a module by a computed name")
                place = f"{each.__code__.co_filename}:{each.__code__.co_firstlineno}"
                return (
                    f" Every global within reach of {each.__qualname__} ({place}) counts as used, "
                    f"because it {way}."
                )
    return ""


def _is_librarys_class(value: Any) -> bool:
    return issubclass(type(value), type) and not origins.is_users_class(value)


def _names_in_module(name: str) -> tuple[UsedNames, str] | None:
    """Return the names in a module of the user's that only tasks import, and its package."""
    if source := pinning.source_of(name):
        is_package = source.file.endswith("__init__.py")
        with contextlib.suppress(SyntaxError, ValueError):  # The task's import will say so.
            return _names_in_text(source.text), name if is_package else name.rpartition(".")[0]
    return None


@functools.lru_cache(1024)
def _names_in_text(text: bytes) -> UsedNames:
    return names_in(compile(text, "<module>", "exec", dont_inherit=True))


def _in_modules(waiting: list[tuple[str, Any]], names: UsedNames) -> Found:
    """Yield what the code may reach as attributes of these modules, each under its name there."""
    seen, libraries = set(), []
    while waiting:
        alias, holder = waiting.pop()
        members = _attributes(holder)
        if alias in names.bare or "__dict__" in names.words:
            yield from passed_around(holder)
        if isinstance(holder, type) or not origins.is_users(members):
            libraries.append(holder)
            continue
        # One that imports by a computed name only loads the package's modules on demand.
        fallback = members.get("__getattr__")
        if _is_users_function(fallback) and not names_in(fallback.__code__).imports_any:
            yield fallback
        for word in names.words if id(holder) not in seen else ():
            value = members.get(word, ABSENT)
            if issubclass(type(value), ModuleType) or _is_librarys_class(value):
                waiting.append((word, value))
            if (value is not ABSENT or word in names.stored) and _is_carried(word, members):
                yield Reference(Slot(origins.origin_of(members), word), False, value)
        seen.add(id(holder))
    yield from in_libraries(libraries, set(names.words), names.bare)


def in_libraries(holders: Iterable[Any], words: Set[str], bare: Set[str] = frozenset()) -> Found:
    """Yield the members that these words may reach in libraries, if the user may have set them."""
    seen, waiting = set(), list(holders)
    while waiting:
        if id(holder := waiting.pop()) in seen:
            continue
        seen.add(id(holder))
        members, is_class = _attributes(holder), isinstance(holder, type)
        if is_class:
            waiting += filter(passed_around, holder.__bases__)
        elif origins.is_users(members):  # As a package may hold a plugin.
            yield Whole(members)
            continue
        for word in sorted(members.keys() & words):
            value = members.get(word)
            if word.startswith("__") and not (is_class and _is_users_function(value)):
                continue
            if (
                not is_class
                and sys.modules.get(name := f"{members['__name__']}.{word}", ABSENT) is value
            ):
                yield name  # The code names only `a` of `a.b`.
            elif _may_be_replaced(members, word, value):
                home = holder if is_class else Origin(members["__name__"])
                yield Reference(Slot(home, word, is_lasting=False), False, value)
                continue
            if issubclass(type(value), ModuleType | type):
                waiting.append(value)
                yield from passed_around(value) if word in bare else ()


def patched_in(holder: Any) -> Iterator[str]:
    """Yield the names of the user's functions in a library's class, which the library may call."""
    for cls in filter(passed_around, holder.__mro__) if isinstance(holder, type) else ():
        home = origins.namespace_of_class(cls)
        for name, value in list(vars(cls).items()):
            is_foreign = type(value) is FunctionType and value.__globals__ is not home
            if is_foreign and _is_users_function(value):
                yield name


def subclasses_in(definitions: Iterable[Any]) -> Found:
    """Yield the subclasses of each class, for code that asks a class for those."""
    for cls in definitions:
        if isinstance(cls, type):
            yield Reference(
                Slot(cls, SUBCLASSES, _is_lasting(cls)), False, type.__subclasses__(cls)
            )


def namespaces_of(definitions: Iterable[Any]) -> Iterator[Whole]:
    """Yield the module of each function and class, for code that asks such for their globals."""
    namespaces = (
        each.__globals__ if type(each) is FunctionType else origins.namespace_of_class(each)
        for each in definitions
    )
    distinct = {id(each): each for each in namespaces}
    yield from map(Whole, filter(origins.is_users, distinct.values()))


def _is_users_function(value: object) -> bool:
    return type(value) is FunctionType and origins.is_users(value.__globals__)


def _attributes(holder: Any) -> Any:
    """Return a module's or a class's dictionary, without making a lazy module load."""
    return (
        vars(holder)
        if issubclass(type(holder), type)
        else object.__getattribute__(holder, "__dict__")
    )


def _may_be_replaced(members: Namespace, name: str, value: Any) -> bool:
    """Return True if a member of a library may not be what importing the library makes of it."""
    kind = type(value)
    if kind in _CONSTANTS:
        return is_installed(members.get("__file__") or "")
    if _is_users_function(value):
        return True
    if kind is FunctionType or kind is BuiltinFunctionType:
        return value.__name__ not in (name, "<lambda>") and "<locals>" not in value.__qualname__
    if kind is functools.partial or kind.__module__ == "unittest.mock":
        return True
    return origins.is_users_class(value if issubclass(kind, type) else kind)


def _is_carried(name: str, namespace: Namespace) -> bool:
    return not is_special(name) or (name not in _EVERY_MODULE_HAS and origins.travels(namespace))


def _whole(namespace: Namespace) -> Found:
    origin = origins.origin_of(namespace)
    members = {name: value for name, value in list(namespace.items()) if not is_special(name)}
    yield Reference(Slot(origin, NAMES), False, tuple(members))
    for name, value in members.items():
        yield Reference(Slot(origin, name), False, value)
        if issubclass(type(value), ModuleType):
            yield from passed_around(value)


def _of_class(cls: type) -> Found:
    """Yield all attributes of a class that travels, and of another those that a program may set."""
    for other in *cls.__bases__, type(cls):
        yield from [other] if origins.is_users_class(other) else passed_around(other)
    yield from _own_name(cls)
    if reducers.is_found_by_name(cls):
        members = {name: each for name, each in vars(cls).items() if _is_settable(cls, name, each)}
        yield from _code_in([each for name, each in vars(cls).items() if name not in members])
    else:
        members = reducers.class_attributes(cls)
    names = tuple(name for name in vars(cls) if not is_special(name))
    is_lasting = _is_lasting(cls)
    for name, value in (members | {NAMES: names}).items():
        yield Reference(Slot(cls, name, is_lasting), False, value)
        if issubclass(type(value), ModuleType):
            yield from passed_around(value)


def _is_lasting(cls: type) -> bool:
    """Return False for a class that a function has made, as a program may make very many."""
    return "<locals>" not in cls.__qualname__


def _is_settable(cls: type, name: str, value: object) -> bool:
    """Return False for what Python or a library keeps in a class for its own purposes."""
    methods = [method for method in methods_in(value) if method is not None]
    codes = [wrapped_by(each) if is_cache(each) else each for each in methods]
    if all(map(_is_users_function, codes)):
        return True
    is_reserved = name.startswith(("__", "_abc_")) or issubclass(cls, enum.Enum)
    kind = type(value)
    is_descriptor = hasattr(kind, "__get__") and not origins.is_users_class(kind)
    # A library's function that the user has chosen, as in `activation = staticmethod(F.gelu)`.
    is_chosen = kind is staticmethod or (kind is FunctionType and reducers.has_own_name(value))
    return not is_reserved and (is_chosen or not is_descriptor)


def _code_in(held: list[Any]) -> Found:
    """Yield the user's code inside wrappers that go by their names, and so are not pickled."""
    seen: dict[int, object] = {}
    while held:
        value = held.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        kind = type(value)
        if _is_users_function(value):
            yield value
        elif origins.is_users_class(value if issubclass(kind, type) else kind):
            yield value if issubclass(kind, type) else kind
        if kind is FunctionType:
            held += [each for cell in value.__closure__ or () for each in cell_contents(cell)]
            held += [*(value.__defaults__ or ()), *vars(value).get("registry", {}).values()]
        elif kind is MethodType or kind is functools.partial:
            held.append(value.__func__ if kind is MethodType else value.func)
        held += [wrapped_by(value), *methods_in(value)]
