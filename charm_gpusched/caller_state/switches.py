"""Carries the global settings of libraries to tasks, above all those that change numbers."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..base.program.interpreter import after_import


class _Switch(NamedTuple):
    """Reads and writes one setting, given the library's module."""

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
    """Return the setting of each library that is imported."""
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
    """Applies the caller's settings in a runner: at once, or when a task imports the library."""

    def __init__(self) -> None:
        self._wanted: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        """The runner's own settings, from before the caller's were applied."""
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
