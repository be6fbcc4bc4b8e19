"""Finds the run that a user means: by its id, its name, or the id of its SLURM job."""

from itertools import takewhile

from ...base.errors import ControlError
from ...base.settings.loading import load_settings
from ...base.text import printable
from .catalog import Catalog, RunSummary
from .record import StoredRun

_MOST_LISTED = 20


def find_run(name: str | None, prefer_live: bool = True) -> StoredRun:
    """Return the named run. Without a name, return the only live run, or else the latest."""
    state_dir = load_settings()[0].state_dir
    catalog = Catalog(state_dir)
    if not catalog.runs:
        raise ControlError(
            f"No run of yours is recorded in {printable(str(state_dir))}. If one uses another "
            "state_dir, set CHARM_GPUSCHED_STATE_DIR to it."
        )
    if name is None:
        live = catalog.live_runs() if prefer_live else []
        if len(live) > 1:
            ids = {run.id for run in live}
            listing = _listing([run for run in catalog.summaries() if run["run"] in ids])
            raise ControlError(f"Several runs are live. Choose one with --run ID:{listing}")
        return (live or catalog.runs)[-1]
    if not any(run.id == name for run in catalog.runs):
        name = choose(catalog.summaries(), str(name))["run"]
    return StoredRun(state_dir, name)


def is_run_name(word: str) -> bool:
    return any(run["name"] == word for run in _summaries())


def earlier_with_tasks(run: StoredRun) -> str | None:
    """Return the id of the latest earlier run with tasks. For a named run, it has the same name."""
    name = run.status().get("name")
    earlier = takewhile(lambda other: other["run"] != run.id, _summaries())
    alike = (other for other in earlier if name in (None, other["name"]))
    ids = [other["run"] for other in alike if any((other["tasks"] or {}).values())]
    return ids[-1] if ids else None


def _summaries() -> list[RunSummary]:
    return Catalog(load_settings()[0].state_dir).summaries()


def choose(runs: list[RunSummary], name: str, shortest_piece: int = 1) -> RunSummary:
    """Return the one run that a user's word means. It may be a piece of an id, if long enough."""
    matches = (
        [run for run in runs if run["run"] == name]
        or [run for run in runs if run["name"] == name][-1:]
        or _of_slurm_job(runs, name)
        or (_by_piece_of_id(runs, name) if len(name) >= shortest_piece else [])
    )
    if not matches:
        raise ControlError(f"There is no run {name!r}. The latest are:{_listing(runs[-5:])}")
    if len(matches) > 1:
        raise ControlError(f"{name!r} fits several runs:{_listing(matches)}")
    return matches[0]


def _of_slurm_job(runs: list[RunSummary], name: str) -> list[RunSummary]:
    of_job = [run for run in runs if name in _slurm_names(run)]
    # A requeued job has several runs in turn, and the last one is meant.
    is_one_job = len({run["slurm_job"] for run in of_job}) == 1
    live = [run for run in of_job if run["state"] == "running"]
    return live or (of_job[-1:] if is_one_job else of_job)


def _by_piece_of_id(runs: list[RunSummary], name: str) -> list[RunSummary]:
    if name.isdecimal() and any(map(_slurm_names, runs)):
        # It may be the id of a job that has no run yet, and must not pass for a piece of an id.
        return [run for run in runs if name in run["run"].split("-")]
    return [run for run in runs if run["run"].startswith(name) or run["run"].endswith(name)]


def _slurm_names(run: RunSummary) -> list[str]:
    """Return the id of the run's SLURM job, and in an array also the element's and the array's."""
    element = run["slurm_array_element"] or ""
    return list(filter(None, [run["slurm_job"], element, element.partition("_")[0]]))


def _listing(runs: list[RunSummary]) -> str:
    lines = [
        "  ".join(
            filter(None, [run["run"], run["name"], run["ending"] or run["state"], run["program"]])
        )
        for run in runs[-_MOST_LISTED:]
    ]
    if earlier := len(runs) - len(lines):
        lines.append(f"and {earlier:,} earlier ones")
    return "".join(f"\n  {printable(line)}" for line in lines)
