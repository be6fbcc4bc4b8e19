"""The pool's own lines in the program's output."""

import contextlib
import sys


def say(text: str) -> None:
    # One write, so that lines from several threads do not mix.
    with contextlib.suppress(OSError, ValueError):  # The program may have closed the stream.
        print(f"charm_gpusched: {text}\n", end="", file=sys.stderr, flush=True)
