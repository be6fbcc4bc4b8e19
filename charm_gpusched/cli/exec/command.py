"""Declares the options of the `exec` command, and hands them to `file_run`."""

import argparse
from typing import Any

from ...base.errors import ConfigError
from ...base.settings import checks
from ...scheduler.resources import Resources
from .. import hosts


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    purpose = "run a file of shell commands, one a line, each on a GPU"
    usage = "%(prog)s [options] FILE"
    parser = subparsers.add_parser("exec", help=purpose, description=purpose, usage=usage)
    add = parser.add_argument
    add("file", metavar="FILE", help="- reads commands from standard input, as they come")
    add_options_of_a_command(parser)
    add("--checkpoint", metavar="DIR", help="note successes here, and skip those that it has")
    hosts.add_options(parser)
    add("--slurm", metavar="OPTIONS", help="ask SLURM for the GPUs, as '--gpus=1 --time=4:00:00'")
    add("--allocations", metavar="N", type=hosts.positive, help="keep up to N such SLURM jobs")
    add("--dry-run", action="store_true", help="print the commands as they are read, and run none")
    parser.set_defaults(handler=_exec)


def add_options_of_a_command(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpus", metavar="N", type=float, help="for a command: 0, a share as 0.5, or cards")
    add("--gpu-memory", metavar="SIZE", help="what a command needs of a card, such as 10G")
    add("--cpus", metavar="N", type=float, help="cores for a command")
    add("--memory", metavar="SIZE", help="host memory for a command")
    add(
        "--timeout",
        metavar="TIME",
        type=checks.seconds_from_text,
        help="kill a command after this many seconds, or as 30m or 2h",
    )
    add(
        "--retries",
        metavar="N",
        type=int,
        help="run a failed command again up to N times (default: 2, and only after a GPU error)",
    )


def options_of_a_command(given: dict[str, Any]) -> dict[str, Any]:
    """Turn the values of those options into the keywords of a call."""
    resources = Resources(given["gpus"], given["gpu_memory"], given["cpus"], given["memory"])
    others = {name: given.get(name) for name in ("timeout", "retries", "checkpoint")}
    return {"resources": resources, **{k: v for k, v in others.items() if v is not None}}


def _exec(args: argparse.Namespace) -> int:
    from . import file_run

    options = options_of_a_command(vars(args))
    hosts.read_settings(args)
    hosts.pass_on_to_pools(args)
    _check_slurm_options(args)
    return file_run.run(args.file, options, args.dry_run, args.slurm, args.allocations)


def _check_slurm_options(args: argparse.Namespace) -> None:
    if args.slurm is None and args.allocations:
        raise ConfigError(
            "--allocations counts the SLURM jobs that --slurm describes. Give both, as in "
            "--slurm='--gpus=1 --time=4:00:00' --allocations=16."
        )
    if args.slurm is not None and (args.nodelist or args.cpu_workers):
        other = "--nodelist" if args.nodelist else "--cpu-workers"
        raise ConfigError(f"--slurm says where the workers are, and how many. Leave {other} out.")
