"""Joins the runners of a placement group, for torch.distributed, JAX and mpi4py."""

import os
import shutil
import socket
import sys
from typing import Any, NamedTuple

from ..core.errors import ConfigError
from ..core.messages import Rank

_INSTALL = "Install MPICH (`pip install mpich`), or load your cluster's MPICH module."


class Rendezvous(NamedTuple):
    address: str
    port: int
    mpi_port: str | None


def mpi_launcher() -> list[str]:
    """MPICH connects separately started processes only if each has an mpiexec of its own."""
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    mpiexec = shutil.which("mpiexec", path=search)
    if mpiexec is None:
        raise ConfigError(f"mpi=True needs an MPI library, and no mpiexec was found. {_INSTALL}")
    return [mpiexec, "-n", "1"]


class Member:
    def __init__(self, rank: Rank, address: str) -> None:
        self._rank = rank
        self._address = address
        self._mpi: Any = None
        self._port_keeper = socket.socket()
        # A rank sees only its own GPUs, and scripts use LOCAL_RANK as the device's index. To them
        # every rank is therefore a node of one process.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", WORLD_SIZE=str(rank.world_size))
        os.environ.update(dict.fromkeys(("RANK", "GROUP_RANK", "NODE_RANK"), str(rank.rank)))

    def offer(self) -> Rendezvous:
        """Where the others can meet this rank. Only rank 0's offer is taken."""
        if self._rank.mpi:
            try:
                from mpi4py import MPI
            except (ImportError, RuntimeError) as error:
                raise ConfigError(f"mpi=True needs an MPI library: {error}. {_INSTALL}") from None
            self._mpi = MPI
        self._port_keeper.bind(
            (self._address, 0)
        )  # Held until the join, so no other group gets it.
        mpi_port = self._mpi.Open_port() if self._mpi and not self._rank.rank else None
        return Rendezvous(self._address, self._port_keeper.getsockname()[1], mpi_port)

    def join(self, rendezvous: Rendezvous) -> Any:
        """Set the variables, and give the group's communicator if it asked for one."""
        comm = self._connect(rendezvous.mpi_port) if self._mpi else None
        self._port_keeper.close()
        address, port, _ = rendezvous
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        os.environ["JAX_COORDINATOR_ADDRESS"] = f"{address}:{port}"
        return comm

    def _connect(self, port: str | None) -> Any:
        """Rank 0 and whoever has joined it accept one newcomer after another."""
        comm = self._mpi.COMM_SELF
        if self._rank.rank:
            comm = comm.Connect(port).Merge(high=True)
        while comm.size < self._rank.world_size:
            comm = comm.Accept(port, root=0).Merge(high=False)
        return comm.Split(0, key=self._rank.rank)
