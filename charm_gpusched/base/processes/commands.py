"""Command lines for the package's own processes."""

import os
import sys
from collections.abc import Sequence

_SET_PARENT_DEATH_SIGNAL = (
    "import ctypes, os, sys; PR_SET_PDEATHSIG, SIGKILL = 1, ctypes.c_ulong(9); "
    "ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, SIGKILL); "
    "os.getppid() == int(sys.argv[1]) and os.execv(sys.argv[2], sys.argv[2:])"
)


def running_code(code: str, python: str = sys.executable) -> list[str]:
    """Return a command like `python -c code` that imports nothing from the working directory.

    A user's `random.py` there would replace the standard one. `-I` would also drop PYTHONPATH,
    and `-P` needs Python 3.11.
    """
    return [python, "-c", f"import sys; sys.path[:] = filter(None, sys.path); {code}"]


def running_main(module: str, python: str = sys.executable) -> list[str]:
    """Return such a command that calls a module's `main()`, and exits with what that returns."""
    return running_code(f"from {module} import main; sys.exit(main())", python)


def dying_with_us(command: Sequence[str]) -> list[str]:
    """Wrap a command so that the kernel kills it when the thread that starts it ends.

    The wrapper becomes the command, and so has its pid. `preexec_fn` could do the same, but may
    deadlock in a process with threads.
    """
    return [sys.executable, "-I", "-S", "-c", _SET_PARENT_DEATH_SIGNAL, str(os.getpid()), *command]
