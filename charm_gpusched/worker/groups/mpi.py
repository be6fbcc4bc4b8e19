"""Finds the MPI library, and joins a group's runners through its ports where it can."""

import functools
import importlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...base.errors import ConfigError

_INSTALL = (
    "Run `pip install mpi4py` (the extra `mpi`), and for the library either load your cluster's "
    "MPICH or Open MPI module, or run `pip install mpich`."
)
_VERSION_SECONDS = 20


class MpichRank:
    """Connects one rank through MPI's ports, for MPICH and the libraries that derive from it."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def open_port(self) -> str:
        """Initialise MPI, and return the name of a port at which this rank accepts the others."""
        mpi = import_mpi()
        if not mpi.Is_initialized():
            mpi.Init_thread()
        # MPICH removes its shared memory only in MPI_Finalize, which a killed runner never reaches.
        # The file is for processes of one mpiexec, so no other rank will look for it.
        for path in re.findall(
            r"/dev/shm/mpich_shm_\w+", Path("/proc/self/maps").read_text("latin-1")
        ):
            Path(path).unlink(missing_ok=True)
        try:
            return str(mpi.Open_port())
        except mpi.Exception as error:
            raise ConfigError(
                f"{mpi.get_vendor()[0]} cannot connect separately started processes here, as "
                f"MPI_Open_port failed: {error}. Use MPICH (`pip install mpich`) or Open MPI."
            ) from None

    def connect(self, ports: Sequence[str]) -> Any:
        """Return the communicator of all ranks, which grows by one rank at a time.

        That is because MPICH hangs if several processes connect to one port at the same time.
        """
        comm = import_mpi().COMM_SELF
        if self._rank:
            comm = comm.Accept(ports[self._rank]).Merge(high=True)
        for port in ports[self._rank + 1 :]:
            comm = comm.Connect(port, root=0).Merge(high=False)
        return comm


def find_mpiexec() -> str:
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    mpiexec = shutil.which("mpiexec", path=search)
    if importlib.util.find_spec("mpi4py") is None:
        raise ConfigError(f"mpi=True needs mpi4py and an MPI library. {_INSTALL}")
    if mpiexec is None:
        raise ConfigError(f"mpi=True needs an MPI library, and no mpiexec was found. {_INSTALL}")
    return mpiexec


@functools.cache
def is_open_mpi(mpiexec: str) -> bool:
    try:
        answer = subprocess.run(
            [mpiexec, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_VERSION_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(f"`{mpiexec} --version` hangs, so mpi=True cannot use it.") from None
    return bool(re.search(rb"Open MPI|OpenRTE|open-mpi\.org", answer.stdout + answer.stderr))


def import_mpi() -> Any:
    """Return mpi4py's MPI module, without initialising MPI."""
    try:
        importlib.import_module("mpi4py").rc.initialize = False
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise ConfigError(f"mpi=True needs an MPI library: {error}. {_INSTALL}") from None
    vendor, mpiexec = mpi.get_vendor()[0], find_mpiexec()
    if (vendor == "Open MPI") != is_open_mpi(mpiexec):
        raise ConfigError(
            f"mpi4py has loaded {vendor}, but {mpiexec} belongs to another MPI library. "
            "Keep just one of them in the environment."
        )
    return mpi
