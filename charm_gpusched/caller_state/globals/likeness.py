"""Compares values that cannot be pickled, to tell whether a runner has made their like."""

import contextlib
import io
import os
from contextvars import ContextVar
from typing import Any

from ...base.errors import CheckpointError
from ...values.identity.fingerprint import Hasher


def likeness(value: object) -> bytes:
    """Return a digest in which a lock, a file or the like counts by its class, name and state."""
    return _LenientHasher().digest(value)


class _LenientHasher(Hasher):
    def _object(self, value: Any) -> bytes:
        try:
            return super()._object(value)
        except CheckpointError:
            name = getattr(value, "name", None)
            return self._record(
                "opaque", (name if isinstance(name, str) else None, visible_state(value))
            )


def visible_state(value: Any) -> object:
    """Return what an object that cannot be pickled shows of the state that a task would read."""
    if isinstance(value, ContextVar):
        return value.get(None)
    with contextlib.suppress(Exception):  # It is closed, or belongs to another thread.
        if isinstance(value, io.TextIOBase):  # Binary files are mostly read after a seek.
            return None if value.writable() else os.lseek(value.fileno(), 0, os.SEEK_CUR)
        if type(value).__module__ == "sqlite3":
            ((_, _, file), *_) = value.execute("PRAGMA database_list")
            return value.in_transaction, file or value.total_changes
    return None
