"""Kills a PE that cannot notice that its job is over. Run as a file, with the standard library.

It is a process because the PE may hold the GIL: in a long native call while charmrun is killed, or
in Charm++'s own loop, which retries for ever to send to a host that there is no route to.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import sys
import time

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 1


def start(connection: int, peers: dict[str, str], timeout: float, charmrun: int | None) -> object:
    """In the PE: start its watchdog, and give the process."""
    import subprocess  # Here, so that the watchdog itself starts sooner.

    arguments = json.dumps([os.getpid(), connection, peers, timeout, charmrun])
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[connection],
    )
    with contextlib.suppress(OSError):  # Its start should not slow the first runners' down.
        os.setpriority(os.PRIO_PROCESS, process.pid, 10)
    return process


def watch(
    pe: int, connection: int, peers: dict[str, str], timeout: float, charmrun: int | None
) -> None:
    """`connection` leads to charmrun, whose pid is given if it runs on this host."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    routed = time.monotonic()
    while os.getppid() == pe and not poll.poll(500):
        cut_off = [host for host, address in peers.items() if not _has_route(address)]
        if not cut_off:
            routed = time.monotonic()
        elif time.monotonic() - routed > timeout:
            if charmrun:
                _end_charmrun(charmrun, cut_off[0], timeout)
            break
    time.sleep(_GRACE_SECONDS)  # At a normal end the PE goes by itself, and takes us along.
    if os.getppid() == pe:
        os.kill(pe, signal.SIGKILL)


def _has_route(address: str) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        return probe.connect_ex((address, 1)) == 0  # Sends nothing.


def _end_charmrun(pid: int, host: str, timeout: float) -> None:
    """Its connections may have gone with the interface, so it would wait for ever."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/fd/2", "a") as log:
        cause = f"{socket.gethostname()} has had no route to it for {timeout:g} s (host_timeout)"
        print(f"charm_gpusched: Host {host} is lost: {cause}. The run ends.", file=log)
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGTERM)


if __name__ == "__main__":
    watch(*json.loads(sys.argv[1]))
