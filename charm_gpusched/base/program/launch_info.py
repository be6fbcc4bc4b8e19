"""The one message from our launcher to the program that it starts, kept in one variable."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

VARIABLE = "_CHARM_GPUSCHED_LAUNCH"
"""Holds a `LaunchInfo` as a JSON object. A PE's bootstrap reads it too, without this module."""


class Caller(NamedTuple):
    """The plain program whose `Pool` the PEs serve."""

    socket_path: str
    argv: list[str]
    settings: Mapping[str, Any]
    pid: int
    allocations: int | None = None
    """The most SLURM jobs that the pool may have at once, if they come and go."""
    hub_path: str = ""
    """The Unix socket at which those jobs reach the scheduler."""


class Restart(NamedTuple):
    """How to start a program again that `run` took for a plain one, if it calls `charm.start`."""

    pid: int
    """The program's process. Its children inherit the variable, but must not restart."""
    directory: str
    command: list[str]


class LaunchInfo(NamedTuple):
    """What a process is told about its start. Without our launcher, all has its default."""

    run_id: str | None = None
    """Set in every PE that our launcher has started."""
    argv: Sequence[str] = ()
    """What would follow `python` on the command line of a PE's program."""
    charm_options: Sequence[str] = ()
    """Options for Charm++, which the program does not see."""
    shows_progress: bool = False
    """True if the launcher or the caller draws progress bars, so that PE 0 need print none."""
    granted_gpus: int | None = None
    """The number of GPUs that SLURM granted the job on all its nodes, if scontrol told."""
    caller: Caller | None = None
    """Set in the PEs of the plain form."""
    allocation: int = 0
    """The number of the allocation that these PEs are, if they join another job's scheduler."""
    netstart: str | None = None
    """The NETSTART variable of the PE that this is meant for. None for a plain program."""
    sockets: Sequence[int] = ()
    """The descriptors that a PE's starter has made: a connection to it, and a UDP socket."""
    nodelist: str | None = None
    """An option of `run` or `exec` that holds for each `Pool()` under it, as do the next two."""
    nodegroup: str | None = None
    cpu_workers: int | None = None
    restart: Restart | None = None

    def as_variable(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self._asdict(), default=str)}


def launch_info() -> LaunchInfo:
    """Return what the launcher has told this process."""
    info = LaunchInfo(**json.loads(os.environ.get(VARIABLE, "{}")))
    if info.netstart != os.environ.get("NETSTART"):
        return LaunchInfo()  # It was inherited from another run, whose program started this one.
    caller, restart = info.caller and Caller(*info.caller), info.restart and Restart(*info.restart)
    return info._replace(caller=caller, restart=restart)


def program_name(argv: Sequence[str]) -> str:
    """Return the script or the module that a `LaunchInfo.argv` runs."""
    return argv[1] if argv[0] == "-m" else argv[0]


def restart_if_taken_for_plain() -> None:
    """Call at `charm.start`. `run` goes by imports, and cannot see an installed package's."""
    restart = launch_info().restart
    if restart and restart.pid == os.getpid():
        del os.environ[VARIABLE]
        sys.stdout.flush()
        os.chdir(restart.directory)
        os.execv(restart.command[0], restart.command)
