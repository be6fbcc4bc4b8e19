"""Puts a run's status into the lines that it prints: its progress, and its closing summary."""

from ...base.text import counted, format_duration, printable
from ..records.record import Status
from .allocations import describe_jobs, describe_use

_FIRST_LINE_SECONDS = 5
_LONGEST_GAP = 300
_MOST_LINES = 4
"""With more calls open than this, one line stands for all."""


class ProgressLines:
    """Decides when progress is printed into a log: after a few seconds, then ever less often."""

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
    text = f"{busy}/{left} {'GPUs' if gpus[0]['uuid'] else 'workers'} busy" if gpus else "no worker"
    return f"{text}; {describe_jobs(status['allocations'])}" if "allocations" in status else text


def progress_line(job: Status, status: Status) -> str:
    total, rate = job["total"], job["rate"]
    parts = [f"{job['done']:,}" + ("" if total is None else f"/{total:,}") + " done"]
    parts += [f"{job[name]:,} {name}" for name in ("failed", "cancelled") if job[name]]
    if rate:
        parts.append(f"{rate:,.1f}/s" if rate >= 1 else f"{format_duration(1 / rate)} each")
    if rate and total is not None and status["gpus"]:
        left = total - job["done"] - job["failed"] - job["cancelled"]
        parts.append(f"{format_duration(left / rate)} left")
    parts.append(_busy_gpus(status))
    return f"{printable(job['function'])}: {', '.join(parts)}"


def describe_counts(status: Status) -> str:
    """Count a run's tasks by their fate, so that the numbers add up to all of them."""
    counts = dict(status["tasks"])
    if status["state"] != "running":
        counts["unfinished"] = counts.pop("queued") + counts.pop("running")
    fates = "done", "restored", "failed", "cancelled", "running", "queued", "unfinished"
    return ", ".join(f"{counts[fate]:,} {fate}" for fate in fates if counts.get(fate)) or "none"


def summary_lines(status: Status) -> list[str]:
    """Return the lines that a run prints at its end."""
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
    lines += _time_in_tasks(status)
    if (loads := status.get("initializers")) and loads["share"] > 1 / 5:
        calls = counted(loads["calls"], "load")
        line = f"Initializers took {loads['share']:.0%} of the run, in {calls}."
        if loads["calls"] > loads["runners"]:
            line += (
                " A model stays loaded while other calls fit beside it, as with "
                "Resources(gpus=0.5) for each of two, unless maxtasksperchild is set."
            )
        lines.append(line)
    return lines


def _time_in_tasks(status: Status) -> list[str]:
    if "allocations" in status:  # Its `gpus` are only those that are left.
        return [describe_use(status["granted"])]
    shares = [f"{gpu['id']} {gpu['busy_share']:.0%}" for gpu in status["gpus"]]
    return ["Time in tasks: " + ", ".join(shares[at : at + 8]) for at in range(0, len(shares), 8)]
