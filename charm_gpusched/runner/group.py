"""Joins the runners of a placement group, for torch.distributed, JAX and mpi4py."""

import os
import shutil
import socket
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.errors import ConfigError
from ..core.messages import Rank

_INSTALL = "Install MPICH (`pip install mpich`), or load your cluster's MPICH module."


class Offer(NamedTuple):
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
        self._reserved_port = socket.socket()
        # A rank sees only its own GPUs, and scripts use LOCAL_RANK as the device's index. To them
        # every rank is therefore a node of one process.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", WORLD_SIZE=str(rank.world_size))
        os.environ.update(dict.fromkeys(("RANK", "GROUP_RANK", "NODE_RANK"), str(rank.rank)))

    def offer(self) -> Offer:
        """Where the others can meet this rank."""
        if self._rank.mpi:
            try:
                from mpi4py import MPI
            except (ImportError, RuntimeError) as error:
                raise ConfigError(f"mpi=True needs an MPI library: {error}. {_INSTALL}") from None
            self._mpi = MPI
        # Held until the join, so that no other group gets it.
        self._reserved_port.bind((self._address, 0))
        mpi_port = self._mpi.Open_port() if self._mpi else None
        return Offer(self._address, self._reserved_port.getsockname()[1], mpi_port)

    def join(self, offers: Sequence[Offer]) -> Any:
        """Set the variables, and give the group's communicator if it asked for one."""
        comm = self._connect([offer.mpi_port for offer in offers]) if self._mpi else None
        self._reserved_port.close()
        address, port, _ = offers[0]
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        os.environ["JAX_COORDINATOR_ADDRESS"] = f"{address}:{port}"
        return comm

    def _connect(self, ports: list[str | None]) -> Any:
        """The growing group calls on one rank after another.

        MPICH hangs if several processes connect to one port at the same time.
        """
        rank, comm = self._rank.rank, self._mpi.COMM_SELF
        if rank:
            comm = comm.Accept(ports[rank]).Merge(high=True)
        for port in ports[rank + 1 :]:
            comm = comm.Connect(port, root=0).Merge(high=False)
        return comm
