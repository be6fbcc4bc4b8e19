"""Puts the `allocations` of a run's status into words, for the terminal and the notebook."""

from collections import Counter
from typing import Any

from ...base.model.cluster import node_of
from ...base.text import first_few, format_duration, printable

Allocations = dict[str, Any]

HEADINGS = "SLURM job", "State", "Time left", "GPUs", "Hosts", "Reason"
_MOST_HOSTS = 4


def job_rows(allocations: Allocations) -> list[list[str]]:
    """Return a cell for each job and each of the `HEADINGS`."""
    return [
        [
            job["job"] or "-",
            job["state"],
            "-" if job["seconds_left"] is None else format_duration(job["seconds_left"]),
            str(job["gpus"]) if job["hosts"] else "-",
            ", ".join(first_few(map(node_of, job["hosts"]), _MOST_HOSTS)),
            job["reason"] or "",
        ]
        for job in allocations["jobs"]
    ]


def describe_jobs(allocations: Allocations) -> str:
    """Sum the jobs up, as in "SLURM jobs: 2 running (the next ends in 5m00s), 1 queued"."""
    parts = []
    for state in "running", "starting", "queued", "asked", "ending":
        if jobs := [job for job in allocations["jobs"] if job["state"] == state]:
            parts.append(f"{len(jobs):,} {state}{_remark(state, jobs)}")
    return printable(f"SLURM jobs: {', '.join(parts)}" if parts else "no SLURM job")


def describe_use(granted: dict[str, float]) -> str:
    """Say how much of the workers' time, from their join to their job's end, went into tasks."""
    if not granted["seconds"]:
        return "No SLURM job has started."
    return (
        f"Time in tasks: {granted['busy_share']:.0%} of {format_duration(granted['seconds'])}, "
        "summed over the workers of all SLURM jobs."
    )


def _remark(state: str, jobs: list[dict[str, Any]]) -> str:
    times = [job["seconds_left"] for job in jobs if job["seconds_left"] is not None]
    reasons = Counter(job["reason"] for job in jobs if job["reason"])
    if state == "running" and times:
        return f" ({'the next ' if jobs[1:] else ''}ends in {format_duration(min(times))})"
    return f" ({reasons.most_common(1)[0][0]})" if state == "queued" and reasons else ""
