"""The user's script: remembered by each PE, and run again by each runner up to `charm.start`."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from ..errors import ConfigError
from ..processes import environment
from . import sources
from .interpreter import run_as_main
from .launch_info import launch_info

_FIRST_DIRECTORY = environment.directory() or ""
_FIRST_ARGUMENT = sys.argv[0] if sys.argv else ""

true_name = ""
"""The script's `sys.argv[0]`, if another program on the command line has started it."""

top_level: dict[str, Any] | None = None
"""The script's globals as they were at `charm.start`. Every PE and runner has these names."""

modules_at_start: frozenset[str] = frozenset()
"""The names of the modules that the top level had imported by then."""

at_start: list[Callable[["Script"], None]] = []
"""Functions that every PE calls at `charm.start`."""

position = -1, -1
"""In a runner, the PE of its worker and the number of PEs."""

instead_of_start: Callable[[], NoReturn] | None = None
"""In a runner, what `charm.start` does."""


@dataclass(frozen=True)
class Script:
    """The program's main file, with all that is needed to run it again in the same way."""

    path: str
    source: bytes
    """The file's text, so that editing it in mid-run does not change what runners execute."""
    module: str | None
    """The module's name, if it was started with `python -m`."""
    argv: list[str]
    directory: str
    code: sources.Code
    """The modules that the top level has imported."""

    def run(self) -> None:
        try:
            os.chdir(self.directory)
        except OSError as error:
            raise ConfigError(
                "Each new runner runs it in the directory where the program started, "
                f"{self.directory}: {error.strerror}. If that was deleted, create it again."
            ) from None
        sys.argv = list(self.argv)
        sources.serve(self.code)
        run_as_main(self.path, self.source, self.module)


def in_task_process() -> bool:
    return instead_of_start is not None


class OnlyInPes:
    """Stands in for something that a runner does not have, and says so when it is used."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    def refuse(self) -> NoReturn:
        way_on = (
            "Return from the task, and make the further calls in the caller."
            if top_level is None
            else "Mark the task's function with charm4py's @coro, and it runs in the worker PE, "
            "where it can."
        )
        raise ConfigError(f"{self._what} cannot be used from a task's runner process. {way_on}")


def remember() -> Script | None:
    """Record the script at `charm.start`. Return None if the program has no file."""
    from . import pinning, repeats  # Most processes start sooner without them.

    main = sys.modules["__main__"]
    path = os.path.join(_FIRST_DIRECTORY, getattr(main, "__file__", None) or "")
    if not (source := pinning.source_of("__main__")):
        return None
    module = getattr(main.__spec__, "name", None)
    argv, code = _true_argv(path), pinning.loaded_code()
    argv[0] = true_name or argv[0]
    script = Script(path, source.text, module, argv, _FIRST_DIRECTORY, code)
    pinning.note_start(code)
    repeats.append_to_open_texts()
    mark_top_level()
    for action in at_start:
        action(script)
    return script


def mark_top_level() -> None:
    """Record the script's globals and the imported modules as they are now."""
    global top_level, modules_at_start
    modules_at_start = frozenset(sys.modules)
    top_level = dict(vars(sys.modules["__main__"]))


def _true_argv(main_file: str) -> list[str]:
    """Return the arguments as given. The top level may have consumed some, and will do so again."""
    if launched := launch_info().argv:
        return [main_file, *launched[2:]] if launched[0] == "-m" else list(launched)
    given = sys.orig_argv
    if _FIRST_ARGUMENT in given[1:]:
        return given[given.index(_FIRST_ARGUMENT, 1) :]
    return [sys.argv[0], *given[given.index("-m") + 2 :]] if "-m" in given else list(sys.argv)
