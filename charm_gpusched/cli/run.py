"""The `run` command, and `plan`, which shows what it would start."""

import argparse
import importlib.util
import itertools
import os
import shlex
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.machinery import PathFinder

from ..base.errors import ConfigError
from ..base.files import working_directory
from ..base.model.cluster import Cluster
from ..base.processes import commands
from ..base.program.launch_info import Restart
from ..base.text import counted, format_size, printable
from ..launch.request import LaunchRequest
from . import hosts
from .form import is_plain_program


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


def read_program(args: argparse.Namespace) -> list[str]:
    """Return what would follow `python`: a script or -m and a module, and then its arguments."""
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
    _check_exists(argv)
    return argv


def _check_exists(argv: Sequence[str]) -> None:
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
    argv = read_program(args)
    settings, _ = hosts.read_settings(args)
    if args.form == "plain" or (args.form is None and is_plain_program(argv)):
        return _become_plain_program(args, argv)
    request = LaunchRequest(settings, hosts.read_hosts(args), argv)
    if args.dry_run:
        print(*map(printable, _describe_commands(request)), sep="\n")
        return 0
    return _launch(request)


def _launch(request: LaunchRequest) -> int:
    from ..launch.routes import needs_ssh
    from ..launch.sequence import launch
    from ..launch.supervisor import Console
    from ..runs.views import screen

    nodes = request.hosts.nodes
    # The bars show what PE 0 writes, which over ssh may be on another file system.
    if not screen.is_terminal() or (nodes and needs_ssh(nodes[0], socket.gethostname())):
        return launch(request, Console(screen.Streams().write, hosts.tell))
    with screen.LiveBars(request.settings.state_dir, request.run_id) as bars:
        console = Console(bars.write, hosts.tell, while_stopped=bars.hidden)
        return launch(replace(request, shows_progress=True), console)


def _become_plain_program(args: argparse.Namespace, argv: Sequence[str]) -> int:
    """Replace this process by the script. Its pools start their own PEs, by our options."""
    again = [*commands.running_main("charm_gpusched.cli.main"), "run", "--form=charm4py"]
    restart = Restart(os.getpid(), os.getcwd(), again + sys.argv[2:])
    hosts.pass_on_to_pools(args, None if args.form else restart)
    command = [sys.executable, *argv]
    if args.dry_run:
        print("# A plain program. Its Pool starts the PEs that `charm-gpusched plan` shows.")
        print(printable(shlex.join(command)))
        return 0
    return os.execv(command[0], command)


def _describe_commands(request: LaunchRequest) -> Iterator[str]:
    from ..launch.layout import lay_out
    from ..launch.sequence import survey_hosts

    routes, hellos = survey_hosts(request, hosts.tell)
    layout = lay_out(request, hellos)
    shares = ", ".join(f"{len(pes)} on {host}" for host, pes in layout.pes.items())
    yield f"# {counted(layout.total, 'PE')} ({shares}), each of which runs:"
    yield f"#   {shlex.join([sys.executable, *request.argv])}"
    yield "# One starter on each host starts them, once `run` has told it which are its own:"
    yield from (shlex.join(route.command) for route in routes)


def _plan(args: argparse.Namespace) -> int:
    from ..launch.layout import lay_out
    from ..launch.sequence import survey_hosts

    settings, _ = hosts.read_settings(args)
    request = LaunchRequest(settings, hosts.read_hosts(args))
    _, hellos = survey_hosts(request, hosts.tell)
    cluster, notices = lay_out(request, hellos).preview()
    rows = [("HOST", "PE", "ROLE", "GPU", "CORES"), *_plan_rows(cluster)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
    for notice in notices:
        print(printable(notice))
    return 0


def _plan_rows(cluster: Cluster) -> Iterator[tuple[str, ...]]:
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
    """Write core numbers as taskset does: 0-3,8."""
    groups = itertools.groupby(enumerate(cores), lambda pair: pair[1] - pair[0])
    runs = [[core for _, core in group] for _, group in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
