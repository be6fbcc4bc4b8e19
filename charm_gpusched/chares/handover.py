"""What a host's first PE, having run the script's top level, tells the light PEs there."""

import os
import pickle
import signal
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import charm4py

from ..core.caller import Caller
from ..hardware.cores import allowed_cores
from ..runner import environment
from ..runner.script import Script

_LIBRARIES = "charm4py", "charm_gpusched"


class Handover(NamedTuple):
    """All that a light PE would have got from running the top level itself."""

    script: Script | None
    caller: Caller | None
    variables: dict[str, str]
    directory: str | None
    path: list[str]
    argv: list[str]
    cores: frozenset[int]


def leave(script: Script | None, caller: Caller | None) -> None:
    """Call at `charm.start`. Light PEs that find nothing run the script after all."""
    file = getattr(charm4py.charm, "handover_file", None)  # From launch/programs/bootstrap.py.
    if file is not None and (caller or (script and not _needs_every_pe())):
        place = environment.directory(), sys.path, sys.argv, allowed_cores()
        with open(file, "wb", closefd=False) as stream:
            pickle.dump(Handover(script, caller, dict(os.environ), *place), stream)


def find(file: int) -> Handover | None:
    data = os.pread(file, os.fstat(file).st_size, 0)
    return pickle.loads(data) if data else None


def _needs_every_pe() -> bool:
    """The launcher has read the user's own files. Installed packages show only now."""
    from ..launch.form import parse
    from ..launch.script_needs import needs_every_pe

    has_handler = any(callable(signal.getsignal(number)) for number in signal.valid_signals())
    return (
        has_handler
        or any(not _is_library(kind.__module__) for kind in _subclasses(charm4py.Chare))
        or any(needs_every_pe(parse(path)) for path in _files_that_use_charm4py())
    )


def _subclasses(base: type) -> Iterator[type]:
    kinds: list[type] = base.__subclasses__()
    for kind in kinds:
        yield kind
        yield from _subclasses(kind)


def _files_that_use_charm4py() -> Iterator[str]:
    parts = charm4py, charm4py.charm, charm4py.coro, charm4py.Group, charm4py.Array
    wanted = set(map(id, parts))
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and not _is_library(name):
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            if names.get("__file__") and not wanted.isdisjoint(map(id, list(names.values()))):
                yield names["__file__"]


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES
