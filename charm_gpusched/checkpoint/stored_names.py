"""Unpickles saved results, wherever this package's code lived when they were saved."""

import io
import pickle
import sys
from typing import Any

from ..values import origins, reducers, tensors
from ..values.identity.own_code import PACKAGE, is_own
from ..values.serialize import split

_HOMES = sys.modules[PACKAGE], reducers, origins, tensors
"""The modules that are searched for any class or function of ours that a saved result names."""
_FORMER_MODULES = "core.errors", "core.resources", "runner.context", "runner.reports"
"""The modules, now gone, in which releases have defined our public classes."""


def unpack_saved(data: bytes) -> Any:
    # A result may hold a pickle of its own, which its class loads with the standard unpickler.
    # Only our public names can be in one of those, and the package itself has them all.
    for module in _FORMER_MODULES:
        sys.modules.setdefault(f"{PACKAGE}.{module}", sys.modules[PACKAGE])
    stream, buffers = split(data)
    return _SavedResultUnpickler(io.BytesIO(stream), buffers=buffers).load()


class _SavedResultUnpickler(pickle.Unpickler):
    """Finds this package's functions and classes by their names alone, ignoring the module."""

    def find_class(self, module: str, name: str) -> Any:
        if is_own(module):
            module = next((home.__name__ for home in _HOMES if hasattr(home, name)), module)
        return super().find_class(module, name)
