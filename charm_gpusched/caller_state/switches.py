"""The settings of libraries that travel with a call, mostly as they silently change numbers."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..base.program.interpreter import after_import


class _Switch(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


_SWITCHES = {
    "torch": _Switch(
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "jax": _Switch(
        lambda jax: bool(jax.config.jax_enable_x64),
        lambda jax, is_on: jax.config.update("jax_enable_x64", is_on),
    ),
    # Without the caller's key, a Manager refuses the proxies that it has given out.
    "multiprocessing.managers": _Switch(
        lambda managers: bytes(managers.process.current_process().authkey),
        lambda managers, key: setattr(managers.process.current_process(), "authkey", key),
    ),
}
DEFAULTS = {"torch": "float32", "jax": False}


def read() -> dict[str, Any]:
    """Those of the libraries that are imported."""
    found = {}
    for library, switch in _SWITCHES.items():
        if library in sys.modules:
            with contextlib.suppress(AttributeError):  # It is only half imported.
                found[library] = switch.read(sys.modules[library])
    return found


def write(values: dict[str, Any]) -> None:
    for library, value in values.items():
        _SWITCHES[library].write(sys.modules[library], value)


class RunnerSwitches:
    """It imports no library: one that a task imports later is set then."""

    def __init__(self) -> None:
        self._wanted: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        """What a switch was before it was set."""
        self._awaited: set[str] = set()

    def follow(self, wanted: dict[str, Any]) -> None:
        before, self._wanted = self._wanted, wanted
        for library in _SWITCHES:
            if wanted.get(library) == before.get(library):
                continue
            if library in sys.modules:
                self._set(sys.modules[library])
            elif library not in self._awaited:
                self._awaited.add(library)
                after_import(library, self._set)

    def _set(self, module: Any) -> None:
        library = module.__name__
        own = self._own.setdefault(library, _SWITCHES[library].read(module))
        _SWITCHES[library].write(module, self._wanted.get(library, own))
