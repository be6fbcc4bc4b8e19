"""The `jobscript` command, which prints a SLURM job script for a program."""

import argparse
import os
import sys
from pathlib import Path

from ..base.settings.loading import load_settings
from ..launch.slurm import job_code
from ..launch.slurm.jobscript import TEMPLATES, JobScriptRequest, render
from .form import is_plain_program
from .hosts import positive
from .run import add_program, read_program

_PASSED_ON = {
    "time": "the time limit, as SLURM writes it: 90, 1:30:00 or 2-00:00",
    "mem": "memory on each node, such as 64G",
    "array": "the indices of a job array, such as 0-9",
    **dict.fromkeys(("partition", "account", "qos", "constraint", "job-name"), "as for sbatch"),
}


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    purpose = "print a SLURM job script for a program"
    usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser = subparsers.add_parser("jobscript", help=purpose, description=purpose, usage=usage)
    add = parser.add_argument
    add("--nodes", metavar="N", type=positive, default=1, help="default: 1")
    add("--gpus-per-node", metavar="[TYPE:]G", type=_gpus, default=(None, 1), help="default: 1")
    add("--cpus-per-node", metavar="C", type=positive, help="default: 2 a GPU, and 1 more")
    for name, meaning in _PASSED_ON.items():
        add(f"--{name}", help=meaning)
    add(
        "--sbatch",
        metavar="NAME[=VALUE]",
        action="append",
        default=[],
        help="any other option of sbatch, such as exclusive or mail-type=END; may be repeated",
    )
    add("--template", choices=TEMPLATES, help="default: single_node or multi_node")
    add_program(parser)
    parser.set_defaults(handler=_jobscript)


def _gpus(text: str) -> tuple[str | None, int]:
    kind, _, count = text.rpartition(":")
    return kind or None, positive(count)


def _jobscript(args: argparse.Namespace) -> int:
    argv = read_program(args)
    given = {name: getattr(args, name.replace("-", "_")) for name in _PASSED_ON}
    options = {name: value for name, value in given.items() if value is not None}
    for option in args.sbatch:
        name, equals, value = option.removeprefix("--").partition("=")
        options[name] = value if equals else None
    gpu_type, gpus = args.gpus_per_node
    code = job_code.save(argv, is_plain_program(argv), load_settings()[0].state_dir)
    request = JobScriptRequest(argv, args.nodes, gpus, args.cpus_per_node, options, gpu_type, code)
    script = render(request, str(Path(sys.executable).parent), args.template)
    sys.stdout.buffer.write(os.fsencode(script))
    return 0
