"""The words for how far a run has come, from its status."""

import shlex
from collections.abc import Mapping
from typing import Any

from ...base.text import counted, format_duration, printable

Status = Mapping[str, Any]

_FIRST_LINE_SECONDS = 5
_LONGEST_GAP = 300
_MOST_LINES = 4
"""With more calls open than this, one line stands for all."""


class ProgressLines:
    """When to print progress into a log: after a few seconds, and then ever less often."""

    def __init__(self) -> None:
        self._next_by_job: dict[int, float] = {}
        self._crowded_since: float | None = None
        self._next_for_all = 0.0

    def due(self, status: Status) -> list[str]:
        jobs = [job for job in status["jobs"] if job["progress"]]
        if not jobs:
            self._crowded_since = None
        elif len(jobs) > _MOST_LINES and self._crowded_since is None:
            self._crowded_since, self._next_for_all = status["time"], _FIRST_LINE_SECONDS
        if self._crowded_since is not None:
            seconds = status["time"] - self._crowded_since
            if seconds < self._next_for_all:
                return []
            self._next_for_all = _next_after(seconds)
            return [_line_for_all(status)]
        times = {job["id"]: self._next_by_job.get(job["id"], _FIRST_LINE_SECONDS) for job in jobs}
        due = [job for job in jobs if job["seconds"] >= times[job["id"]]]
        self._next_by_job = times | {job["id"]: _next_after(job["seconds"]) for job in due}
        return [progress_line(job, status) for job in due]


def _next_after(seconds: float) -> float:
    return seconds + min(seconds, _LONGEST_GAP)


def _line_for_all(status: Status) -> str:
    tasks, calls = status["tasks"], len(status["jobs"]) + status["more_jobs"]
    failed = f"{tasks['failed']:,} failed, " if tasks["failed"] else ""
    return (
        f"{counted(calls, 'call')} open: {counted(tasks['done'], 'task')} done in all, {failed}"
        f"{tasks['queued']:,} queued, {_busy_gpus(status)}"
    )


def _busy_gpus(status: Status) -> str:
    gpus = status["gpus"]
    busy = sum(bool(gpu["tasks"]) for gpu in gpus)
    left = sum(gpu["state"] != "lost" for gpu in gpus)
    return f"{busy}/{left} {'GPUs' if gpus[0]['uuid'] else 'workers'} busy"


def slurm_names(status: Status) -> list[str]:
    """What SLURM calls the run's job: its id, and in an array the element's and the array's."""
    element = status.get("slurm_array_element") or ""
    return list(filter(None, [status.get("slurm_job"), element, element.partition("_")[0]]))


def describe_program(status: Status) -> str:
    """What tells a run from others of the same script."""
    arguments = shlex.join(status.get("arguments", ()))
    shown = arguments if len(arguments) <= 80 else f"{arguments[:77]}..."
    job = status.get("slurm_array_element") or status.get("slurm_job")
    return " ".join(filter(None, [status["script"], shown, job and f"(SLURM job {job})"]))


def progress_line(job: Status, status: Status) -> str:
    ended, cancelled = job["done"] + job["failed"], job.get("cancelled", 0)
    rate = job.get("rate")
    parts = [f"{job['done']:,}" + ("" if job["total"] is None else f"/{job['total']:,}") + " done"]
    if job["failed"]:
        parts.append(f"{job['failed']:,} failed")
    if cancelled:
        parts.append(f"{cancelled:,} cancelled")
    if rate:
        parts.append(f"{rate:,.1f}/s" if rate >= 1 else f"{format_duration(1 / rate)} each")
        if job["total"] is not None:
            parts.append(f"{format_duration((job['total'] - ended - cancelled) / rate)} left")
    parts.append(_busy_gpus(status))
    return f"{printable(job['function'])}: {', '.join(parts)}"


def summary_lines(status: Status) -> list[str]:
    """What a run says at its end."""
    tasks = status["tasks"]
    unfinished = tasks["queued"] + tasks["running"]
    lines = [
        f"{counted(tasks['done'], 'task')} done, {tasks['failed']:,} failed, "
        f"{tasks['retries']:,} retried"
        + (f", {tasks['cancelled']:,} cancelled" if tasks.get("cancelled") else "")
        + (f", {tasks['restored']:,} taken from a checkpoint" if tasks["restored"] else "")
        + (f", {unfinished:,} left unfinished" if unfinished else "")
        + f" in {format_duration(status['time'] - status['started'])} (run {status['run']})."
    ]
    shares = [f"{gpu['id']} {gpu['busy_share']:.0%}" for gpu in status["gpus"]]
    lines += ["Time in tasks: " + ", ".join(shares[at : at + 8]) for at in range(0, len(shares), 8)]
    return lines + [printable(warning) for warning in status.get("warnings", ())]
