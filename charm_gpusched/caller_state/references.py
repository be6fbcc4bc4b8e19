"""Finds the globals that the user's functions and classes name, and the other code they hold."""

import enum
import functools
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ..base.program.bytecode import imports_of, names_in
from ..base.program.callables import cell_contents, innermost, methods_in, wrapped_by
from ..values import origins, reducers
from ..values.origins import Namespace
from .plain_data import is_plain
from .snapshot import GlobalName

_EVERY_MODULE_HAS = {"__name__", "__builtins__", "__spec__", "__loader__", "__path__"}


class Reference(NamedTuple):
    """A global that some code names, with the namespace that holds it and its present value."""

    name: GlobalName
    namespace: Namespace
    value: Any


def globals_of(function: FunctionType) -> Iterator[Reference]:
    """Yield the globals that a function names, also in the user's modules, as `config.RATE`."""
    namespace, names = function.__globals__, names_in(function.__code__)
    found = list(_in_namespace(namespace, names.globals))
    yield from found
    held = [value for cell in function.__closure__ or () for value in cell_contents(cell)]
    imported = [sys.modules.get(name) for name in imports_of(function)]
    waiting, seen = [*(reference.value for reference in found), *held, *imported], set()
    while waiting:
        module = waiting.pop()
        if type(module) is not ModuleType or module in seen:
            continue
        seen.add(module)
        if origins.is_users(vars(module)):
            found = list(_in_namespace(vars(module), names.words))
            yield from found
            waiting += [reference.value for reference in found]
        elif vars(module).get("__file__") is None:  # A folder without __init__.py, for one.
            waiting += submodules_of(module, names.words)


def submodules_of(module: ModuleType, words: tuple[str, ...]) -> Iterator[ModuleType]:
    """Yield the submodules that code with these words may reach, which runners must import too."""
    if "__path__" in vars(module):
        for word in words:
            if submodule := sys.modules.get(f"{module.__name__}.{word}"):
                yield submodule
                yield from submodules_of(submodule, words)


def attributes_of(cls: type) -> Iterator[Reference]:
    """Yield a class's public plain data, if runners find the class by name and so miss changes."""
    namespace = origins.namespace_of_class(cls)
    if not origins.is_users(namespace) or origins.travels(namespace) or issubclass(cls, enum.Enum):
        return
    is_main = cls.__module__ == "__main__"
    if reducers.is_in_script(cls) if is_main else reducers.has_own_name(cls):
        for name, value in list(vars(cls).items()):
            if name[0] != "_" and not callable(value) and is_plain(value):
                path = f"{cls.__qualname__}.{name}"
                yield Reference(GlobalName(origins.Origin(cls.__module__), path), namespace, value)


def own_name_of(cls: type) -> Reference | None:
    """Return the global that holds a class which travels by value, if there is one."""
    namespace, path = origins.namespace_of_class(cls), cls.__qualname__
    if namespace.get(path) is cls and origins.is_users(namespace) and origins.travels(namespace):
        return Reference(GlobalName(origins.origin_of(namespace), path), namespace, cls)
    return None


def name_of_cached(definition: Any) -> GlobalName | None:
    """Return the name of a user's function under `functools.cache`, or None for anything else."""
    if type(definition) is reducers.CACHED_FUNCTION:
        namespace = getattr(innermost(definition), "__globals__", {})
        if origins.is_users(namespace):
            return GlobalName(origins.origin_of(namespace), vars(definition)["__qualname__"])
    return None


def code_in(definition: Any) -> Iterator[Any]:
    """Yield the functions and classes in a definition, which a pickle by name would not visit."""
    if isinstance(definition, type):
        if not origins.is_users(origins.namespace_of_class(definition)):
            return
        held = [*definition.__bases__, *vars(definition).values()]
    elif isinstance(definition, FunctionType):
        held = [value for cell in definition.__closure__ or () for value in cell_contents(cell)]
        held += [*(definition.__defaults__ or ()), *(definition.__kwdefaults__ or {}).values()]
        held += [wrapped_by(definition), *vars(definition).get("registry", {}).values()]
    else:
        held = [wrapped_by(definition)]
    while held:
        value = held.pop()
        if isinstance(value, FunctionType | type) or wrapped_by(value) is not None:
            yield value
        elif isinstance(value, MethodType | functools.partial):
            held.append(value.__func__ if isinstance(value, MethodType) else value.func)
        elif methods := [method for method in methods_in(value) if method is not value]:
            held += methods
        elif origins.is_users(origins.namespace_of_class(type(value))):
            yield type(value)


def _in_namespace(namespace: Namespace, names: tuple[str, ...]) -> Iterator[Reference]:
    if present := [name for name in names if name in namespace and name not in _EVERY_MODULE_HAS]:
        origin = origins.origin_of(namespace)
        for name in present:
            if not name.startswith("__") or origins.travels(namespace):
                yield Reference(GlobalName(origin, name), namespace, namespace.get(name))
