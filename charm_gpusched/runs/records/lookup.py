"""Finds the run that a user means, by its id or by that of its SLURM job."""

import shlex
from pathlib import Path

from ...base.errors import ControlError
from ...base.settings.loading import load_settings
from ...base.text import printable
from .record import Status, StoredRun, read_status, stored_runs


def find_run(name: str | None, prefer_live: bool = True) -> StoredRun:
    """Return the named run. Without a name, return the only live run, or else the latest."""
    state_dir = load_settings()[0].state_dir
    runs = stored_runs(state_dir)
    if not runs:
        raise ControlError(
            f"No run of yours is recorded in {printable(str(state_dir))}. If one uses another "
            "state_dir, set CHARM_GPUSCHED_STATE_DIR to it."
        )
    if name is None:
        live = [run for run in runs if prefer_live and run.is_alive()]
        if len(live) > 1:
            raise ControlError(f"Several runs are live. Choose one with --run ID:{_listing(live)}")
        return (live or runs)[-1]
    matches = [run for run in runs if run.id == name] or _matches(state_dir, runs, name)
    if not matches:
        raise ControlError(f"There is no run {name!r}. The latest are:{_listing(runs[-5:])}")
    if len(matches) > 1:
        raise ControlError(f"{name!r} fits several runs:{_listing(matches)}")
    return matches[0]


def describe_program(status: Status) -> str:
    """Describe a run by its script, its arguments and its SLURM job."""
    arguments = shlex.join(status.get("arguments", ()))
    shown = arguments if len(arguments) <= 80 else f"{arguments[:77]}..."
    job = status.get("slurm_array_element") or status.get("slurm_job")
    return " ".join(filter(None, [status["script"], shown, job and f"(SLURM job {job})"]))


def _matches(state_dir: Path, runs: list[StoredRun], name: str) -> list[StoredRun]:
    """Return the runs of the SLURM job of that name, or else those whose id begins or ends so."""
    jobs = {run: _slurm_names(read_status(state_dir, run.id) or {}) for run in runs}
    if of_job := [run for run in runs if name in jobs[run]]:
        # A requeued job has several runs in turn, and the last one is meant.
        is_one_job = len({jobs[run][0] for run in of_job}) == 1
        return [run for run in of_job if run.is_alive()] or (of_job[-1:] if is_one_job else of_job)
    if name.isdecimal() and any(jobs.values()):
        # It may be the id of a job that has no run yet, and must not pass for a piece of an id.
        return [run for run in runs if name in run.id.split("-")]
    return [run for run in runs if run.id.startswith(name) or run.id.endswith(name)]


def _slurm_names(status: Status) -> list[str]:
    """Return the id of the run's SLURM job, and in an array also the element's and the array's."""
    element = status.get("slurm_array_element") or ""
    return list(filter(None, [status.get("slurm_job"), element, element.partition("_")[0]]))


def _listing(runs: list[StoredRun]) -> str:
    lines = []
    for run in runs:
        try:
            status = run.status()
            lines.append(f"{run.id}  {status['state']}  {describe_program(status)}")
        except ControlError:
            lines.append(f"{run.id}  unreadable")
    return "".join(f"\n  {printable(line)}" for line in lines)
