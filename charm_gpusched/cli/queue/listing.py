"""Lists the tasks of the queue or of any run: those that have ended, that run, and that wait."""

import contextlib
import sys
from collections.abc import Iterable
from typing import NamedTuple

from ...base.errors import ControlError
from ...base.text import format_duration
from ...runs.records.control import RunConnection
from ...runs.records.record import StoredRun
from ...runs.records.trials import read_trials
from ...runs.views.table import print_table
from .adding import say_what_is_stranded
from .store import ENDED, QueuedCommand, QueueStore

ENDED_SHOWN = 20
_RANKS = {"running": 1, "waiting": 2, "held": 3, "stranded": 4}
"""The order of the states, after those of the tasks that have ended."""


class _TaskRow(NamedTuple):
    task: str
    state: str
    priority: str = ""
    gpus: str = ""
    time: str = ""
    label: str = ""


def list_run(run: StoredRun, shows_all: bool) -> None:
    _print(_rows_of(run).values(), shows_all, 0)


def list_queue(store: QueueStore, shows_all: bool) -> None:
    with store.transaction():
        latest = f"state IN {ENDED} ORDER BY number DESC LIMIT ?"
        commands = store.select(latest, -1 if shows_all else ENDED_SHOWN)[::-1]
        commands += store.select(f"state NOT IN {ENDED} ORDER BY priority DESC, number")
        (total,) = store.execute("SELECT count(*) FROM commands").fetchone()
    recorded: dict[tuple[str | None, str | None], tuple[int, _TaskRow]] = {}
    for run in {command.run for command in commands if command.run}:
        with contextlib.suppress(ControlError, OSError):  # Its record may have been deleted.
            rows = _rows_of(StoredRun(store.folder.parent, run)).values()
            recorded |= {(run, row.task): (place, row) for place, row in enumerate(rows)}
    placed = []
    for command in commands:
        place, row = recorded.get((command.run, command.task), (len(recorded), None))
        placed.append(
            (place if command.state == "submitted" else len(recorded), _row(command, row))
        )
    _print((row for _, row in sorted(placed, key=lambda p: p[0])), True, total - len(commands))
    sys.stdout.flush()
    with store.transaction():
        say_what_is_stranded(store)


def _rows_of(run: StoredRun) -> dict[str, _TaskRow]:
    """Return a row for each task of a run, with the waiting ones last and in their order."""
    waiting = []
    with contextlib.suppress(ControlError):  # It is over or held up, and its record must do.
        waiting = RunConnection(run).waiting()
    rows = {}
    for task, trial in read_trials(run.status(), run.events()).items():
        state = "waiting" if trial.outcome == "queued" else trial.outcome
        time = "" if trial.seconds is None else format_duration(trial.seconds)
        label = _with_note(trial.label or trial.function, trial.error)
        rows[task] = _TaskRow(task, state, "", ",".join(trial.gpus), time, label)
    for each in waiting:
        if (row := rows.pop(each["task"], None)) is None or row.state == "waiting":
            row = _TaskRow(each["task"], "waiting", str(each["priority"]), label=each["label"])
        rows[row.task] = row
    return rows


def _row(command: QueuedCommand, recorded: _TaskRow | None) -> _TaskRow:
    row = recorded or _TaskRow("", "waiting")
    state = {"new": "waiting", "submitted": row.state}.get(command.state, command.state)
    priority = row.priority or str(command.priority) if state in _RANKS else ""
    after = state == "held" and "after " + ", ".join(f"q{n}" for n in command.after.split())
    label = _with_note(command.label, after or command.reason)
    return row._replace(task=command.id, state=state, priority=priority, label=label)


def _with_note(label: str, note: str | None) -> str:
    return f"{label}  ({note.splitlines()[0]})" if note else label


def _print(rows: Iterable[_TaskRow], shows_all: bool, left_out: int) -> None:
    ordered = sorted(rows, key=lambda row: _RANKS.get(row.state, 0))
    hidden = 0 if shows_all else max(0, sum(r.state not in _RANKS for r in ordered) - ENDED_SHOWN)
    if hidden + left_out:
        print(f"{hidden + left_out:,} more have ended, which --all shows.")
    if ordered:
        print_table([name.upper() for name in _TaskRow._fields], ordered[hidden:])
    else:
        print("There are no tasks.")
