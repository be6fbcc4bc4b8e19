"""A PE's first code. It runs the user's script as `python script args` would, except that:

- Charm++ does not see the user's arguments, of which it would take any that start with `+`.
- Signals reach the script's handlers, and fatal ones without a handler print no C frames.
- The starter is told when the PE has connected to charmrun.

It runs by path, and imports neither charm4py nor this package. That is left to the script, which
may have variables such as OMP_NUM_THREADS to set first.
"""

import functools
import importlib.util
import json
import os
import runpy
import signal
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from charm_gpusched.base.program import interpreter
else:
    _spec = importlib.util.spec_from_file_location(
        "interpreter", os.path.normpath(f"{__file__}/../../../base/program/interpreter.py")
    )
    interpreter = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(interpreter)

_ARGV = "_CHARM_GPUSCHED_ARGV"
"""What would follow `python` on a command line, as a JSON list."""
_CHARM_ARGS = "_CHARM_GPUSCHED_CHARM_ARGS"
"""The launcher's options for Charm++, as a JSON list."""


def adapt_charm4py(connected_pipe: int, users_arguments: set[str], module: Any) -> None:
    """Charm++ reads sys.argv in `start`, and calls the other two once it is connected."""
    Charm = module.Charm
    start, register, build = Charm.start, Charm.registerMainModule, Charm.buildMainchare
    whole_argv: list[str] = []

    def start_without_arguments(*args: Any, **kwargs: Any) -> None:
        whole_argv[:] = sys.argv
        added = [word for word in sys.argv[1:] if word not in users_arguments]
        from_launcher = json.loads(os.environ.get(_CHARM_ARGS) or "[]")
        sys.argv = [sys.executable, *added, *from_launcher, "++quiet"]
        start(*args, **kwargs)

    def register_and_restore(charm: Any) -> None:
        sys.argv = list(whole_argv)
        restore_signal_handlers()
        os.write(connected_pipe, b".")
        os.close(connected_pipe)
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


def run_script() -> None:
    path = os.path.abspath(sys.argv[0])
    _search_first(_folder_of(path))
    with open(path, "rb") as file:
        source = file.read()
    interpreter.run_as_main(path, source)


def run_module() -> None:
    name = sys.argv.pop(1)
    _search_first(os.getcwd())
    # As pdb does: runpy has no public way to find what `python -m` would run.
    private: Any = runpy
    try:
        name, spec, _ = private._get_module_details(name, private._Error)
    except private._Error as error:
        sys.exit(f"{sys.executable}: {error}")
    sys.argv[0] = spec.origin
    os.environ[_ARGV] = json.dumps([spec.origin, *json.loads(os.environ[_ARGV])[2:]])
    interpreter.run_as_main(spec.origin, spec.loader.get_data(spec.origin), name)


def import_numpy_without_threads() -> None:
    """Charm4py needs NumPy, whose OpenBLAS would start a thread for each core, and they spin."""
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        importlib.import_module("numpy")
        del os.environ["OPENBLAS_NUM_THREADS"]


def _folder_of(script: str) -> str:
    return os.path.dirname(os.path.realpath(script))


def _search_first(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def report_without_own_frames(error: Exception) -> None:
    own = [globals(), vars(interpreter), vars(runpy)]
    while (entry := error.__traceback__) and any(entry.tb_frame.f_globals is g for g in own):
        error.__traceback__ = entry.tb_next
    sys.excepthook(type(error), error, error.__traceback__)


if __name__ == "__main__":
    this_module = sys.modules["__main__"]  # Keeps it alive when the script takes its place.
    pipe = int(sys.argv[1])
    os.set_inheritable(pipe, False)
    sys.argv = json.loads(os.environ[_ARGV])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    adapt = functools.partial(adapt_charm4py, pipe, set(sys.argv[1:]))
    interpreter.after_import("charm4py.charm", adapt)
    run = run_module if sys.argv[0] == "-m" else run_script
    try:
        if sys.argv == ["-m", "charm_gpusched.charm.serve"]:
            import_numpy_without_threads()
        run()
    except Exception as error:
        report_without_own_frames(error)
        sys.exit(1)
