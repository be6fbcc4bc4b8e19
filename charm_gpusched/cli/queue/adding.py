"""Adds a command to the queue, and starts, resumes and stops the queue's server."""

import json
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from typing import Any

from ...base import files
from ...base.errors import ConfigError, ControlError
from ...base.processes import commands
from ...base.program import launch_info
from ...base.text import counted, first_few, printable
from ..exec.refusals import fault_of
from ..exec.syntax import GPU_LIST
from ..hosts import tell
from .store import INSIDE_QUEUE, QueuedCommand, QueueStore, number_in, queue_folder

_PATIENCE_SECONDS = 60
_MOST_WAITED_BEHIND = 100
_MOST_NAMED = 5
_GPU_CHOICES = GPU_LIST, "CHARM_GPUSCHED_DEVICES", "CHARM_GPUSCHED_EXCLUDE_DEVICES"


def add(words: list[str], priority: int, after: Sequence[str], options: dict[str, Any]) -> str:
    """Store a command, and return its id once the server has taken it."""
    label = printable(shlex.join(words))
    if fault := fault_of(shlex.join(words), {}):
        raise ConfigError(f"{label} {fault}")
    if not after and not shutil.which(words[0]):
        if os.path.isfile(words[0]):
            raise ConfigError(
                f"{words[0]!r} is a file, but no program. Put `python` or `bash` before it, or "
                "make it executable and give its path, as in ./run.sh."
            )
        raise ConfigError(
            f"There is no program {words[0]!r} that can be run. No shell reads the words, so for "
            "a pipe, a redirection or NAME=value, write: add -- bash -c '...'"
        )
    if None in (earlier := list(map(number_in, after))):
        raise ConfigError("--after takes an id that `add` has printed, such as q7.")
    os.umask(umask := os.umask(0o077))
    launch = {"words": words, "directory": files.working_directory(), "umask": umask}
    launch |= {"variables": dict(os.environ), **options}
    store = QueueStore(queue_folder())
    with store.transaction():
        earlier_numbers = " ".join(str(store.get(n or 0).number) for n in earlier)
        _ensure_server(store)
        number = store.execute(
            "INSERT INTO commands (state, priority, after, label, launch) VALUES (?, ?, ?, ?, ?)",
            ["new", priority, earlier_numbers, label, json.dumps(launch)],
        ).lastrowid
        assert number is not None
        say_what_is_stranded(store)
        # After a large `queue --resume`, it would take long until the server comes to this one.
        if store.select("state = 'new' LIMIT 1 OFFSET ?", _MOST_WAITED_BEHIND):
            return store.get(number).id
    return _once_taken(store, number).id


def resume(store: QueueStore) -> str:
    with store.transaction():
        if not (stranded := store.select("state = 'stranded' ORDER BY priority DESC, number")):
            return "No command is stranded."
        _ensure_server(store)
        store.execute(
            "UPDATE commands SET state = 'new', task = NULL, reason = NULL WHERE state = 'stranded'"
        )
    _once_taken(store, stranded[0].number)
    return f"Resumed {counted(len(stranded), 'command')}."


def stop(store: QueueStore) -> str:
    with store.transaction():
        if not store.has_server():
            return "The queue is not running."
        store.execute("UPDATE server SET must_stop = 1")
    # A server that another `add` starts meanwhile resets the flag.
    is_asked = "SELECT 1 FROM server WHERE must_stop"
    store.wait_for(lambda: not (store.has_server() and store.execute(is_asked).fetchone()))
    with store.transaction():
        say_what_is_stranded(store)
    return "The queue has stopped."


def say_what_is_stranded(store: QueueStore) -> None:
    if stranded := store.select("state = 'stranded' ORDER BY number"):
        named = "\n  ".join(first_few((f"{c.id} {c.label}" for c in stranded), _MOST_NAMED))
        tell(
            f"The queue stopped with {counted(len(stranded), 'command')} unfinished. "
            f"`charm-gpusched queue --resume` takes that up again.\n  {named}"
        )


def _ensure_server(store: QueueStore) -> None:
    """Start the server if there is none, or check that it uses the GPUs that this shell would."""
    choice = shlex.join(f"{name}={os.environ[name]}" for name in _GPU_CHOICES if name in os.environ)
    if claim := store.claim_server():
        store.execute(
            "UPDATE server SET run = NULL, gpus = ?, must_stop = 0, "
            "last_before = (SELECT ifnull(max(number), 0) FROM commands)",
            [printable(choice)],
        )
        # The pool would take these for the user's choice for all commands, or for all hosts.
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.endswith("_NUM_THREADS") and name != launch_info.VARIABLE
        }
        files.remove(store.log)
        with claim, files.create(store.log) as log:
            subprocess.Popen(
                [*commands.running_main("charm_gpusched.cli.queue.server"), str(claim.fileno())],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=[claim.fileno()],
                start_new_session=True,
            )
    (chosen,) = store.execute("SELECT gpus FROM server").fetchone()
    if chosen != printable(choice) and INSIDE_QUEUE not in os.environ:
        raise ConfigError(
            f"The queue chooses each command's GPUs. It was started with {chosen or 'all GPUs'}, "
            f"and this shell has {printable(choice) or 'all GPUs'}. Set the same here, or end the "
            "queue with `charm-gpusched queue --stop`."
        )


def _once_taken(store: QueueStore, number: int) -> QueuedCommand:
    """Wait until the server has seen a command, and raise if it will not run it."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    store.wait_for(lambda: store.get(number).state != "new" or time.monotonic() > deadline)
    with store.transaction():
        command = store.get(number)
        if command.state == "stranded":
            said = printable(store.log.read_text(errors="replace").strip()[-2000:])
            raise ControlError(
                f"The queue has stopped, and keeps {command.id} for `charm-gpusched queue "
                f"--resume`. {said}"
            )
    if command.reason and not command.task and command.state != "new":
        raise ControlError(f"{command.id} will not run: {command.reason}")
    return command
