"""Running a program as Python would, and acting when it imports a module.

Only the standard library is used: a PE's bootstrap loads this file without the package.
"""

import builtins
import contextlib
import importlib.util
import linecache
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

TEXT = "_charm_gpusched_text"
"""The attribute in which a module's loader keeps its text. A reload makes a new loader."""


def run_as_main(path: str, source: bytes, module: str | None = None) -> None:
    """Run `source` as `python path` would, or as `python -m module` would."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    if module:
        main.__package__ = module.rpartition(".")[0]
        if spec := importlib.util.find_spec(module):
            vars(main).update(__spec__=spec, __cached__=spec.cached, __loader__=spec.loader)
    setattr(main.__loader__, TEXT, source)
    code = compile(source, path, "exec", dont_inherit=True)
    quote(path, source)
    exec(code, vars(main))


def quote(path: str, source: bytes) -> None:
    """Have tracebacks and `inspect` show these lines for a file, whatever becomes of it."""
    with contextlib.suppress(SyntaxError, UnicodeError):  # Compiling it says what is wrong.
        lines = [f"{line}\n" for line in importlib.util.decode_source(source).split("\n")]
        linecache.cache[path] = len(source), None, lines, path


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
