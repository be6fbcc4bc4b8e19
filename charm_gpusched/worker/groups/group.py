"""Joins the runners of a placement group, for torch.distributed, JAX and mpi4py."""

import os
import socket
from collections.abc import Sequence
from typing import Any

from ...base.model.attempts import Rank
from ..protocol import Offer
from .mpi import PortRank, find_mpiexec, is_open_mpi
from .open_mpi import OpenMpiRank


def mpi_launcher() -> list[str]:
    """MPICH connects separately started processes only if each has an mpiexec of its own."""
    mpiexec = find_mpiexec()
    return [] if is_open_mpi(mpiexec) else [mpiexec, "-n", "1"]


class Member:
    def __init__(self, rank: Rank, address: str) -> None:
        self._address = address
        self._mpi: OpenMpiRank | PortRank | None = None
        if rank.mpi and is_open_mpi(mpiexec := find_mpiexec()):
            self._mpi = OpenMpiRank(mpiexec, rank.rank, address)
        elif rank.mpi:
            self._mpi = PortRank(rank.rank)
        self.joins_first = isinstance(self._mpi, OpenMpiRank)
        """Before any code of the user's, which by importing mpi4py would start MPI on its own."""
        self._reserved_port = socket.socket()
        # A rank sees only its own GPUs, and scripts use LOCAL_RANK as the device's index. To them
        # every rank is therefore a node of one process.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", WORLD_SIZE=str(rank.world_size))
        os.environ.update(dict.fromkeys(("RANK", "GROUP_RANK", "NODE_RANK"), str(rank.rank)))

    def offer(self) -> Offer:
        """Where the others can meet this rank."""
        # Held so that no other group gets it. A server that asks for it by number still can.
        self._reserved_port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved_port.bind((self._address, 0))
        mpi_port = self._mpi.open_port() if self._mpi else ""
        return Offer(self._address, self._reserved_port.getsockname()[1], mpi_port)

    def join(self, offers: Sequence[Offer]) -> Any:
        """Set the variables, and give the group's communicator if it asked for one."""
        comm = self._mpi.connect([offer.mpi_port for offer in offers]) if self._mpi else None
        address, port, _ = offers[0]
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        os.environ["JAX_COORDINATOR_ADDRESS"] = f"{address}:{port}"
        return comm

    def release_port(self) -> None:
        """Just before the task, which for a spare may be hours after the join."""
        self._reserved_port.close()
