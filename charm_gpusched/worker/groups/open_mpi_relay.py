"""Stands in for ssh, and for each rank, under Open MPI's mpiexec. See open_mpi.py.

It is run as a file, with only the standard library:

    open_mpi_relay.py shell ADDRESS COMMAND...   asks the first rank on that host to run the command
    open_mpi_relay.py rank NUMBER                gives that rank this process's environment
"""

import json
import os
import signal
import socket
import sys

RANKS_VARIABLE = "_CHARM_GPUSCHED_MPI_RANKS"
"""The variable that holds each rank's address, port and password, as JSON."""


def main(role: str, target: str, *command: str) -> None:
    ranks = json.loads(os.environ[RANKS_VARIABLE])
    request: dict[str, object]
    if role == "shell":
        address, port, password = next(rank for rank in ranks if rank[0] == target)
        request = {"command": " ".join(command)}  # ssh joins the words in this way too.
    else:
        address, port, password = ranks[int(target)]
        request = {"environment": dict(os.environ)}
    with socket.create_connection((address, port)) as connection:
        connection.sendall((password + json.dumps(request)).encode())
    while True:  # mpiexec ends the job when a process of its own ends.
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
