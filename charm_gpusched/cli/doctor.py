"""The doctor command."""

import argparse
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..core.errors import GpuSchedError
from ..core.text import counted, printable
from . import hosts

if TYPE_CHECKING:
    from ..launch.checks import Finding


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    purpose = "check the installation, and that each worker really gets its GPU"
    parser = subparsers.add_parser("doctor", help=purpose, description=purpose)
    hosts.add_options(parser)
    parser.set_defaults(handler=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    failures = 0
    for finding in _examine(args):
        failures += finding.verdict == "FAIL"
        lines = f"{finding.subject}: {finding.detail}\n{finding.fix}".splitlines()
        print(f"{finding.verdict:6}" + "\n      ".join(map(printable, lines)), flush=True)
    print(f"\n{counted(failures, 'check')} failed." if failures else "\nReady to run.")
    return 1 if failures else 0


def _examine(args: argparse.Namespace) -> "Iterator[Finding]":
    from ..launch import checks
    from ..launch.checks import Finding
    from ..launch.layout import lay_out

    yield checks.check_python()
    yield (charm4py := checks.check_charm4py())
    yield checks.check_mpi()
    yield checks.check_slurm(os.environ)
    subject = "Settings"
    try:
        settings, origins = hosts.read_settings(args)
        lines = [f"{name} = {_shown(getattr(settings, name))} ({o})" for name, o in origins.items()]
        yield Finding("ok", subject, "\n  ".join(["", *lines]))

        subject = "Hosts"
        with hosts.fleet(args, settings) as fleet:
            surveys = [hello.survey for hello in fleet.greet()]
            for survey in surveys:
                yield from checks.check_driver(survey)

            subject = "Test job"
            layout = lay_out(surveys, settings, args.cpu_workers or 2)
            yield from (Finding("note", subject, notice) for notice in layout.notices)
            if charm4py.verdict == "ok":
                yield from checks.check_real_job(fleet, layout, settings)
    except GpuSchedError as error:  # Its message holds the fix.
        yield Finding("FAIL", subject, str(error))


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        value = ",".join(value) or None
    return "unset" if value is None else str(value)
