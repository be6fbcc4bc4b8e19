"""Writes a run as one HTML file. Users' text goes in as JSON, and is shown only as text nodes."""

import base64
import hashlib
import json
import math
from importlib import resources
from string import Template
from typing import Any

from ...base.text import counted, printable, shortened
from ..records.log_text import printable_log
from ..records.record import StoredRun
from ..records.trials import Trial, describe_lost_origins
from .curves import curves_of
from .slurm_history import SlurmHistory
from .timeline import Bar, Outage, Setback, Timeline

_GRAVEST_FIRST = ["unfinished", "failed", "lost", "retried", "interrupted", "cancelled"]
_MOST_LOGS = 1000
_LOG_LINES = 20
_LONGEST_LOG_LINE = 500
_SCRIPTS = "text tooltip tasks values lanes timeline curves search table details page"
_FROM_STATUS = "run script name directory commit state ending tasks"


def render(timeline: Timeline) -> str:
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
    data = json.dumps(_data(timeline), separators=(",", ":"))
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),  # A "</script>" in a traceback must not end the data.
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(f"assets/{name}").read_text(encoding="utf-8")


def _data(timeline: Timeline) -> dict[str, Any]:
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

    def slurm_job(job: SlurmHistory) -> dict[str, Any]:
        end = job.ended or timeline.end
        has_run_ended = job.ended is None and timeline.status["state"] != "running"
        is_limited = job.ended is None and job.ends_at is not None and not has_run_ended
        return {
            "job": job.job and printable(job.job),
            "asked": since_start(job.asked),
            "waited": (job.granted or end) - job.asked,
            "waitedFor": printable(job.waited_for),
            "held": job.granted and end - job.granted,
            "left": max(0, (job.ends_at or end) - end) if is_limited else None,
            "workers": len(job.gpus),
            "state": "released" if has_run_ended else job.state,
            "message": "The run has ended." if has_run_ended else printable_log(job.message),
        }

    setbacks = [*timeline.unfinished, *timeline.setbacks]
    setbacks.sort(key=lambda setback: _GRAVEST_FIRST.index(setback.bar.outcome))
    numbers = {setback.bar: number for number, setback in enumerate(setbacks)}
    troubled = {setback.bar.task_id for setback in setbacks}
    return {
        **{key: timeline.status.get(key) for key in _FROM_STATUS.split()},
        "started": timeline.start,
        "seconds": since_start(timeline.end),
        "notes": _notes(timeline),
        "functions": timeline.functions,
        "lanes": [
            {
                "id": lane.id,
                "name": lane.name,
                "isWorker": lane.is_worker,
                "since": since_start(lane.since),
                "until": since_start(lane.until),
                "busy": lane.busy_seconds(),
                "rows": [columns(row) for row in lane.rows()],
                "outages": [
                    {**relative(gap), "reason": printable_log(gap.reason)} for gap in lane.outages
                ],
            }
            for lane in timeline.lanes.values()
        ],
        "slurmJobs": [slurm_job(job) for job in timeline.slurm_jobs.values()],
        "losses": [
            {"start": since_start(loss.time), "message": printable_log(loss.message)}
            for loss in timeline.losses
        ],
        "setbacks": [
            {
                **relative(setback.bar),
                "attempt": setback.attempt,
                "place": setback.place,
                "message": printable_log(setback.message),
                "traceback": printable_log(setback.traceback),
                "log": _end_of_log(setback, timeline.run) if number < _MOST_LOGS else "",
            }
            for number, setback in enumerate(setbacks)
        ],
        "trials": {
            task: _described(trial)
            for task, trial in timeline.trials.items()
            if trial.is_described or trial.label or trial.points or task in troubled
        },
        "curves": curves_of(timeline.trials),
    }


def _described(trial: Trial) -> dict[str, Any]:
    """Return what the page shows of a task beside its bars, without what is unknown."""
    metrics = {f"metric.{name}": value for name, value in trial.metrics.items()}
    values = trial.parameters | trial.result | metrics
    fields = {
        "label": trial.label,
        "outcome": "stopped" if trial.outcome == "done" and trial.was_stopped else trial.outcome,
        "error": printable_log(trial.error) or None,
        "step": trial.step,
        "seconds": trial.seconds,
        "place": ", ".join(trial.gpus) or None,
        "memory": trial.gpu_memory,
        "savedBy": trial.saved_by,
        "wasStopped": (trial.outcome == "restored" and trial.was_stopped) or None,
        "values": {name: _for_javascript(value) for name, value in values.items()},
    }
    return {name: value for name, value in fields.items() if value is not None}


def _for_javascript(value: object) -> object:
    """Turn a number into text if JSON cannot hold it, or JavaScript would round it, as a seed."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return str(value) if isinstance(value, int) and abs(value) > 2**53 else value


def _end_of_log(setback: Setback, run: StoredRun) -> str:
    text = printable_log(run.log_of(setback.bar.task_id).end(_LOG_LINES, setback.attempt))
    return "\n".join(shortened(line, _LONGEST_LOG_LINE) for line in text.split("\n"))


def _notes(timeline: Timeline) -> list[str]:
    """Return the sentences that tell the reader what the page leaves out."""
    status, trials = timeline.status, timeline.trials.values()
    notes = [status["ending_reason"]] if status["ending_reason"] else []
    if status["state"] == "running":
        notes.append("This run was still going when the report was written.")
        notes += filter(None, [status.get("allocations", {}).get("note")])
    elif status["state"] == "dead":
        notes[0] += " The timeline ends where its record does."
    described = sum(one.is_described and one.outcome in ("done", "restored") for one in trials)
    if 0 < described < status["tasks"]["done"] + status["tasks"].get("restored", 0):
        notes.append(
            f"The record has the parameters and results of only {counted(described, 'task')}, "
            "so the best one may be missing here."
        )
    if lost := describe_lost_origins(trials):
        notes.append(lost)
    if timeline.folded_tasks:
        notes.append(
            f"To keep the log small, the last {counted(timeline.folded_tasks, 'task')} were "
            "recorded in batches. A batch is drawn as one bar, and is not among the slowest tasks."
        )
    failed = sum(trial.outcome == "failed" for trial in trials)
    if timeline.log_is_full:
        notes.append(
            "The event log reached its size limit, so later tasks and failures are missing "
            "from the timeline, the busy shares and the lists. The counts of tasks are complete."
        )
    elif (unlisted := status["tasks"]["failed"] - failed) > 0:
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
