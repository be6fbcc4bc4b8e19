"""The `charm-gpusched` command. Its subcommands import the heavy modules only when they run."""

import argparse
import functools
import io
import signal
import sys
from collections.abc import Sequence

from ..base.errors import GpuSchedError
from . import control, jobscript, report, results, run, runs
from .doctor import command as doctor
from .exec import command as execute
from .queue import command as queue


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="charm-gpusched", description="Start, watch and steer Charm4py programs on GPUs."
    )
    # With abbreviations, argparse would refuse a script's own `--n` as ambiguous.
    exact = functools.partial(argparse.ArgumentParser, allow_abbrev=False)
    subparsers = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=exact
    )  # type: ignore[call-overload]
    for module in run, execute, doctor, jobscript, control, runs, results, report, queue:
        module.add_commands(subparsers)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Labels and logs may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code: int = args.handler(args)
        sys.stdout.flush()
    except GpuSchedError as error:
        print(f"charm-gpusched: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _die_of(signal.SIGINT)
    except BrokenPipeError:
        return _die_of(signal.SIGPIPE)
    return code


def _die_of(number: signal.Signals) -> int:
    """End without a traceback, and so that a shell stops the loop or script that called us."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    return 128 + number
