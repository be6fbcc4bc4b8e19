"""Lets only the job's own PEs send to this PE, from before Charm++ reads its first datagram.

Charm++ binds a UDP socket to all interfaces, and Charm4py unpickles what arrives there. Its first
callback comes too late, so the guard intercepts a function that Charm++ calls just after it has
been given every PE's address, and puts a filtered socket in place of the open one.
"""

import contextlib
import errno
import functools
import os
import socket
from collections.abc import Sequence
from typing import NoReturn

from ...base import notices, ports
from ...base.clock import RunningClock
from ...base.errors import ConfigError
from ...base.program.launch_info import launch_info
from ...base.settings.fields import Settings
from ...base.settings.loading import load_settings
from ...launch import charmrun
from . import hooks, libcharm, node_table

is_up = False
"""True once this PE's socket has its filter."""

_LEAST_PATIENCE = 30
_WAY_OUT = (
    "To run without that guard, set trusted_network = true in charm-gpusched.toml. Whoever can "
    "reach these hosts, or log in to one, can then run code as you."
)


@functools.cache
def install() -> None:
    """Call this before `charm.start`. If the guard cannot work, this raises or the job aborts."""
    if "NETSTART" not in os.environ:
        return  # Charm++ opens no socket for a lone PE, or in a build on MPI or OFI.
    if sockets := launch_info().sockets:
        _use_starters_connection(sockets[0])
    settings = Settings()
    with contextlib.suppress(ConfigError):  # The pool reports that, if the program uses it.
        settings = load_settings().settings
    if settings.trusted_network:
        return

    def close_port(arguments: int) -> None:
        try:
            _replace_socket(sockets[1] if sockets else None)
            _expect_datagrams(max(settings.host_timeout, _LEAST_PATIENCE))
        except BaseException as error:  # ctypes would print it, and go on unguarded.
            _abort(_refusal(str(error)))
        libcharm.original(libcharm.AFTER_NODE_TABLE)(arguments)

    has_hook = libcharm.intercept(libcharm.AFTER_NODE_TABLE, close_port)
    if not has_hook or libcharm.variable(libcharm.DATA_SOCKET) is None:
        raise ConfigError(_refusal("this build of Charm++ hides the parts that it needs"))


def _use_starters_connection(connection: int) -> None:
    """Have Charm++ take the connection that this PE has inherited, when it calls for charmrun."""

    def connect(descriptor: int, *_: object) -> int:
        os.dup2(connection, descriptor)
        os.close(connection)
        return 0

    if not (libcharm.uses_charmrun() and libcharm.intercept("connect", connect)):
        raise ConfigError(
            "This is not Charm4py's standard build, which is: pip install charm4py. "
            "For an MPI build, see `charm-gpusched jobscript --template mpi_build`."
        )


def _replace_socket(from_starter: int | None) -> None:
    """Give Charm++ a filtered socket with the same port, bound to the address in the node table.

    Otherwise a host with several addresses might send from one that the other PEs do not admit.
    What the old socket holds is never read: PEs send again what has not been acknowledged.

    A second socket holds the port at all other addresses. Whoever had it at any address of this
    host could send from any other, and so in this PE's name (IP_PKTINFO in ip(7)).
    """
    global is_up
    old = libcharm.copy_of_socket(libcharm.DATA_SOCKET)
    if old is None:
        return  # A build on InfiniBand's verbs.
    if old.type != socket.SOCK_DGRAM or not (table := node_table.addresses()):
        raise ConfigError("this build of Charm++ is not the standard one on UDP")
    own = table[libcharm.variable(libcharm.OWN_NODE).value]
    holder = socket.socket(type=socket.SOCK_DGRAM, fileno=from_starter)
    with old, ports.udp_socket() as new:
        _attach_filter(new, table)
        for unread in old, holder:  # The PEs that were forked from this one keep the old one open.
            ports.admit_only(unread, [])
        _bind_beside(old, holder, new, own)
        holder.detach()
        if not ports.filters_work(own[0]):
            raise ConfigError("its kernel ignores the filters of sockets")
        for buffer in socket.SO_RCVBUF, socket.SO_SNDBUF:  # The kernel doubles what it is told.
            size = old.getsockopt(socket.SOL_SOCKET, buffer) // 2
            new.setsockopt(socket.SOL_SOCKET, buffer, size)
        os.dup2(new.fileno(), libcharm.variable(libcharm.DATA_SOCKET).value)
    is_up = True


def _attach_filter(datagrams: socket.socket, table: Sequence[ports.Address]) -> None:
    try:
        for _ in range(2):  # After a loss it is replaced, which takes room for two.
            ports.admit_only(datagrams, table)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise ConfigError(f"net.core.optmem_max is too low for {len(table):,} PEs") from None
        if error.errno == errno.EINVAL and len(table) > 1000:
            raise ConfigError(f"{len(table):,} PEs are more than its filter can list") from None
        raise


def _bind_beside(
    old: socket.socket, holder: socket.socket, new: socket.socket, address: ports.Address
) -> None:
    """Bind to the old socket's port. SO_REUSEADDR would let other users take it meanwhile."""

    def share_port(is_shared: bool) -> None:
        for each in old, holder, new:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)

    share_port(True)
    holder.bind(old.getsockname())
    try:
        new.bind(address)
    except OSError as error:
        raise ConfigError(
            f"Charm++ would look for this host at {address[0]}, which it cannot use "
            f"({error.strerror}). Unless the network translates that address, correct this host's "
            "line in its /etc/hosts"
        ) from None
    share_port(False)


def _expect_datagrams(seconds: float) -> None:
    """End the job if Charm++ still resends its first datagrams after so long, and so would hang."""
    clock, send = RunningClock(), libcharm.original("sendto")

    def send_or_give_up(*arguments: object) -> int:
        if clock.now() > seconds:
            _abort(
                f"The datagrams of {socket.gethostname()} have not reached the other PEs in "
                f"{seconds:g} s. Allow UDP between the hosts. If the network changes their "
                f"addresses (NAT), it is the guard of the PEs' ports that drops them. {_WAY_OUT}"
            )
        return int(send(*arguments))

    if undo := libcharm.intercept("sendto", send_or_give_up):
        hooks.on_pe_start(undo)


def _refusal(cause: str) -> str:
    return f"The PEs' ports on {socket.gethostname()} cannot be guarded: {cause}. {_WAY_OUT}"


def _abort(message: str) -> NoReturn:
    """Have charmrun or the launcher show a message, and end the job. Our streams lead nowhere."""
    with contextlib.suppress(OSError):
        if connection := libcharm.copy_of_socket(libcharm.CHARMRUN_SOCKET):
            connection.sendall(charmrun.frame(charmrun.ABORT, notices.notice(message).strip()))
    os._exit(1)
