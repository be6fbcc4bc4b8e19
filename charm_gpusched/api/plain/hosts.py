"""Turns the arguments by which a `Pool` says where its workers are into a launch request."""

import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from ...base.errors import ConfigError
from ...base.program.launch_info import Caller, launch_info
from ...base.settings import checks
from ...base.settings.fields import Settings
from ...hosts.cores import allowed_cores
from ...launch.nodelist import Node, parse_nodelist, read_nodelist
from ...launch.request import HostChoice, LaunchRequest
from .local_sockets import new_path

Words = str | Iterable[str]


MOST_ALLOCATIONS = 500


def choose(
    hosts: Words | None,
    nodelist: str | os.PathLike[str] | None,
    slurm: Words | None,
    allocations: int | None = None,
) -> HostChoice:
    """Check a pool's arguments. Without any, the options of `charm-gpusched run` hold."""
    given = {"hosts": hosts, "nodelist": nodelist, "slurm": slurm}
    if len(names := [name for name, value in given.items() if value is not None]) > 1:
        raise ConfigError(f"{' and '.join(names)} each say where the workers are. Give only one.")
    if allocations is not None and slurm is None:
        raise ConfigError(
            "allocations= counts the SLURM jobs that slurm= describes. Give both, as in "
            "Pool(slurm='--gpus=1 --time=4:00:00', allocations=16)."
        )
    if allocations is not None:
        return HostChoice([], _salloc_options(slurm), allocations=_count_of_jobs(allocations))
    if hosts is not None:
        return HostChoice(_named(hosts))
    if nodelist is not None:
        return HostChoice(read_nodelist(checks.directory(nodelist, "nodelist").expanduser()))
    if slurm is not None:
        return HostChoice([], _salloc_options(slurm))
    run = launch_info()
    nodes = read_nodelist(Path(run.nodelist), run.nodegroup) if run.nodelist else []
    return HostChoice(nodes, cpu_workers=run.cpu_workers)


def launch_request(
    where: HostChoice, settings: Settings, most: int | None, shows_progress: bool, socket_path: str
) -> LaunchRequest:
    """Build what a pool of at most `most` workers asks of its launcher."""
    argv = list(sys.argv) if any(sys.argv) else ["python"]
    caller = Caller(socket_path, argv, vars(settings), os.getpid(), where.allocations, new_path())
    serve = "-m", "charm_gpusched.charm.serve"
    return LaunchRequest(settings, where, serve, most, caller, shows_progress, allowed_cores())


def _named(hosts: Words) -> list[Node]:
    names = hosts.replace(",", " ").split() if isinstance(hosts, str) else _listed(hosts)
    if not names or not all(name.split() == [name] for name in names):
        raise ConfigError(f"hosts={hosts!r} cannot be: give names, as in ['hosta', 'hostb'].")
    try:
        return parse_nodelist("\n".join(f"host {name}" for name in names))
    except ConfigError as error:
        raise ConfigError(f"hosts={hosts!r} cannot be: {str(error).partition(': ')[2]}") from None


def check_allocations(where: HostChoice, most_workers: int | None, settings: Settings) -> None:
    """Raise ConfigError for an argument that cannot hold in a pool whose jobs come and go."""
    if where.allocations and most_workers:
        raise ConfigError(
            "processes and allocations each limit the pool. Leave processes out: the options in "
            "slurm= say how many GPUs each job has."
        )
    if where.allocations and not settings.survive_losses:
        raise ConfigError("allocations= replaces the jobs that end, so it needs survive_losses.")


def _count_of_jobs(allocations: object) -> int:
    count: int = checks.positive_count(allocations, "allocations")
    if count > MOST_ALLOCATIONS:
        raise ConfigError(
            f"allocations={count} is above the limit of {MOST_ALLOCATIONS}. Ask for fewer jobs "
            "with more GPUs each."
        )
    return count


def _salloc_options(slurm: Words | None) -> list[str]:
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
    """Return the words as a list, or an empty list unless all of them are text."""
    listed = list(words) if isinstance(words, Iterable) else []
    return listed if all(isinstance(word, str) for word in listed) else []
