"""Waits for a command of the queue, a task of any run, or all of them, and gives an exit status."""

import time

from ...base.errors import ControlError
from ...base.text import counted, printable
from ...runs.records.record import StoredRun
from ...runs.records.trials import read_trials
from ...scheduler.task_names import matching, only_match, parse_id
from ..hosts import tell
from .adding import say_what_is_stranded
from .store import ACTIVE, QueuedCommand, QueueStore

_PAUSE_SECONDS = 0.1


def wait_for_command(store: QueueStore, number: int) -> int:
    def ended() -> QueuedCommand | None:
        command = store.get(number)
        _require_way_on(store, command)
        return None if command.state in ACTIVE else command

    command = store.wait_for(ended, _PAUSE_SECONDS)
    if command.state == "done":
        return 0
    tell(printable(f"{command.id}: {command.reason}"))
    return command.exit_status or 1


def wait_for_queue(store: QueueStore) -> int:
    """Wait until no command can run any more. Those since the server's start decide the status."""
    store.wait_for(lambda: not store.has_work(), _PAUSE_SECONDS)
    with store.transaction():
        say_what_is_stranded(store)
        recent = "number > (SELECT last_before FROM server) OR run = (SELECT run FROM server)"
        bad = store.select(f"state != 'done' AND (state = 'stranded' OR {recent})")
    if bad:
        tell(f"{counted(len(bad), 'command')} did not succeed, of which the last is {bad[-1].id}.")
    return 1 if bad else 0


def wait_for_run(run: StoredRun) -> int:
    while (status := run.status())["state"] == "running":
        time.sleep(_PAUSE_SECONDS)
    counts = status["tasks"]
    bad = sum(counts.get(name, 0) for name in ("failed", "cancelled", "queued", "running"))
    if bad or status["ending"] != "ended":
        tasks = f", and {counted(bad, 'task')} did not succeed" if bad else ""
        tell(printable(f"Run {run.id} is over{tasks}. {status['ending_reason']}".rstrip()))
        return 1
    return 0


def wait_for_task(run: StoredRun, name: str) -> int:
    while True:
        began, status = time.monotonic(), run.status()
        trials = read_trials(status, run.events())
        labels = ((task, trial.label) for task, trial in trials.items())
        name = str(parse_id(name) or only_match(name, matching(name, labels), "task"))
        trial = trials.get(name)
        if trial and trial.outcome in ("done", "restored"):
            return 0
        if trial and trial.outcome in ("failed", "cancelled"):
            tell(printable(f"Task {name}: {trial.error}"))
            return trial.exit_status
        if status["state"] != "running":
            raise ControlError(f"Run {run.id} is over, and has no end of a task {name} on record.")
        time.sleep(_PAUSE_SECONDS + 4 * (time.monotonic() - began))  # A long record takes time.


def _require_way_on(store: QueueStore, command: QueuedCommand) -> None:
    if command.state == "stranded" or (command.state == "held" and not store.has_work()):
        raise ControlError(
            f"{command.id} will not run until `charm-gpusched queue --resume` takes up what was "
            "unfinished when the queue stopped."
        )
