"""The words for how far a run has come, from its status."""

from collections.abc import Mapping
from typing import Any

from .text import counted, format_duration, printable

Status = Mapping[str, Any]


def progress_line(job: Status, status: Status) -> str:
    ended = job["done"] + job["failed"]
    rate = (ended - job.get("restored", 0)) / max(job["seconds"], 1e-9)
    parts = [f"{job['done']:,}" + ("" if job["total"] is None else f"/{job['total']:,}") + " done"]
    if job["failed"]:
        parts.append(f"{job['failed']:,} failed")
    if rate:
        parts.append(f"{rate:,.1f}/s" if rate >= 1 else f"{format_duration(1 / rate)} each")
        if job["total"] is not None:
            parts.append(f"{format_duration((job['total'] - ended) / rate)} left")
    gpus = status["gpus"]
    busy = sum(bool(gpu["tasks"]) for gpu in gpus)
    parts.append(f"{busy}/{len(gpus)} {'GPUs' if gpus[0]['uuid'] else 'workers'} busy")
    return f"{printable(job['function'])}: {', '.join(parts)}"


def summary_lines(status: Status) -> list[str]:
    """What a run says at its end."""
    tasks = status["tasks"]
    unfinished = tasks["queued"] + tasks["running"]
    lines = [
        f"{counted(tasks['done'], 'task')} done, {tasks['failed']:,} failed, "
        f"{tasks['retries']:,} retried"
        + (f", {tasks['restored']:,} taken from a checkpoint" if tasks["restored"] else "")
        + (f", {unfinished:,} left unfinished" if unfinished else "")
        + f" in {format_duration(status['time'] - status['started'])} (run {status['run']})."
    ]
    shares = [f"{gpu['id']} {gpu['busy_share']:.0%}" for gpu in status["gpus"]]
    return lines + [
        "Time in tasks: " + ", ".join(shares[at : at + 8]) for at in range(0, len(shares), 8)
    ]
