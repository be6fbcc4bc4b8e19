"""Hooks `charm.start`, whether charm4py is imported before this package or after it.

Every process that imports the package runs this, so all that loads Charm++ is imported late.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from types import FrameType, ModuleType
from typing import Any

from ..base.program import script
from ..base.program.interpreter import after_import


def install() -> None:
    after_import("charm4py", _hook_start)


def _hook_start(charm4py: ModuleType) -> None:
    if not hasattr(charm4py, "charm"):  # It was imported with CHARM_NOLOAD.
        return
    from .internals import hooks

    if not hooks.has_started():
        hooks.wrap("start", _start)
        if script.in_task_process() or _is_multiprocessing_child():
            hooks.disarm()


def _start(
    stock_start: Callable[..., None],
    entry: object = None,
    classes: Sequence[type] = (),
    modules: Sequence[str] = (),
    **more: Any,
) -> None:
    from .internals import hooks

    if script.instead_of_start:
        for name in modules:
            importlib.import_module(name)
        script.instead_of_start()
    if _is_multiprocessing_child():
        return
    if not hooks.has_started():
        from .internals.check import require_supported_charm4py

        require_supported_charm4py()  # Before the plugin's imports, which would fail less clearly.
        from . import plugin

        plugin.install()
    stock_start(entry, classes, modules, **more)


def _is_multiprocessing_child() -> bool:
    """Return True while a spawned child imports the script, whose start may be unguarded."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "__mp_main__":
        frame = frame.f_back
    return frame is not None
