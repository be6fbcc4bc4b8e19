"""Unpickles saved results, wherever this package's code lived when they were saved."""

import io
import pickle
import sys
from typing import Any

from ..values import origins, reducers
from ..values.identity.own_code import PACKAGE, STORED_MODULES, is_own
from ..values.serialize import split

_REBUILDERS = {
    "Origin": origins.Origin,
    "module_at": origins.module_at,
    "rebuild_array": reducers.rebuild_array,
    "rebuild_as_is": reducers.rebuild_as_is,
    "rebuild_cached_function": reducers.rebuild_cached_function,
    "rebuild_callers_class": reducers.rebuild_callers_class,
    "rebuild_class_state": reducers.rebuild_class_state,
    "rebuild_exception": reducers.rebuild_exception,
    "rebuild_function": reducers.rebuild_function,
    "rebuild_function_state": reducers.rebuild_function_state,
    "rebuild_marker": reducers.rebuild_marker,
    "rebuild_registry": reducers.rebuild_registry,
}
"""What our pickler names in a result. These names, and their arguments, are part of format 1."""
_FORMER_MODULES = {f"{PACKAGE}.{module}" for module in STORED_MODULES.values()}


def unpack_saved(data: bytes) -> Any:
    # A result may hold a pickle of its own, which its class loads with the standard unpickler.
    # Only our public names can be in one of those, and the package itself has them all.
    for module in _FORMER_MODULES:
        sys.modules.setdefault(module, sys.modules[PACKAGE])
    stream, buffers = split(data)
    return _SavedResultUnpickler(io.BytesIO(stream), buffers=buffers).load()


class _SavedResultUnpickler(pickle.Unpickler):
    """Finds this package's functions and classes by their names alone, ignoring the module."""

    def find_class(self, module: str, name: str) -> Any:
        if is_own(module):
            if name in _REBUILDERS:
                return _REBUILDERS[name]
            if hasattr(sys.modules[PACKAGE], name):
                module = PACKAGE
        return super().find_class(module, name)
