"""Hooks `charm.start`, whether charm4py is imported before this package or after it."""

import functools
import importlib
import sys
import time
from collections.abc import Sequence
from types import FrameType, ModuleType
from typing import Any

from ..base.program import rerun, script
from ..base.program.interpreter import after_import


def install() -> None:
    # Importing it here would load Charm++ into the command line too.
    after_import("charm4py", _hook_start)


def _hook_start(charm4py: ModuleType) -> None:
    charm: Any = getattr(charm4py, "charm", None)
    if charm is None or charm.started:
        return
    stock = charm.start

    @functools.wraps(stock)
    def start(
        entry: object = None, classes: Sequence[type] = (), modules: Sequence[str] = (), **more: Any
    ) -> None:
        if _is_multiprocessing_child():
            return
        if script.instead_of_start:
            for name in modules:
                importlib.import_module(name)
            script.instead_of_start()
        if not charm.started:
            from . import plugin

            rerun.exit_if_rerun()
            rerun.mark_pe()
            plugin.install()
        stock(entry, classes, modules, **more)

    charm.start = start
    if script.in_task_process() or _is_multiprocessing_child():
        _disarm(charm)


def _is_multiprocessing_child() -> bool:
    """A child that a task spawns imports the script again, and may meet an unguarded start."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "__mp_main__":
        frame = frame.f_back
    return frame is not None


def _disarm(charm: Any) -> None:
    """Charm++ is not running in this process, and calling into it would crash."""
    charm.started = True  # Or it complains at exit.
    charm.lib = script.OnlyInPes("Charm4py")
    charm.pool = script.OnlyInPes("The pool")
    charm.thisProxy = charm.threadMgr = script.OnlyInPes("Charm4py")
    charm.sleep = time.sleep
    charm._myPe, charm._numPes = script.position
