"""The options by which `run`, `exec`, `plan` and `doctor` choose hosts and GPUs."""

import argparse
import os
import sys
from pathlib import Path

from ..base.errors import ConfigError
from ..base.program.launch_info import LaunchInfo, Restart
from ..base.settings.fields import Settings
from ..base.settings.loading import load_settings
from ..launch.nodelist import read_nodelist
from ..launch.request import HostChoice


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodelist", metavar="FILE", type=Path, help="use these hosts, over ssh")
    parser.add_argument("--nodegroup", metavar="NAME", help="which group of the nodelist")
    parser.add_argument("--devices", metavar="LIST", help="only these GPUs, as hosta:0,hostb:2")
    parser.add_argument(
        "--cpu-workers",
        metavar="N",
        type=positive,
        help="workers on each host if there is no GPU at all (default: by its cores)",
    )


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def read_settings(args: argparse.Namespace) -> tuple[Settings, dict[str, str]]:
    """Return the settings and their origins. `--devices` becomes a variable for the PEs."""
    if args.devices is not None:
        if not args.devices.replace(",", "").strip():
            raise ConfigError("--devices is empty. Name GPUs as in hosta:0,hostb:2.")
        os.environ["CHARM_GPUSCHED_DEVICES"] = args.devices
    return load_settings()


def read_hosts(args: argparse.Namespace) -> HostChoice:
    if args.nodegroup and not args.nodelist:
        raise ConfigError("--nodegroup chooses from a nodelist: give --nodelist too.")
    nodes = read_nodelist(args.nodelist, args.nodegroup) if args.nodelist else []
    return HostChoice(nodes, cpu_workers=args.cpu_workers)


def pass_on_to_pools(args: argparse.Namespace, restart: Restart | None = None) -> None:
    """Make these options hold for each `Pool()` of this process and its children."""
    read_hosts(args)  # A bad nodelist is refused now, and not after a script's imports.
    nodelist = args.nodelist and os.path.abspath(args.nodelist)
    info = LaunchInfo(nodelist=nodelist, nodegroup=args.nodegroup, cpu_workers=args.cpu_workers)
    os.environ.update(info._replace(restart=restart).as_variable())


def tell(notice: str) -> None:
    print(f"charm-gpusched: {notice}", file=sys.stderr)
