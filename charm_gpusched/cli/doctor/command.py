"""The `doctor` command: its options, the order of its checks, and its output."""

import argparse
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ...base.errors import GpuSchedError
from ...base.model.finding import Finding
from ...base.text import counted, printable
from ...launch.request import LaunchRequest
from .. import hosts

# A setting or a quoted error may hold credentials, as in `env HF_TOKEN=...` or an image's URL.
_SECRETS = re.compile(
    r"""((?:token|secret|passw(?:or)?d|credentials?|key)\w{0,30}=|--(?:token|password)[ ,])"""
    r"""(?:'[^']*'|"[^"]*"|[^\s,]+)|(://)[^\s/@]+(?=@)""",
    re.IGNORECASE,
)


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    purpose = "check the installation, and that each worker really gets its GPU"
    parser = subparsers.add_parser("doctor", help=purpose, description=purpose)
    hosts.add_options(parser)
    parser.add_argument(
        "--checkpoint",
        metavar="DIR",
        type=lambda text: Path(os.path.expanduser(text)).absolute(),
        help="check this folder for checkpoints (default: a new one in the current directory)",
    )
    parser.set_defaults(handler=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    failures = 0
    for finding in _examine(args):
        failures += finding.verdict == "FAIL"
        text = f"{finding.subject}: {finding.detail}\n{finding.fix}"
        lines = _SECRETS.sub(r"\1\2***", text).splitlines()
        shown = "\n      ".join(printable(line.rstrip()) for line in lines)
        print(f"{finding.verdict:6}{shown}", flush=True)
    print(f"\n{counted(failures, 'check')} failed." if failures else "\nReady to run.")
    return 1 if failures else 0


def _examine(args: argparse.Namespace) -> Iterator[Finding]:
    from ...launch.layout import lay_out
    from ...launch.sequence import survey_hosts
    from . import checks

    yield checks.check_versions()
    yield checks.check_python()
    yield (charm4py := checks.check_charm4py())
    yield (mpi := checks.check_mpi())
    yield checks.check_slurm(os.environ)
    subject = "Settings"
    try:
        settings, origins = hosts.read_settings(args)
        lines = [f"{name} = {_shown(getattr(settings, name))} ({o})" for name, o in origins.items()]
        yield Finding("ok", subject, "\n  ".join(["", *lines]))

        yield checks.check_state_folder(settings.state_dir)
        yield checks.check_checkpoint_folder(args.checkpoint, settings.trusted_folders)

        subject = "Hosts"
        where = hosts.read_hosts(args)._replace(cpu_workers=args.cpu_workers or 2)
        request = LaunchRequest(settings, where)
        _, hellos = survey_hosts(request, hosts.tell)
        for hello in hellos:
            yield from checks.check_driver(hello.survey)

        subject = "Test job"
        cluster, notices = lay_out(request, hellos).preview()
        yield from (Finding("note", subject, notice) for notice in notices)
        if charm4py.verdict == "ok":
            folder = checks.nearest_existing(args.checkpoint or Path.cwd())
            yield from checks.check_job(request, cluster, folder, has_mpi=mpi.verdict == "ok")
    except GpuSchedError as error:  # Its message holds the fix.
        yield Finding("FAIL", subject, str(error))


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        value = ",".join(map(str, value)) or None
    return "unset" if value is None else str(value)
