"""The `report` command: a run's timeline as a web page, or as a trace for Perfetto."""

import argparse
from pathlib import Path

from ..base.errors import ConfigError, ControlError
from ..base.text import printable
from ..runs.records.lookup import find_run
from ..runs.report import page, trace
from ..runs.report.timeline import Timeline
from .runs import add_run_argument


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    purpose = "write a run's timeline, curves, tasks and failures as one HTML file"
    parser = subparsers.add_parser("report", help=purpose, description=purpose)
    add_run_argument(parser)
    parser.add_argument("--trace", action="store_true", help="write a Chrome trace instead")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="where to write it")
    parser.set_defaults(handler=_report)


def _report(args: argparse.Namespace) -> int:
    run = find_run(args.name or args.run, prefer_live=False)
    try:
        content = (trace.render if args.trace else page.render)(Timeline(run))
    except OSError as error:
        raise ControlError(f"The record of run {run.id} cannot be read: {error}.") from error
    path = args.output or Path(f"gpusched-{run.id}.{'trace.json' if args.trace else 'html'}")
    try:
        path.write_text(content, encoding="utf-8")
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be written: {error.strerror}. Name another place with --output."
        ) from error
    print(printable(str(path.absolute())))
    return 0
