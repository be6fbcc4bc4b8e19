"""Running a program as Python would, and acting when it imports a module.

Only the standard library is used: a PE's bootstrap loads this file without the package.
"""

import builtins
import importlib.util
import linecache
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any


def run_as_main(path: str, source: bytes, module: str | None = None) -> None:
    """Run `source` as `python path` would, or as `python -m module` would."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    if module:
        main.__package__ = module.rpartition(".")[0]
        if spec := importlib.util.find_spec(module):
            vars(main).update(__spec__=spec, __cached__=spec.cached, __loader__=spec.loader)
    code = compile(source, path, "exec", dont_inherit=True)
    # Tracebacks then quote the lines that run, even if the file is edited meanwhile.
    lines = [f"{line}\n" for line in importlib.util.decode_source(source).split("\n")]
    linecache.cache[path] = len(source), None, lines, path
    exec(code, vars(main))


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with a module once something else has imported it, or now if it has."""
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _ImportHook(name, action))


class _ImportHook:
    """A finder that leaves the search to the others, and acts once one module has been run."""

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
