"""Makes a runner a rank of its group: sets the variables that frameworks read, and joins MPI."""

import contextlib
import functools
import os
import socket
from collections.abc import Sequence
from typing import Any

from ...base.model.attempts import Rank
from ...base.ports import LOOPBACK
from ...base.program.interpreter import after_import
from ..protocol import RankAddress
from .mpi import MpichRank, find_mpiexec, is_open_mpi
from .open_mpi import OpenMpiRank


def mpi_launcher() -> list[str]:
    """Return the words to put before the command of a runner that uses MPI."""
    # MPICH connects separately started processes only if each has an mpiexec of its own.
    mpiexec = find_mpiexec()
    return [] if is_open_mpi(mpiexec) else [mpiexec, "-n", "1"]


class GroupMember:
    """One rank's part in forming its group: first `listen`, and then `join`."""

    def __init__(self, rank: Rank, address: str, mpi_folder: str) -> None:
        self.rank, self.world_size = rank.rank, rank.world_size
        self._address = address = address if rank.spans_hosts else LOOPBACK
        self._mpi: OpenMpiRank | MpichRank | None = None
        if rank.mpi and is_open_mpi(mpiexec := find_mpiexec()):
            self._mpi = OpenMpiRank(mpiexec, rank.rank, address, mpi_folder)
        elif rank.mpi:
            self._mpi = MpichRank(rank.rank)
        self.joins_before_script = isinstance(self._mpi, OpenMpiRank)
        """True if the user's code must wait, as by importing mpi4py it would start MPI alone."""
        self._reserved_port = socket.socket()
        # A rank sees only its own GPUs, and scripts use LOCAL_RANK as the device's index. To them
        # every rank is therefore a node of one process.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", WORLD_SIZE=str(rank.world_size))
        os.environ.update(dict.fromkeys(("RANK", "GROUP_RANK", "NODE_RANK"), str(rank.rank)))

    def listen(self) -> RankAddress:
        """Open this rank's ports, and return where the others can reach it."""
        # Holding the port keeps other groups off it. A server that names it can still bind it.
        self._reserved_port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved_port.bind((self._address, 0))
        mpi_port = self._mpi.open_port() if self._mpi else ""
        return RankAddress(self._address, self._reserved_port.getsockname()[1], mpi_port)

    def join(self, offers: Sequence[RankAddress]) -> Any:
        """Connect to the other ranks, and return the group's communicator if it asked for one."""
        comm = self._mpi.connect([offer.mpi_port for offer in offers]) if self._mpi else None
        address, port, _ = offers[0]
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        os.environ["JAX_COORDINATOR_ADDRESS"] = f"{address}:{port}"
        if address == LOOPBACK:  # Left alone, these would all listen on the network.
            for library in "GLOO", "NCCL":
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
            os.environ["JAX_COORDINATOR_BIND_ADDRESS"] = f"{address}:{port}"
            after_import("torch.distributed.rendezvous", functools.partial(_confine_store, port))
        return comm

    def release_port(self) -> None:
        """Free the port just before the task, which for a spare may be hours after the join."""
        self._reserved_port.close()


def _confine_store(group_port: int, rendezvous: Any) -> None:
    """Have `init_process_group` serve its store on loopback, for which it has no option."""
    make_store = rendezvous.TCPStore

    def make_confined_store(*args: Any, **options: Any) -> Any:
        is_server = options.get("is_master") and options.get("port") == group_port
        # PyTorch takes a socket since 2.1. If the port is in use, it shares its earlier server.
        if is_server and "master_listen_fd" in str(make_store.__doc__):
            with contextlib.suppress(OSError):
                options["master_listen_fd"] = socket.create_server((LOOPBACK, group_port)).detach()
        return make_store(*args, **options)

    rendezvous.TCPStore = make_confined_store
