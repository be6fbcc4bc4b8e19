"""Tells where a function or class was defined, and so whether a runner can find it by name.

A namespace is the dictionary of a module's globals. One that runners cannot import, such as a
notebook's, *travels*: each runner makes an empty one, and the definitions come by value.
"""

import builtins
import sys
from types import ModuleType
from typing import Any, NamedTuple

from ..base.program import script, sources
from ..base.program.user_code import is_users_file

Namespace = dict[str, Any]

_WRITTEN_IN_PYTHON = 1 << 9
"""The flag of a class that was made at run time."""
_travellers: dict["Origin", Namespace] = {}
_made_here: dict["Origin", ModuleType] = {}


class Origin(NamedTuple):
    """Names a namespace in any process."""

    module: str
    file: str = ""
    """The file, only for a module that travels, as two of those may have one name."""


def is_users(namespace: Namespace) -> bool:
    """Return whether the namespace is the script's, or that of one of the user's files."""
    if namespace.get("__name__") == "__main__":
        return script.top_level is None or namespace is vars(sys.modules["__main__"])
    file = namespace.get("__file__")
    return isinstance(file, str) and "__name__" in namespace and is_users_file(file)


def is_users_class(cls: type) -> bool:
    """Return whether the class is from one of the user's files, or from no module at all."""
    if cls.__module__ not in sys.modules:
        return bool(cls.__flags__ & _WRITTEN_IN_PYTHON)
    return is_users(namespace_of_class(cls))


def namespace_of_class(cls: type) -> Namespace:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def travels(namespace: Namespace) -> bool:
    """Return True if runners cannot import this namespace, which must be one of the user's."""
    name = namespace["__name__"]
    if name == "__main__":
        return script.top_level is None
    return not sources.is_pinned(namespace)


def origin_of(namespace: Namespace) -> Origin:
    name = namespace["__name__"]
    if name == "__main__" or not travels(namespace):
        return Origin(name)
    origin = Origin(name, namespace["__file__"])
    _travellers[origin] = namespace  # For definitions that come back in results.
    return origin


def namespace_at(origin: Origin) -> Namespace:
    return _travellers[origin] if origin in _travellers else vars(module_at(origin))


def module_at(origin: Origin) -> ModuleType:
    """Import the module or, for one that travels, return this process's stand-in."""
    if not origin.file:
        __import__(origin.module)
        return sys.modules[origin.module]
    if origin not in _made_here:
        loaded = sys.modules.get(origin.module)
        is_same = getattr(loaded, "__file__", None) == origin.file
        if loaded and is_same and not script.in_task_process():
            return loaded
        _made_here[origin] = module = ModuleType(origin.module)
        vars(module).update(__file__=origin.file, __builtins__=builtins)
    return _made_here[origin]
