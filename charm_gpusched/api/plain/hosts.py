"""Checks the arguments by which a `Pool` says where its workers are."""

import json
import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ...base.errors import ConfigError
from ...base.settings import checks
from ...base.settings.fields import Settings
from ...hosts.cores import allowed_cores
from ...launch.caller import RUN_OPTIONS
from ...launch.nodelist import Node, parse_nodelist, read_nodelist
from ...launch.request import LaunchRequest

Words = str | Iterable[str]


class Hosts(NamedTuple):
    nodes: list[Node]
    salloc_options: list[str] | None = None
    cpu_workers: int | None = None


def choose(
    hosts: Words | None, nodelist: str | os.PathLike[str] | None, slurm: Words | None
) -> Hosts:
    given = {"hosts": hosts, "nodelist": nodelist, "slurm": slurm}
    if len(names := [name for name, value in given.items() if value is not None]) > 1:
        raise ConfigError(f"{' and '.join(names)} each say where the workers are. Give only one.")
    if hosts is not None:
        return Hosts(_named(hosts))
    if nodelist is not None:
        return Hosts(read_nodelist(checks.directory(nodelist, "nodelist").expanduser()))
    if slurm is not None:
        return Hosts([], _salloc_options(slurm))
    run = json.loads(os.environ.get(RUN_OPTIONS, "{}"))
    nodes = read_nodelist(Path(run["nodelist"]), run["nodegroup"]) if run.get("nodelist") else []
    return Hosts(nodes, cpu_workers=run.get("cpu_workers"))


def _named(hosts: Words) -> list[Node]:
    names = hosts.replace(",", " ").split() if isinstance(hosts, str) else _listed(hosts)
    if not names or not all(name.split() == [name] for name in names):
        raise ConfigError(f"hosts={hosts!r} cannot be: give names, as in ['hosta', 'hostb'].")
    try:
        return parse_nodelist("\n".join(f"host {name}" for name in names))
    except ConfigError as error:
        raise ConfigError(f"hosts={hosts!r} cannot be: {str(error).partition(': ')[2]}") from None


def _salloc_options(slurm: Words) -> list[str]:
    try:
        words = shlex.split(slurm) if isinstance(slurm, str) else _listed(slurm)
    except ValueError:
        words = []
    if not words or not words[0].startswith("-") or {"--", "--no-shell"} & set(words):
        raise ConfigError(
            f"slurm={slurm!r} cannot be: give options for salloc, as in "
            "'--nodes=2 --gpus-per-node=4 --time=1:00:00'."
        )
    return words


def _listed(words: object) -> list[str]:
    """Empty unless all are text."""
    listed = list(words) if isinstance(words, Iterable) else []
    return listed if all(isinstance(word, str) for word in listed) else []


def launch_request(
    where: Hosts, settings: Settings, most_workers: int | None, shows_progress: bool, socket: str
) -> LaunchRequest:
    """Build what a `Pool` asks of its launcher. PE 0 is to connect to the path `socket`."""
    argv = list(sys.argv) if any(sys.argv) else ["python"]
    return LaunchRequest(
        os.getpid(),
        socket,
        argv,
        settings,
        allowed_cores(),
        where.nodes,
        where.salloc_options,
        most_workers,
        where.cpu_workers,
        shows_progress,
    )
