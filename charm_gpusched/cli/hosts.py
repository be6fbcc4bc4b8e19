"""The options by which `run`, `exec`, `plan` and `doctor` choose hosts and GPUs."""

import argparse
import json
import os
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.errors import ConfigError
from ..base.files import working_directory
from ..launch.caller import RUN_OPTIONS

if TYPE_CHECKING:
    from ..base.settings.fields import Settings
    from ..launch.fleet import Fleet
    from ..launch.nodelist import Node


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


def read_settings(args: argparse.Namespace) -> "tuple[Settings, dict[str, str]]":
    """Also leaves `--devices` in the environment, where the PEs will find it."""
    from ..base.settings.loading import load_settings

    if args.devices is not None:
        if not args.devices.replace(",", "").strip():
            raise ConfigError("--devices is empty. Name GPUs as in hosta:0,hostb:2.")
        os.environ["CHARM_GPUSCHED_DEVICES"] = args.devices
    return load_settings()


def read_nodes(args: argparse.Namespace) -> "list[Node]":
    from ..launch.nodelist import read_nodelist

    if args.nodegroup and not args.nodelist:
        raise ConfigError("--nodegroup chooses from a nodelist: give --nodelist too.")
    return read_nodelist(args.nodelist, args.nodegroup) if args.nodelist else []


def for_pools(args: argparse.Namespace) -> dict[str, Any]:
    """What a `Pool` looks for in the variable RUN_OPTIONS."""
    read_nodes(args)  # A bad nodelist is refused now, and not after a script's imports.
    nodelist = args.nodelist and os.path.abspath(args.nodelist)
    return {"nodelist": nodelist, "nodegroup": args.nodegroup, "cpu_workers": args.cpu_workers}


def pass_on_to_pools(args: argparse.Namespace) -> None:
    """Make these options hold for each `Pool()` of this process and its children."""
    os.environ[RUN_OPTIONS] = json.dumps(for_pools(args))


def fleet(args: argparse.Namespace, settings: "Settings") -> "Fleet":
    from ..hosts.slurm_environment import own_environment
    from ..launch.fleet import Fleet
    from ..launch.routes import LaunchSite, choose_routes

    nodes = read_nodes(args)
    origin = LaunchSite(
        socket.gethostname(), working_directory(), sys.executable, own_environment()
    )
    routes = choose_routes(origin, nodes, settings)
    for warning in filter(None, (route.warning for route in routes)):
        print(f"charm-gpusched: {warning}", file=sys.stderr)
    return Fleet(routes)
