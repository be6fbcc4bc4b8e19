"""The task that runs one command of the queue, with the words, directory and variables of `add`."""

import os

from ...base.processes.environment import may_travel
from ..exec import shell
from .store import INSIDE_QUEUE


def command(
    _label: str, words: list[str], directory: str, changes: dict[str, str | None], umask: int
) -> None:
    """Run the words as they are. `changes` is how their variables differ from the server's."""
    variables: dict[str, str | None] = {**os.environ, INSIDE_QUEUE: "1"}
    if changes.get("OMP_NUM_THREADS"):  # The pool's other counts would override the user's.
        variables |= {name: None for name in variables if name.endswith("_NUM_THREADS")}
    variables |= {name: value for name, value in changes.items() if may_travel(name)}
    kept = {name: value for name, value in variables.items() if value is not None}
    try:
        shell.run(words, directory, {"PYTHONUNBUFFERED": "1", **kept}, umask=umask)
    except OSError as error:
        # The kernel blames a script itself if it does not find the script's interpreter.
        if error.filename == words[0] and os.path.isfile(os.path.join(directory, words[0])):
            raise OSError(
                f"{words[0]} cannot be started. A script must be executable, have Unix line ends, "
                "and begin with a line that names its interpreter, such as #!/bin/bash."
            ) from error
        raise
