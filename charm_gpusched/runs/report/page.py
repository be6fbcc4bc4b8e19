"""Writes a run as one HTML file. Users' text goes in as JSON, and is shown only as text nodes."""

import base64
import hashlib
import json
from collections.abc import Callable
from importlib import resources
from string import Template
from typing import Any

from ...base.text import counted
from ..records.log_text import cut_line, printable_log
from ..records.task_logs import TaskLog
from .curves import curves_of
from .timeline import Bar, Outage, Setback, Timeline

_SLOWEST = 10
_GRAVEST_FIRST = ["unfinished", "failed", "lost", "retried", "interrupted", "cancelled"]
_MOST_LOGS = 1000
_LOG_LINES = 20
_LONGEST_LOG_LINE = 500
_SCRIPTS = "text", "tooltip", "tasks", "lanes", "timeline", "curves", "table", "details", "page"

LogOf = Callable[[str], TaskLog]


def render(timeline: Timeline, log_of: LogOf) -> str:
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    data = json.dumps(_data(timeline, log_of), separators=(",", ":"))
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),  # A "</script>" in a traceback must not end the data.
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(f"assets/{name}").read_text(encoding="utf-8")


def _data(timeline: Timeline, log_of: LogOf) -> dict[str, Any]:
    """Return what the page's scripts read as `run`. Times count from the run's start."""

    def since_start(moment: float) -> float:
        return round(moment - timeline.start, 6)

    def relative(span: Bar | Outage) -> dict[str, Any]:
        return {**span._asdict(), "start": since_start(span.start), "end": since_start(span.end)}

    def columns(row: list[Bar]) -> dict[str, Any]:
        """Pack a row as a list for each field. Only bars that are no plain success get more."""
        return {
            "starts": [since_start(bar.start) for bar in row],
            "ends": [since_start(bar.end) for bar in row],
            "jobs": [bar.job for bar in row],
            "items": [bar.item for bar in row],
            "special": {
                position: {"outcome": bar.outcome, "tasks": bar.tasks, "setback": numbers.get(bar)}
                for position, bar in enumerate(row)
                if bar.outcome != "done" or bar.tasks > 1
            },
        }

    setbacks = [*timeline.unfinished, *timeline.setbacks]
    setbacks.sort(key=lambda setback: _GRAVEST_FIRST.index(setback.bar.outcome))
    numbers = {setback.bar: number for number, setback in enumerate(setbacks)}
    return {
        **{key: timeline.status[key] for key in ("run", "script", "state", "tasks")},
        "started": timeline.start,
        "seconds": since_start(timeline.end),
        "notes": _notes(timeline),
        "functions": timeline.functions,
        "lanes": [
            {
                "id": lane.id,
                "name": lane.name,
                "isWorker": lane.is_worker,
                "busy": lane.busy_seconds(),
                "rows": [columns(row) for row in lane.rows()],
                "outages": [
                    {**relative(gap), "reason": printable_log(gap.reason)} for gap in lane.outages
                ],
            }
            for lane in timeline.lanes.values()
        ],
        "losses": [
            {"start": since_start(loss.time), "message": printable_log(loss.message)}
            for loss in timeline.losses
        ],
        "slowest": [
            {**relative(bar), "place": ", ".join(dict.fromkeys(places))}
            for bar, places in timeline.slowest(_SLOWEST)
        ],
        "setbacks": [
            {
                **relative(setback.bar),
                "attempt": setback.attempt,
                "place": setback.place,
                "message": printable_log(setback.message),
                "traceback": printable_log(setback.traceback),
                "log": _end_of_log(setback, log_of) if number < _MOST_LOGS else "",
            }
            for number, setback in enumerate(setbacks)
        ],
        "trials": {
            task: {"label": trial.label, "step": trial.step, "metrics": [*trial.metrics.items()]}
            for task, trial in timeline.trials.items()
        },
        "curves": curves_of(timeline.trials),
    }


def _end_of_log(setback: Setback, log_of: LogOf) -> str:
    lines = printable_log(log_of(setback.bar.task_id).end(_LOG_LINES, setback.attempt)).split("\n")
    return "\n".join(cut_line(line, _LONGEST_LOG_LINE) for line in lines)


def _notes(timeline: Timeline) -> list[str]:
    """Return the sentences that tell the reader what the page leaves out."""
    notes = []
    failed = {one.bar.task_id for one in timeline.setbacks if one.bar.outcome == "failed"}
    if timeline.status["state"] == "dead":
        notes.append("This run was killed or crashed. The timeline ends where its record does.")
    elif timeline.status["state"] == "running":
        notes.append("This run was still going when the report was written.")
    if timeline.folded_tasks:
        notes.append(
            f"To keep the log small, the last {counted(timeline.folded_tasks, 'task')} were "
            "recorded in batches. A batch is drawn as one bar, and is not among the slowest tasks."
        )
    if timeline.log_is_full:
        notes.append(
            "The event log reached its size limit, so later tasks and failures are missing "
            "from the timeline, the busy shares and the lists. The counts of tasks are complete."
        )
    elif (unlisted := timeline.status["tasks"]["failed"] - len(failed)) > 0:
        notes.append(
            f"{counted(unlisted, 'task')} failed between attempts or before the first, for lack "
            "of a GPU that fits or after too many lost workers. The program's output says which."
        )
    if timeline.reports_are_full:
        notes.append(
            "Labels and metrics reached their size limit, so later ones are missing from the "
            "table and the curves."
        )
    if len(timeline.setbacks) > _MOST_LOGS:
        notes.append(
            f"This page holds the logs of only {_MOST_LOGS:,} attempts. "
            "`charm-gpusched logs TASK` prints those of the others."
        )
    return notes
