"""Joins a group's runners with Open MPI.

Open MPI connects only processes of one mpiexec. But a runner must stay its own worker's child,
with its GPU and its descriptors, which that mpiexec would close. So rank 0 runs an mpiexec whose
processes are placeholders, and each runner initialises MPI with its placeholder's variables.
Other hosts need Open MPI's daemon: in place of ssh, the first rank there starts it.
"""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...base import ports
from ...base.errors import ConfigError
from ...base.text import describe_exit
from . import open_mpi_relay
from .mpi import import_mpi

_RELAY = [sys.executable, "-I", "-S", open_mpi_relay.__file__]
_MPI_PREFIXES = "OMPI_", "OPAL_", "ORTE_", "PMIX_", "PRTE_"
# With these, mpiexec would ask the batch system for hosts, and start its daemons through it.
_BATCH_SYSTEM_PREFIXES = "SLURM", "PBS_", "LSB_"
_POLL_SECONDS = 0.2


def new_folder_name() -> str:
    """Return an unused path for the folder in which Open MPI keeps a rank's files."""
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
    return f"{parent}/charm-gpusched-{secrets.token_hex(8)}"


class OpenMpiRank:
    """Connects one rank to the others, by taking the place of a process of rank 0's mpiexec."""

    def __init__(self, mpiexec: str, rank: int, address: str, folder: str) -> None:
        self._folder = folder
        self._mpiexec = mpiexec
        self._rank = rank
        self._address = address
        self._password = secrets.token_hex(16)
        self._listener = socket.socket()
        self._mpi: Any = None
        self._started: list[subprocess.Popen[bytes]] = []

    def open_port(self) -> str:
        """Listen for open_mpi_relay.py, and return the address, port and password as JSON."""
        self._mpi = import_mpi()
        self._listener.bind((self._address, 0))
        ports.listen(self._listener)
        self._listener.settimeout(_POLL_SECONDS)
        return json.dumps([*self._listener.getsockname(), self._password])

    def connect(self, offers: Sequence[str]) -> Any:
        """Initialise MPI with the ranks that offer these ports, and return their communicator."""
        ranks = list(map(json.loads, offers))
        # Open MPI tidies up only in MPI_Finalize, which a killed runner never reaches. So its
        # files go into a folder that is removed as soon as all ranks have mapped them.
        folder = self._folder
        os.mkdir(folder, 0o700)
        os.environ.setdefault("OMPI_MCA_sharedfp", "^sm")  # MPI-IO would need the folder later.
        variables = {
            k: v for k, v in os.environ.items() if not k.startswith(_BATCH_SYSTEM_PREFIXES)
        }
        variables |= {"TMPDIR": folder, "PMIX_MCA_gds": "hash"}  # PMIx's store without files.
        variables[open_mpi_relay.RANKS_VARIABLE] = json.dumps(ranks)
        if self._rank == 0:
            Path(folder, "shell").write_text(f'exec {shlex.join(_RELAY)} shell "$@"\n')
            self._start(
                self._mpiexec_command([address for address, _, _ in ranks]), variables, folder
            )
        with self._listener:
            while "command" in (request := self._next_request()):
                self._start(["sh", "-c", request["command"]], variables, folder)
        own = {k: v for k, v in request["environment"].items() if k.startswith(_MPI_PREFIXES)}
        own |= {f"OMPI_MCA_btl_{name}_backing_directory": folder for name in ("sm", "vader")}
        with _temporary_variables(own):  # A task's subprocess must not claim to be this rank.
            self._mpi.Init_thread()
        self._mpi.COMM_WORLD.Barrier()
        shutil.rmtree(folder, ignore_errors=True)
        return self._mpi.COMM_WORLD.Dup()

    def _mpiexec_command(self, addresses: Sequence[str]) -> list[str]:
        command = [
            *(self._mpiexec, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
            *("--leave-session-attached", "--mca", "plm_rsh_no_tree_spawn", "1"),
            # It splits this at blanks and colons, so Python's path cannot stand here.
            *("--mca", "plm_rsh_agent", "sh shell"),
        ]
        for rank, address in enumerate(addresses):
            host = "localhost" if address == self._address else address
            command += "-n", "1", "--host", host, "--wdir", "/", *_RELAY, "rank", str(rank), ":"
        return command[:-1]

    def _start(self, command: list[str], variables: dict[str, str], folder: str) -> None:
        """Start a process, which the reaper will end together with the runner."""
        self._started.append(subprocess.Popen(command, env=variables, cwd=folder))

    def _next_request(self) -> Any:
        """Wait for a relay to bring a command to start, or this rank's environment."""
        while True:
            for process in self._started:
                if (code := process.poll()) is not None:
                    what = "daemon" if self._rank else "mpiexec"
                    raise ConfigError(f"Open MPI's {what} {describe_exit(code)}: see its output.")
            with contextlib.suppress(TimeoutError, ConnectionError):
                connection = ports.accept_with(self._listener, self._password.encode())
                with connection, connection.makefile("rb") as stream:
                    return json.load(stream)


@contextlib.contextmanager
def _temporary_variables(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
