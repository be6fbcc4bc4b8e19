"""The jobscript command."""

import argparse
import os
import sys
from pathlib import Path

from ..launch.jobscript import TEMPLATES, Request, render
from .hosts import positive
from .run import add_program, program


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    purpose = "print a SLURM job script for a program"
    parser = subparsers.add_parser(
        "jobscript", help=purpose, description=purpose, usage="%(prog)s [options] SCRIPT [ARGS ...]"
    )
    add = parser.add_argument
    add("--nodes", metavar="N", type=positive, default=1, help="default: 1")
    add("--gpus-per-node", metavar="G", type=positive, default=1, help="default: 1")
    add("--cpus-per-node", metavar="C", type=positive, help="default: 2 a GPU, and 1 more")
    add("--time", help="the time limit, as SLURM writes it: 90, 1:30:00 or 2-00:00")
    add("--mem", metavar="SIZE", help="memory on each node, such as 64G")
    for name in "partition", "account", "job-name":
        add(f"--{name}", metavar="NAME")
    add("--template", choices=TEMPLATES, help="default: single_node or multi_node")
    add_program(parser)
    parser.set_defaults(handler=_jobscript)


def _jobscript(args: argparse.Namespace) -> int:
    names = "time", "mem", "partition", "account", "job-name"
    given = {name: getattr(args, name.replace("-", "_")) for name in names}
    request = Request(
        program(args),
        args.nodes,
        args.gpus_per_node,
        args.cpus_per_node,
        {name: value for name, value in given.items() if value is not None},
    )
    script = render(request, str(Path(sys.executable).parent), args.template)
    sys.stdout.buffer.write(os.fsencode(script))
    return 0
