"""A PE's first code. It runs the user's script as `python script args` would, except that:

- Charm++ does not see the user's arguments, of which it would take any that start with `+`.
- Signals reach the script's handlers, and fatal ones without a handler print no C frames.
- The starter is told when the PE has connected to charmrun.

It runs by path, and leaves importing charm4py to the script, which may have variables such as
OMP_NUM_THREADS to set first.
"""

import builtins
import json
import os
import signal
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


class AdaptCharm4pyOnImport:
    def __init__(self, connected_pipe: int, users_arguments: Sequence[str]) -> None:
        self._connected_pipe = connected_pipe
        self._users_arguments = set(users_arguments)

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "charm4py.charm" else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            self._adapt(module)

        spec.loader.exec_module = execute_and_adapt
        return spec  # type: ignore[no-any-return]

    def _adapt(self, module: Any) -> None:
        """Charm++ reads sys.argv in `start`, and calls the other two once it is connected."""
        Charm = module.Charm
        start, register, build = Charm.start, Charm.registerMainModule, Charm.buildMainchare
        whole_argv: list[str] = []

        def start_without_arguments(*args: Any, **kwargs: Any) -> None:
            whole_argv[:] = sys.argv
            added = [word for word in sys.argv[1:] if word not in self._users_arguments]
            from_launcher = json.loads(os.environ.get("_CHARM_GPUSCHED_CHARM_ARGS") or "[]")
            sys.argv = [sys.executable, *added, *from_launcher, "++quiet"]
            start(*args, **kwargs)

        def register_and_restore(charm: Any) -> None:
            sys.argv = list(whole_argv)
            restore_signal_handlers()
            os.write(self._connected_pipe, b".")
            os.close(self._connected_pipe)
            register(charm)

        def build_with_arguments(charm: Any, pe: int, pointer: int, entry: int, _: Any) -> None:
            build(charm, pe, pointer, entry, list(whole_argv))

        Charm.start = start_without_arguments
        Charm.registerMainModule = register_and_restore
        Charm.buildMainchare = build_with_arguments


def restore_signal_handlers() -> None:
    """Charm++ has put its own in the place of those that Python believes it has."""
    for number in signal.SIGINT, signal.SIGQUIT, signal.SIGTERM:
        signal.signal(number, signal.getsignal(number))
    for number in signal.SIGUSR1, signal.SIGUSR2:  # Its handler for these does no harm.
        if callable(handler := signal.getsignal(number)):
            signal.signal(number, handler)


def run_as_main(path: str) -> None:
    module = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    try:
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        own_frame = error.__traceback__
        error.__traceback__ = own_frame.tb_next if own_frame else None
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


if __name__ == "__main__":
    this_module = sys.modules["__main__"]  # Keeps it alive when the script takes its place.
    pipe = int(sys.argv[1])
    os.set_inheritable(pipe, False)
    sys.argv = json.loads(os.environ["_CHARM_GPUSCHED_ARGV"])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.meta_path.insert(0, AdaptCharm4pyOnImport(pipe, sys.argv[1:]))
    run_as_main(os.path.abspath(sys.argv[0]))
