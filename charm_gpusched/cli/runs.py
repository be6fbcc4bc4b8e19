"""The `runs` command, which lists the recorded runs and deletes those that it is told to."""

import argparse
import json
import os
import time
from pathlib import Path

from ..base.errors import ConfigError, ControlError
from ..base.settings.checks import number_from_text
from ..base.settings.loading import load_settings
from ..base.text import counted, format_duration, format_size, printable
from ..runs.records.catalog import Catalog, RunSummary
from ..runs.records.lookup import choose
from ..runs.records.record import StoredRun
from ..runs.views.progress import describe_counts
from ..runs.views.table import print_table

_DAY = 86400
_UNITS = {"h": 3600, "hours": 3600, "d": _DAY, "days": _DAY, "w": 7 * _DAY, "weeks": 7 * _DAY}
_SHORTEST_PIECE_TO_DELETE = 6
"""A shorter word might be a mistyped name, which fits some id by chance."""
_HEADINGS = "RUN NAME STARTED TIME STATE TASKS SIZE COMMIT DIRECTORY PROGRAM"


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    purpose = "list the recorded runs, or delete some"
    parser = subparsers.add_parser("runs", help=purpose, description=purpose)
    parser.add_argument("names", nargs="*", metavar="RUN", help="only these, by id or name")
    parser.add_argument("--older-than", metavar="AGE", help="only those over for 30d, 12h or so")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--delete", action="store_true", help="delete their records")
    action.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.set_defaults(handler=_runs)


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    """Let a command that reads one record take the run with or without `--run`."""
    which = parser.add_mutually_exclusive_group()
    which.add_argument("name", nargs="?", metavar="RUN", help="its id or name; default: the latest")
    which.add_argument("--run", metavar="RUN", help="the same as RUN alone")


def _runs(args: argparse.Namespace) -> int:
    if args.delete and not args.names and args.older_than is None:
        raise ConfigError("Name the runs to delete, or choose them with --older-than 30d.")
    state_dir = load_settings()[0].state_dir
    runs = Catalog(state_dir).summaries()
    if args.names:
        shortest = _SHORTEST_PIECE_TO_DELETE if args.delete else 1
        ids = {choose(runs, name, shortest)["run"] for name in args.names}
        runs = [run for run in runs if run["run"] in ids]
    if args.older_than is not None:
        limit = time.time() - _parse_age(args.older_than)
        runs = [run for run in runs if run["ending"] and run["time"] < limit]
    if args.json:
        print("[" + ",\n ".join(map(json.dumps, runs)) + "]")
        return 0
    if args.delete:
        _delete(state_dir, runs)
        Catalog(state_dir).summaries()  # Its cache is to forget them too.
    print_table(_HEADINGS.split(), map(_cells, runs))
    total = f"{counted(len(runs), 'run')}, {format_size(sum(run['size'] for run in runs))}"
    print(printable(f"Deleted {total}." if args.delete else f"{total} in {state_dir}"))
    return 0


def _parse_age(text: str) -> float:
    seconds = number_from_text(text, _UNITS)
    # Without a unit, 30 days would be taken for 30 seconds.
    if not isinstance(seconds, float) or seconds < 0 or not text.strip()[-1].isalpha():
        raise ConfigError(f"--older-than {text!r} is not an age. Give one like 12h, 30d or 8w.")
    return seconds


def _delete(state_dir: Path, runs: list[RunSummary]) -> None:
    if live := [run["run"] for run in runs if StoredRun(state_dir, run["run"]).is_alive()]:
        raise ControlError(f"Run {live[0]} is still running, so nothing has been deleted.")
    for run in runs:
        StoredRun(state_dir, run["run"]).delete()


def _cells(run: RunSummary) -> list[str]:
    is_read, commit, home = run["tasks"] is not None, run["commit"] or "", os.path.expanduser("~")
    directory = run["directory"] or ""
    return [
        run["run"],
        run["name"] or "",
        time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"])) if is_read else "",
        format_duration(run["time"] - run["started"]) if is_read else "",
        run["ending"] or run["state"],
        describe_counts(run) if is_read else "",
        format_size(run["size"]),
        commit[:9] + "+" * commit.endswith("+"),
        f"~{directory[len(home) :]}" if f"{directory}/".startswith(f"{home}/") else directory,
        run["program"],
    ]
