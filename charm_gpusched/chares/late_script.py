"""Runs the script's top level in a light PE after all, when code of the user's turns up there.

An installed package may ask for `isolate=False` or use Charm4py's own pool, unseen at the start.
"""

import sys
from types import ModuleType
from typing import Any

from charm4py import charm
from greenlet import getcurrent, greenlet

from ..runner import gpu_binding, script
from ..runner.script import Script

_deferred: Script | None = None
_paused: list[greenlet] = []
"""The top level stays inside `charm.start`, so what it holds open there stays open."""


def defer(users_script: Script | None) -> None:
    global _deferred
    _deferred = users_script
    main = sys.modules["__main__"] = ModuleType("__main__")
    if users_script:
        vars(main)["__getattr__"] = _look_up


def run_if_deferred() -> None:
    global _deferred
    if (users_script := _deferred) is None:
        return
    _deferred = None
    stand_in, start, waiting = sys.modules["__main__"], charm.start, getcurrent()
    charm.start = lambda *_, **__: waiting.switch()
    _paused.append(top_level := greenlet(users_script.run))
    try:
        with gpu_binding.kept(lambda _: None):
            top_level.switch()
    except BaseException:
        _deferred, sys.modules["__main__"] = users_script, stand_in
        raise
    finally:
        charm.start = start
    script.note_start(users_script)
    updated = {name: value for name, value in vars(stand_in).items() if not name.startswith("__")}
    vars(sys.modules["__main__"]).update(updated)  # By `updateGlobals`.


def _look_up(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    run_if_deferred()
    return getattr(sys.modules["__main__"], name)
