"""Lays a run's status out for a terminal, for the command `status`."""

import functools
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ...base.errors import ControlError
from ...base.model.metrics import describe_metrics
from ...base.text import counted, first_few, format_duration, format_size, printable
from ...scheduler.task_names import matching, only_match, parse_id
from ..records.catalog import describe_program
from ..records.record import Status
from .allocations import HEADINGS, describe_use, job_rows

_MAX_ROWS = 12
_MAX_TASKS_PER_GPU = 4
_STYLES = {
    "running": "green",
    "busy": "green",
    "drained": "yellow",
    "occupied": "yellow",
    "quarantined": "red",
    "lost": "red",
    "interrupted": "bold yellow",
    "failed": "bold red",
    "killed": "bold red",
}

Row = dict[str, Any]


def render(status: Status, name: str | None) -> RenderableType:
    """Lay out the whole run, or only the running tasks that have this id or label."""
    if not name:
        return Group(*_sections(status))
    verb = "is running" if status["state"] == "running" else "was running, when the run ended,"
    lines = []
    for row in _require_rows(status, name):
        lines.append(
            f"Task {row['task']} ({row['function']}) {verb} on "
            f"{', '.join(row['gpus']) or row['host'] + ' without a GPU'}: "
            f"attempt {row['attempt']}, {format_duration(row['seconds'])} so far."
        )
        lines += [f"  {part}" for part in (row.get("label"), describe_metrics(row)) if part]
    return Group(*map(_text, lines))


def rows_for(status: Status, name: str) -> list[Row]:
    """Return the rows of the running tasks with this id, or with these words in their labels."""
    rows = status["running"]
    labels = ((row["task"], row.get("label", "")) for row in rows)
    wanted = [name.strip()] if parse_id(name) else matching(name, labels, loosely=True)
    return [row for row in rows if row["task"] in wanted]


def find_task(status: Status, name: str) -> Row:
    """Return the row of the one running task that is meant, with the GPUs of all its ranks."""
    rows = _require_rows(status, name)
    only_match(name, {row["task"]: row.get("label", "") for row in rows}, "running task")
    return {**rows[0], "gpus": list(dict.fromkeys(gpu for row in rows for gpu in row["gpus"]))}


def _require_rows(status: Status, name: str) -> list[Row]:
    if not (rows := rows_for(status, name)):
        raise ControlError(
            f"Task {name!r} is not running in run {status['run']}. It may be queued or over; "
            "`charm-gpusched report` shows where past tasks ran."
        )
    return rows


def _sections(status: Status) -> Iterator[RenderableType]:
    yield from _heading(status)
    if "allocations" in status:
        yield from _slurm_jobs(status)
    if status["gpus"]:
        yield Text()
        yield _gpu_table(status)
    without_gpu = [row for row in status["running"] if not row["gpus"]]
    limited = functools.partial(first_few, most=_MAX_ROWS)
    notes = [
        *limited(f"{loss['message']}." for loss in status.get("lost", ())),
        *limited(map(_describe_job, status["jobs"]), unlisted=status.get("more_jobs", 0)),
        *limited(f"Running on {row['host']}: {_describe_task(row)}" for row in without_gpu),
        *limited(
            f"Waiting: {counted(row['tasks'], 'task')} of job {row['job']} "
            f"({row['function']}): {row['reason']}"
            for row in status["waiting"]
        ),
    ]
    if notes:
        yield Text()
        yield from map(_text, notes)


def _heading(status: Status) -> Iterator[Text]:
    state, age = status["ending"] or status["state"], format_duration(status["age"])
    name = status.get("name")
    yield Text("  ").join(
        [
            _text(f"Run {status['run']}" + (f" ({name})" if name else ""), "bold"),
            _text(describe_program(status)),
            _text(state, _STYLES.get(state, "")),
            _text(format_duration(status["time"] - status["started"])),
        ]
    )
    if status["ending_reason"] or (status["ending"] and status["running"]):
        note = f"{status['ending_reason']} This is its last status, from {age} ago."
        yield _text(note.lstrip(), _STYLES.get(state, ""))
    elif status["ending"]:
        yield _text(f"It ended {age} ago.")
    elif status["computing"]:
        cause = "main() is computing with the GIL held, the run is stopped, or state_dir is slow"
        yield _text(f"This status is {age} old: {cause}.", "yellow")
    if status["computing"] and status["pending_commands"]:
        yield _text(f"{counted(status['pending_commands'], 'command')} pending.", "yellow")
    counts = status["tasks"]
    restored, cancelled = counts.get("restored"), counts.get("cancelled")
    left = "{queued:,} queued, {running:,} running".format_map(counts)
    if status["ending"]:
        left = f"{counts['queued'] + counts['running']:,} unfinished"
    yield _text(
        f"Tasks: {left}, "
        + "{done:,} done, {failed:,} failed; retries: {retries:,}".format_map(counts)
        + (f"; cancelled: {cancelled:,}" if cancelled else "")
        + (f"; from a checkpoint: {restored:,}" if restored else "")
    )


def _slurm_jobs(status: Status) -> Iterator[RenderableType]:
    allocations = status["allocations"]
    if status["state"] != "running":  # The jobs of its last status have ended with it.
        yield _text(describe_use(status["granted"]))
        return
    yield _text(f"SLURM jobs: {len(allocations['jobs']):,} of at most {allocations['most']:,}")
    if allocations["note"]:
        yield _text(allocations["note"], "yellow")
    if rows := job_rows(allocations):
        table = Table(*map(str.upper, HEADINGS), box=None, pad_edge=False, header_style="dim")
        for row in rows:
            table.add_row(*map(_text, row))
        yield Text()
        yield table


def _gpu_table(status: Status) -> Table:
    running = {row["task"]: row for row in status["running"]}
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("GPU", no_wrap=True)
    table.add_column("NAME")
    table.add_column("STATE", no_wrap=True)
    for heading in "MEMORY", "UTIL":
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("TASKS", overflow="fold")
    for gpu in status["gpus"]:
        tasks = (_describe_task(running[id_]) if id_ in running else id_ for id_ in gpu["tasks"])
        reason = gpu["state"] != "lost" and gpu["reason"]  # A loss has one line, below.
        lines = [*first_few(tasks, _MAX_TASKS_PER_GPU), *filter(None, [reason])]
        table.add_row(
            _text(gpu["id"]),
            _text(gpu["name"] or "-"),
            _text(gpu["state"], _STYLES.get(gpu["state"], "")),
            _text(_describe_memory(gpu["memory_used"], gpu["memory_total"])),
            _text("-" if gpu["utilization"] is None else f"{gpu['utilization']:.0f}%"),
            Text("\n").join(map(_text, lines)),
        )
    return table


def _describe_memory(used: int | None, total: int | None) -> str:
    return "-" if used is None or total is None else f"{format_size(used)}/{format_size(total)}"


def _describe_task(row: Row) -> str:
    again = f" (attempt {row['attempt']})" if row["attempt"] else ""
    task = f"{row['task']} {row['function']} {format_duration(row['seconds'])}{again}"
    return "  ".join(filter(None, [task, row.get("label"), describe_metrics(row)]))


def _describe_job(job: Row) -> str:
    total = "" if job["total"] is None else f" of {job['total']:,}"
    failed = f", {job['failed']:,} failed" if job["failed"] else ""
    return f"Job {job['id']} ({job['function']}): {job['done']:,}{total} done{failed}"


def _text(text: str, style: str = "") -> Text:
    """Wrap a string so that neither markup nor an escape code in it takes effect."""
    return Text(printable(text), style)
