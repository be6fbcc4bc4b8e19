"""The `charm-gpusched` command, which hands its arguments to one of the subcommands."""

import argparse
import functools
import importlib
import io
import signal
import sys
from collections.abc import Sequence

from ..base.errors import GpuSchedError

_COMMANDS_BY_MODULE = {
    ".run": ["run", "plan"],
    ".exec.command": ["exec"],
    ".doctor.command": ["doctor"],
    ".jobscript": ["jobscript"],
    ".control": ["status", "logs", "stack", "drain", "resume", "cancel", "priority"],
    ".runs": ["runs"],
    ".results": ["results"],
    ".report": ["report"],
    ".queue.command": ["add", "queue", "wait"],
}
"""A command imports only its own module, so that it starts soon. `--help` needs them all."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="charm-gpusched", description="Start, watch and steer Charm4py programs on GPUs."
    )
    # With abbreviations, argparse would refuse a script's own `--n` as ambiguous.
    exact = functools.partial(argparse.ArgumentParser, allow_abbrev=False)
    subparsers = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=exact
    )  # type: ignore[call-overload]
    words = sys.argv[1:] if argv is None else argv
    needed = [name for name, own in _COMMANDS_BY_MODULE.items() if words and words[0] in own]
    for module in needed or _COMMANDS_BY_MODULE:
        importlib.import_module(module, __package__).add_commands(subparsers)
    args = parser.parse_args(_with_slurm_options_attached(words))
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


def _with_slurm_options_attached(words: Sequence[str]) -> list[str]:
    """Turn exec's `--slurm X` into `--slurm=X`, or argparse takes X for an option of its own."""
    attached = list(words)
    while attached[:1] == ["exec"] and "--slurm" in attached[:-1]:
        at = attached.index("--slurm")
        attached[at : at + 2] = [f"--slurm={attached[at + 1]}"]
    return attached


def _die_of(number: signal.Signals) -> int:
    """End without a traceback, and so that a shell stops the loop or script that called us."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    return 128 + number
