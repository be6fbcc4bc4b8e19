"""Undoes what a task has changed in its process, so that later tasks do not inherit it.

What an import changes stays: a module is imported only once, and may rely on it from then on.
"""

import contextlib
import importlib
import os
import sys
import warnings
import weakref
from typing import Any

from . import table

# No public hook tells when an import has ended. This is the same in all supported Pythons.
_IMPORT_SYSTEM: Any = importlib._bootstrap
_find_and_load = _IMPORT_SYSTEM._find_and_load

_states: "weakref.WeakSet[ProcessState]" = weakref.WeakSet()
_output_copies: dict[tuple[int, int], int] = {}
"""Duplicates of standard output and error, by descriptor and inode, for putting those back."""


class ProcessState:
    """Remembers how the process is at this moment, and can put that back."""

    def __init__(self) -> None:
        self._settings = table.RememberedSettings(table.read())
        self._outputs = _copy_outputs()
        _states.add(self)
        watch_imports()

    def restore(self) -> str | None:
        """Undo all changes. Return the name of something that cannot be put back, if any."""
        # Setting these is much quicker than finding out whether they have changed.
        for descriptor, copy in self._outputs:
            os.dup2(copy, descriptor)
        return None if self._settings.is_current() else table.write(self._settings.values)


def watch_imports() -> None:
    _IMPORT_SYSTEM._find_and_load = _import_and_keep_changes


def _import_and_keep_changes(name: str, *arguments: Any) -> Any:
    """Import a module, and make what that changes a part of every remembered state."""
    if name in sys.modules:
        return _find_and_load(name, *arguments)
    before, outputs_before = table.read(), _output_inodes()
    _IMPORT_SYSTEM._find_and_load = _find_and_load  # The imports inside this one are part of it.
    # The caller may have imported the module before it made warnings errors.
    filters = before["warnings"]["filters"]
    warnings.filters = [each for each in filters if each[0] != "error"]
    try:
        return _find_and_load(name, *arguments)
    finally:
        watch_imports()
        added = [each for each in warnings.filters if each not in filters]
        table.write({"warnings": {"filters": added + filters}})
        after = table.read()
        for state in list(_states):
            kept = table.with_change(state._settings.values, before, after)
            state._settings = table.RememberedSettings(kept)
            if _output_inodes() != outputs_before:
                state._outputs = _copy_outputs()


def _output_inodes() -> dict[int, int]:
    """Return the inodes of standard output and error, by descriptor, for those that are open."""
    inodes = {}
    for descriptor in 1, 2:
        with contextlib.suppress(OSError):
            inodes[descriptor] = os.fstat(descriptor).st_ino
    return inodes


def _copy_outputs() -> list[tuple[int, int]]:
    """Return the descriptors of standard output and error, each with a lasting duplicate."""
    inodes = _output_inodes()
    for descriptor, inode in inodes.items():
        if (descriptor, inode) not in _output_copies:
            _output_copies[descriptor, inode] = os.dup(descriptor)
    return [(descriptor, _output_copies[descriptor, inode]) for descriptor, inode in inodes.items()]
