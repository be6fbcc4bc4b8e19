"""The commands that work out a program's PEs: run and plan."""

import argparse
import importlib.util
import itertools
import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

from ..base.errors import ConfigError
from ..base.files import working_directory
from ..base.program.launch_info import LaunchInfo, Restart
from ..base.text import counted, format_size, printable
from ..launch.caller import RUN_OPTIONS
from . import hosts

if TYPE_CHECKING:
    from ..base.model.cluster import Cluster
    from ..launch.layout import Layout
    from ..launch.routes import Route


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    purpose = "run a program with one PE for each GPU, and one more on each host"
    usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
    run = subparsers.add_parser("run", help=purpose, description=purpose, usage=usage)
    hosts.add_options(run)
    run.add_argument("--dry-run", action="store_true", help="print the commands, and run nothing")
    run.add_argument(
        "--form",
        choices=("charm4py", "plain"),
        help="whether the program calls charm.start or makes a Pool (default: by its imports)",
    )
    add_program(run)
    run.set_defaults(handler=_run)

    purpose = "show the PEs, GPUs and cores that `run` would use"
    plan = subparsers.add_parser(
        "plan", help=purpose, description=purpose, usage="%(prog)s [options]"
    )
    hosts.add_options(plan)
    add_program(plan)  # Unused, so that `run` can be changed to `plan` in any command line.
    plan.set_defaults(handler=_plan)


def add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        help="MODULE [ARGS ...]: run a module as `python -m` does, in place of a script",
    )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS ...]",
        help="everything from the script's name on belongs to the script",
    )


def program(args: argparse.Namespace) -> list[str]:
    """What would follow `python`: a script or -m and a module, and then its arguments."""
    argv: list[str] = args.program[1:] if args.program[:1] == ["--"] else args.program
    if args.module is not None:
        # argparse ends an option's words at a `--`, and takes the rest for the script's.
        argv = ["-m", *args.module, *args.program]
    if argv == ["-m"]:
        raise ConfigError("Name the module to run, such as pkg.train, after -m.")
    if not argv:
        raise ConfigError("Name the script to run, such as app.py, after the options.")
    if argv[0].startswith("+") or os.path.basename(argv[0]) in ("python", "python3", "charmrun"):
        raise ConfigError(
            f"Leave {printable(argv[0])} out, and give the script's name first. "
            "The interpreter and the PEs are chosen for you."
        )
    return argv


def check_program_exists(argv: Sequence[str]) -> None:
    here = printable(working_directory())
    if argv[0] != "-m":
        if not os.path.isfile(argv[0]):
            raise ConfigError(f"There is no script {printable(argv[0])} in {here}.")
        return
    # Only the outermost package: to look inside it, Python would run the user's code here.
    top = argv[1].partition(".")[0]
    if not (top and (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top))):
        raise ConfigError(
            f"There is no module {printable(argv[1])}, in {here} or installed. "
            "After -m, give a name such as pkg.train."
        )


def _run(args: argparse.Namespace) -> int:
    from ..launch.form import is_plain
    from ..launch.layout import lay_out
    from ..launch.processes import around_ctrl_z
    from ..launch.supervisor import Supervisor
    from ..runs.records.record import new_run_id
    from ..runs.views import screen

    argv = program(args)
    check_program_exists(argv)
    settings, _ = hosts.read_settings(args)
    if args.form == "plain" or (args.form is None and is_plain(argv)):
        return _run_plain(args, argv)
    with hosts.fleet(args, settings) as fleet:
        surveys = [hello.survey for hello in fleet.greet()]
        layout = lay_out(surveys, settings, args.cpu_workers)
        if args.dry_run:
            print(*map(printable, _commands(layout, fleet.routes, argv)), sep="\n")
            return 0
        run_id = new_run_id()
        variables = {"_CHARM_GPUSCHED_RUN_ID": run_id}
        # The bar reads what PE 0 writes, which over ssh may be on another file system.
        if screen.is_terminal() and fleet.routes[0].node is None:
            with screen.LiveBars(settings.state_dir, run_id) as bars, around_ctrl_z(bars.hidden):
                variables["_CHARM_GPUSCHED_LIVE_BAR"] = "1"
                return Supervisor(fleet, layout, argv, bars).run(variables)
        return Supervisor(fleet, layout, argv, screen.Streams()).run(variables)


def _run_plain(args: argparse.Namespace, argv: Sequence[str]) -> int:
    """Become the script. Its pools start their own PEs, on the hosts that our options name."""
    options = hosts.for_pools(args)
    command = [sys.executable, *argv]
    if args.dry_run:
        print("# A plain program. Its Pool starts the PEs that `charm-gpusched plan` shows.")
        print(printable(shlex.join(command)))
        return 0
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]
    as_charm4py = None if args.form else ["run", "--form=charm4py", *flags, *argv]
    options |= {"pid": os.getpid(), "directory": os.getcwd(), "as_charm4py": as_charm4py}
    os.environ[RUN_OPTIONS] = json.dumps(options)
    if as_charm4py:
        again = [sys.executable, "-m", "charm_gpusched", *as_charm4py]
        os.environ |= LaunchInfo(restart=Restart(os.getpid(), os.getcwd(), again)).as_variable()
    return os.execv(command[0], command)


def _commands(layout: "Layout", routes: "Sequence[Route]", argv: Sequence[str]) -> Iterator[str]:
    from ..launch import charmrun

    shares = ", ".join(f"{len(pes)} on {host}" for host, pes in layout.pes.items())
    yield f"# {counted(layout.total, 'PE')} ({shares}), each of which runs:"
    yield f"#   {shlex.join([sys.executable, *argv])}"
    yield "# charmrun connects them:"
    yield shlex.join(charmrun.command(layout.total, layout.pes))
    yield "# One starter on each host starts them, once `run` has told it where charmrun listens:"
    yield from (shlex.join(route.command) for route in routes)


def _plan(args: argparse.Namespace) -> int:
    from ..launch.layout import lay_out

    settings, _ = hosts.read_settings(args)
    with hosts.fleet(args, settings) as fleet:
        layout = lay_out([hello.survey for hello in fleet.greet()], settings, args.cpu_workers)
    rows = [("HOST", "PE", "ROLE", "GPU", "CORES"), *_plan_rows(layout.cluster)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
    for notice in layout.notices:
        print(printable(notice))
    return 0


def _plan_rows(cluster: "Cluster") -> Iterator[tuple[str, ...]]:
    for host in cluster.hosts:
        yield host.name, str(host.agent_pe), "agent" if host.agent_pe else "scheduler", "-", "-"
        devices = {device.pe: device for device in host.devices}
        for pe in host.worker_pes:
            if (device := devices.get(pe)) is None:
                yield host.name, str(pe), "spare", "-", "-"
                continue
            gpu = device.gpu
            card = f"{gpu.label} ({gpu.name}, {format_size(gpu.memory)})" if gpu else "-"
            yield host.name, str(pe), "worker", card, _as_ranges(device.cores)


def _as_ranges(cores: Sequence[int]) -> str:
    """As taskset writes them: 0-3,8."""
    groups = itertools.groupby(enumerate(cores), lambda pair: pair[1] - pair[0])
    runs = [[core for _, core in group] for _, group in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
