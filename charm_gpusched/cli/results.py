"""The `results` command: a run's tasks with their parameters and results, as a table."""

import argparse
import csv
import json
import sys
from typing import Any

from ..base.errors import ConfigError
from ..base.model.metrics import as_json
from ..base.notices import say
from ..base.text import format_duration, format_size, printable, shortened, suggest
from ..runs.records.lookup import earlier_with_tasks, find_run
from ..runs.records.results import read_results
from ..runs.views.table import print_table
from .runs import add_run_argument

Row = dict[str, Any]

_GROUPS = "item", "step", "metric", "result"
"""The columns that come after the fixed ones, in this order."""
_FORMULA_STARTS = "=", "+", "-", "@"


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    purpose = "show each task of a run with its parameters, metrics and result"
    parser = subparsers.add_parser("results", help=purpose, description=purpose)
    add_run_argument(parser)
    parser.add_argument("--sort", metavar="COLUMN", help="lowest first, such as metric.loss")
    parser.add_argument("-r", "--reverse", action="store_true", help="highest first")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="print all columns as CSV")
    form.add_argument("--json", action="store_true", help="print all columns as JSON")
    parser.set_defaults(handler=_results)


def _results(args: argparse.Namespace) -> int:
    run = find_run(args.name or args.run, prefer_live=False)
    rows = read_results(run.id)
    columns = sorted(dict.fromkeys(name for row in rows for name in row), key=_group_of)
    if rows and args.sort:
        rows = _sorted(rows, _column_named(args.sort, columns), args.reverse)
    elif args.reverse:
        rows.reverse()
    if args.json:
        print("[" + ",\n ".join(json.dumps(as_json(row)) for row in rows) + "]")
    elif args.csv:
        writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(map(_for_spreadsheet, columns))
        writer.writerows([_for_spreadsheet(row.get(name)) for name in columns] for row in rows)
    elif rows:
        _print_for_reading(rows, columns)
    else:
        print("The run has no tasks.", flush=True)
    if not rows and (earlier := earlier_with_tasks(run)):
        say(f"An earlier run has tasks. To see them, run: charm-gpusched results {earlier}")
    return 0


def _group_of(column: str) -> int:
    prefix = column.partition(".")[0]
    return _GROUPS.index(prefix) if prefix in _GROUPS else -1


def _column_named(name: str, columns: list[str]) -> str:
    """Return the column of this name, which may leave out a prefix such as "metric."."""
    matches = [name] if name in columns else [c for c in columns if c.endswith(f".{name}")]
    if len(matches) != 1:
        hint = f"Name one of {', '.join(matches)}." if matches else suggest(name, columns)
        raise ConfigError(printable(f"--sort {name} names no single column. {hint}"))
    return matches[0]


def _sorted(rows: list[Row], column: str, is_reversed: bool) -> list[Row]:
    """Sort numbers, and after them texts. Rows without a value, or with NaN, come last."""
    numbers, texts, rest = list[Row](), list[Row](), list[Row]()
    for row in rows:
        value = row.get(column)
        is_missing = value is None or value != value
        (rest if is_missing else texts if isinstance(value, str) else numbers).append(row)
    names = ("job", "index") if column == "task" else (column,)
    for part in numbers, texts:
        part.sort(key=lambda row: [row[name] for name in names], reverse=is_reversed)
    return numbers + texts + rest


def _for_spreadsheet(value: object) -> object:
    """Keep a text from passing for a formula, or for a terminal's command."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _print_for_reading(rows: list[Row], columns: list[str]) -> None:
    """Print the columns that tell the tasks apart, with short values."""

    def differs(name: str) -> bool:
        return len({repr(row.get(name)) for row in rows}) > 1

    items = [name for name in columns if _group_of(name) == 0]
    shown = ["task", *filter(differs, ["function"]), "outcome"]
    shown += filter(differs, items) if len(rows) > 1 else items
    if any(row["label"] and row.keys().isdisjoint(items) for row in rows):
        shown.append("label")
    shown += [name for name in columns if _group_of(name) > 0]
    shown += "seconds", "gpu", "peak_gpu_memory", "error"
    print_table(shown, ([_cell(name, row.get(name)) for name in shown] for row in rows))


def _cell(column: str, value: Any) -> str:
    if value is None:
        return ""
    if column == "seconds":
        return format_duration(value)
    if column == "error":
        return shortened(value.partition("\n")[0])
    if column == "peak_gpu_memory":
        return format_size(value)
    return f"{value:.6g}" if isinstance(value, float) else shortened(str(value))
