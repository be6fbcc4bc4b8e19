"""Reads what a task is to see of its caller's process, apart from globals."""

import io
import logging
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle

from ...base.errors import SerializationError
from ...base.files import working_directory
from ...base.processes import environment
from ...base.program import script, sources
from ...base.program.pinning import CodePinner
from ...values.blobs import BlobId, Buffer
from ...values.serialize import SHARED_BYTES, Shared
from . import loguru_forwarding, table
from .log_forwarding import LoggerState, read_loggers

_at_start: table.Values = {}
"""The settings at `charm.start`, which runners get by running the script's top level."""
script.at_start.append(lambda _: _at_start.update(table.read(table.TRAVELLING)))


class Surroundings(NamedTuple):
    """The caller's state apart from globals."""

    settings: dict[str, bytes]
    """Each library's are pickled apart, so that a runner need not import it to read the others."""
    code: bytes | BlobId | None = None
    script: str = ""
    loggers: Sequence[LoggerState] = ()
    disabled_level: int = 0
    loguru_level: int | None = None


class PackedSurroundings(NamedTuple):
    """Pickled `Surroundings`, with what must go along."""

    data: bytes
    handles: tuple[Shared, ...]
    code_key: str
    """A key that changes when runners have imported code that the caller has since replaced."""


class SurroundingsReader:
    """Reads the caller's surroundings for each call. Make it as the pool starts."""

    def __init__(self, share: Callable[[Sequence[Buffer]], Shared]) -> None:
        self._share = share
        self.pinner = CodePinner()
        self._code: tuple[sources.Code | None, bytes | Shared] = None, b""
        self._latest: tuple[object, PackedSurroundings] | None = None
        # A runner starts with the variables that the pool started with, or those of a fresh login.
        start = _at_start["os"]["environ"] if _at_start else None
        self._earlier = [start] if start else [_inherited(), dict(os.environb)]

    def read(self) -> PackedSurroundings:
        values, latest = table.read(table.TRAVELLING), self._latest
        logs = read_loggers(), logging.root.manager.disable, loguru_forwarding.read_level()
        state = values, logs, self.pinner.signs()
        if latest is None or latest[0] != state:
            working_directory()  # It raises if that has been deleted.
            code = self._pin_code()
            file = "" if _at_start else getattr(sys.modules["__main__"], "__file__", None) or ""
            where, handles = (code, ()) if isinstance(code, bytes) else (code.blob.id, (code,))
            data = pickle.dumps(Surroundings(self._pickle_settings(values), where, file, *logs))
            key = str(self.pinner.version or "")
            self._latest = latest = state, PackedSurroundings(data, handles, key)
        return latest[1]

    def _pin_code(self) -> bytes | Shared:
        self.pinner.update()
        if (code := self.pinner.code) != self._code[0]:
            data = pickle.dumps(code, 5)
            self._code = code, data if len(data) < SHARED_BYTES else self._share([data])
        return self._code[1]

    def _pickle_settings(self, values: table.Values) -> dict[str, bytes]:
        """Leave out what may rightly differ between hosts, unless the caller has changed it."""
        sent = {library: dict(settings) for library, settings in values.items()}
        now = values["os"]["environ"]
        changed = {name for then in self._earlier for name, _ in then.items() ^ now.items()}
        names = [name for name in sorted(changed) if environment.may_travel(os.fsdecode(name))]
        sent["os"]["environ"] = {name: now.get(name) for name in names}
        sent["sys"]["path"] = list(map(str, sys.path))
        if _at_start:
            del sent["sys"]["argv"]
            for library, name in ("os", "getcwd()"), ("sys", "path"):
                if values[library][name] == _at_start[library][name]:
                    del sent[library][name]
        return {library: _pickled(library, settings) for library, settings in sent.items()}


class NamedCategory(type):
    """Stands in for a class of warnings whose module a runner has not imported, and need not."""

    def __subclasscheck__(cls, other: type) -> bool:
        return cls in other.__mro__

    def __eq__(cls, other: Any) -> bool:
        return isinstance(other, type) and _name_of(cls) == _name_of(other)

    def __hash__(cls) -> int:
        return hash(_name_of(cls))


def _name_of(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__name__


def _category(module: str, name: str) -> Any:
    stand_in = NamedCategory(name, (Warning,), {"__module__": module})
    return getattr(sys.modules.get(module), name, stand_in)


class _SettingsPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type) and issubclass(value, Warning):
            return _category, _name_of(value)
        return super().reducer_override(value)


def _pickled(library: str, settings: dict[str, Any]) -> bytes:
    try:
        _SettingsPickler(stream := io.BytesIO()).dump(settings)
    except Exception as error:
        raise SerializationError(
            f"One of {library}'s settings cannot be pickled: {error}. Set it in the initializer."
        ) from error
    return stream.getvalue()


def _inherited() -> dict[bytes, bytes]:
    """Return the variables with which this process began."""
    parts = [
        entry.partition(b"=") for entry in (sources.read("/proc/self/environ") or b"").split(b"\0")
    ]
    return {name: value for name, equals, value in parts if name and equals}
