"""The pool's own lines in the program's output."""

import sys


def say(text: str) -> None:
    # One write, so that lines from several threads do not mix.
    print(f"charm_gpusched: {text}\n", end="", file=sys.stderr, flush=True)
