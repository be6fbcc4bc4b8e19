"""Writes the pool's own lines into the program's output."""

import contextlib
import sys


def write(text: str, is_error: bool) -> None:
    """Write to the program's current `sys.stdout` or `sys.stderr`, if it has one."""
    if stream := sys.stderr if is_error else sys.stdout:
        with contextlib.suppress(OSError, ValueError):  # The program may have closed it.
            stream.write(text)
            stream.flush()


def notice(text: str) -> str:
    """Format a line so that the user sees that it comes from the pool."""
    return f"charm_gpusched: {text}\n"


def say(text: str) -> None:
    """Show the user a notice on standard error."""
    write(notice(text), is_error=True)
