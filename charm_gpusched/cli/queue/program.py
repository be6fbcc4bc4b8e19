"""The task that runs one command of the queue, with the words, directory and variables of `add`."""

import os

from ...base.processes.environment import may_travel
from ..exec import shell
from .store import INSIDE_QUEUE


def queued(
    _label: str, words: list[str], directory: str, changes: dict[str, str | None], umask: int
) -> None:
    """Run the words as they are. `changes` is how their variables differ from the server's."""
    variables: dict[str, str | None] = {**os.environ, INSIDE_QUEUE: "1"}
    if changes.get("OMP_NUM_THREADS"):  # The pool's other counts would override the user's.
        variables |= {name: None for name in variables if name.endswith("_NUM_THREADS")}
    variables |= {name: value for name, value in changes.items() if may_travel(name)}
    kept = {name: value for name, value in variables.items() if value is not None}
    shell.run(words, directory, {"PYTHONUNBUFFERED": "1", **kept}, umask=umask)
