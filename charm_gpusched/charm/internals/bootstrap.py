"""A PE's first code. It runs the user's script as `python script args` would, except that:

- Charm++ does not see the user's arguments, of which it would take any that start with `+`.
- Signals reach the script's handlers, and fatal ones without a handler print no C frames.

It runs by path, and imports neither charm4py nor this package before the script does, which may
have variables such as OMP_NUM_THREADS to set first.
"""

import importlib.util
import json
import os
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

LAUNCH_INFO = json.loads(os.environ["_CHARM_GPUSCHED_LAUNCH"])  # See base/program/launch_info.py.


def adapt_charm4py(module: Any) -> None:
    """Hide the arguments while `charm.start` reads them, and restore them once it has connected."""
    stock_start = module.Charm.start

    def start(charm: Any, *args: Any, **kwargs: Any) -> None:
        from charm_gpusched.charm.internals import port_guard

        port_guard.install()  # Also for a program that does not import the package.
        whole_argv, register, build = sys.argv, charm.registerMainModule, charm.buildMainchare

        def restore_and_register() -> None:
            sys.argv = list(whole_argv)
            restore_signal_handlers()
            register()

        def build_with_arguments(pe: int, pointer: int, entry: int, _: Any) -> None:
            build(pe, pointer, entry, list(whole_argv))

        charm.registerMainModule, charm.buildMainchare = restore_and_register, build_with_arguments
        given = set(LAUNCH_INFO["argv"])
        added_by_script = [word for word in whole_argv[1:] if word not in given]
        sys.argv = [sys.executable, *added_by_script, *LAUNCH_INFO["charm_options"], "++quiet"]
        stock_start(charm, *args, **kwargs)

    module.Charm.start = start


def restore_signal_handlers() -> None:
    """Install the handlers that Python believes it has. Charm++ has put its own in their place."""
    for number in signal.SIGINT, signal.SIGQUIT, signal.SIGTERM:
        signal.signal(number, signal.getsignal(number))
    for number in signal.SIGUSR1, signal.SIGUSR2:  # Its handler for these does no harm.
        if callable(handler := signal.getsignal(number)):
            signal.signal(number, handler)


def run_script() -> None:
    path = os.path.abspath(sys.argv[0])
    search_first(os.path.dirname(os.path.realpath(path)))
    with open(path, "rb") as file:
        source = file.read()
    interpreter.run_as_main(path, source)


def run_module(name: str) -> None:
    if name.startswith("charm_gpusched."):
        import_numpy_without_threads()
    else:
        search_first(os.getcwd())
    spec: Any = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(name := f"{name}.__main__")
    if spec is None:
        sys.exit(f"{sys.executable}: No module named {name}")
    sys.argv[0] = spec.origin
    interpreter.run_as_main(spec.origin, spec.loader.get_data(spec.origin), name)


def import_numpy_without_threads() -> None:
    """Import NumPy for Charm4py. Its OpenBLAS would start a spinning thread for each core."""
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        importlib.import_module("numpy")
        del os.environ["OPENBLAS_NUM_THREADS"]


def search_first(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)


def report_without_own_frames(error: Exception) -> None:
    own = [globals(), vars(interpreter), vars(importlib.util)]
    while (entry := error.__traceback__) and any(entry.tb_frame.f_globals is g for g in own):
        error.__traceback__ = entry.tb_next
    sys.excepthook(type(error), error, error.__traceback__)


if __name__ == "__main__":
    this_module = sys.modules["__main__"]  # Keeps it alive when the script takes its place.
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # This file's folder.
    sys.argv = list(LAUNCH_INFO["argv"])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    interpreter.after_import("charm4py.charm", adapt_charm4py)
    try:
        if sys.argv[0] == "-m":
            run_module(sys.argv.pop(1))
        else:
            run_script()
    except Exception as error:
        report_without_own_frames(error)
        sys.exit(1)
