"""Declares the options of the `exec` command, and hands them to `command_queue`."""

import argparse
from typing import Any

from ...base.settings import checks
from ...scheduler.resources import Resources
from .. import hosts


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    purpose = "run a file of shell commands, one a line, each on a GPU"
    usage = "%(prog)s [options] FILE"
    parser = subparsers.add_parser("exec", help=purpose, description=purpose, usage=usage)
    add = parser.add_argument
    add("file", metavar="FILE", help="- reads commands from standard input, as they come")
    add("--gpus", metavar="N", type=float, help="for each command: 0, a share as 0.5, or cards")
    add("--gpu-memory", metavar="SIZE", help="what each command needs of a card, such as 10G")
    add("--cpus", metavar="N", type=float, help="cores for each command")
    add("--memory", metavar="SIZE", help="host memory for each command")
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
    add("--checkpoint", metavar="DIR", help="note successes here, and skip those that it has")
    hosts.add_options(parser)
    add("--dry-run", action="store_true", help="print the commands as they are read, and run none")
    parser.set_defaults(handler=_exec)


def _exec(args: argparse.Namespace) -> int:
    from . import command_queue

    options: dict[str, Any] = {
        "resources": Resources(args.gpus, args.gpu_memory, args.cpus, args.memory),
        "timeout": args.timeout,
        "retries": args.retries,
        "checkpoint": args.checkpoint,
    }
    given = {name: value for name, value in options.items() if value is not None}
    hosts.read_settings(args)
    hosts.pass_on_to_pools(args)
    return command_queue.run(args.file, given, args.dry_run)
