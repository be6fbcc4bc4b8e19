"""Lists the runs in `state_dir` with their sizes.

Summaries of runs that are over are kept in one file, so that thousands of folders need not be read
each time. That file is only a cache: whatever it lacks is read from the folders again.
"""

import contextlib
import os
import shlex
from pathlib import Path
from typing import Any

from ...base import files
from ...base.errors import ControlError
from ...base.text import counted, format_size, printable, shortened
from .record import FORMAT, Status, StoredRun, stored_runs

RunSummary = dict[str, Any]
"""One entry of `charm-gpusched runs --json`, whose fields docs/monitoring.md lists."""

LARGE_BYTES = 1 << 30
_FROM_STATUS = ("name", "started", "time", "directory", "commit", "state", "ending", "tasks")
_ABOUT_SLURM = ("slurm_job", "slurm_array_element")


class Catalog:
    """This user's runs in one `state_dir`, as they were when it was made."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / f"index-{os.geteuid()}.{FORMAT}.json"
        self._cached: dict[str, RunSummary] = {}
        with contextlib.suppress(OSError, ValueError):
            self._cached = files.read_json(self._path)
        self.runs = stored_runs(state_dir, self._cached)
        """The runs, oldest first."""

    def live_runs(self) -> list[StoredRun]:
        return [run for run in self.runs if run.id not in self._cached and run.is_alive()]

    def summaries(self, with_live: bool = True) -> list[RunSummary]:
        """Summarise each run, oldest first, and bring the cache up to date."""
        summaries, over = [], {}
        for run in self.runs:
            if summary := self._cached.get(run.id):
                over[run.id] = summary
            elif with_live or not run.has_recent_heartbeat():
                is_over = run.is_surely_over()  # First, or a run that just ends would seem live.
                summary = _summarize(run)
                if is_over and summary["state"] != "unreadable":
                    over[run.id] = summary
            if summary:
                summaries.append(summary)
        if over.keys() != self._cached.keys():
            with contextlib.suppress(OSError):
                files.write_json(self._path, over)
        return summaries


def size_warning(state_dir: Path) -> str | None:
    """Return a line for the user if the records of earlier runs take much space."""
    summaries = Catalog(state_dir).summaries(with_live=False)
    if (size := sum(summary["size"] for summary in summaries)) <= LARGE_BYTES:
        return None
    return (
        f"{printable(str(state_dir))} holds {format_size(size)} in the records of "
        f"{counted(len(summaries), 'run')}. `charm-gpusched runs` lists them, and deletes those "
        "that you name."
    )


def describe_program(status: Status) -> str:
    """Describe a run by its script, its arguments and its SLURM job."""
    shown = shortened(shlex.join(status.get("arguments", ())))
    job = status.get("slurm_array_element") or status.get("slurm_job")
    return " ".join(filter(None, [status["script"], shown, job and f"(SLURM job {job})"]))


def _summarize(run: StoredRun) -> RunSummary:
    try:
        status = run.status()
    except ControlError:
        status = {"state": "unreadable", "script": ""}
    fields = {name: status.get(name) for name in (*_FROM_STATUS, *_ABOUT_SLURM)}
    size = _size_of(str(run.folder))
    return {"run": run.id, **fields, "program": describe_program(status), "size": size}


def _size_of(folder: str) -> int:
    """Return the bytes below a folder. A small file counts with the whole block that it takes."""
    size = 0
    with contextlib.suppress(OSError), os.scandir(folder) as entries:  # A live run drops logs.
        for entry in entries:
            info = entry.stat(follow_symlinks=False)
            size += max(info.st_size, 512 * info.st_blocks)
            if entry.is_dir(follow_symlinks=False):
                size += _size_of(entry.path)
    return size
