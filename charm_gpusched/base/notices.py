"""The pool's own lines in the program's output."""

import contextlib
import sys


def write(text: str, is_error: bool) -> None:
    """To whatever the program has made its standard output or error."""
    if stream := sys.stderr if is_error else sys.stdout:
        with contextlib.suppress(OSError, ValueError):  # The program may have closed it.
            stream.write(text)
            stream.flush()


def notice(text: str) -> str:
    return f"charm_gpusched: {text}\n"


def say(text: str) -> None:
    write(notice(text), is_error=True)
