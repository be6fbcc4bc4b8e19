"""What the launcher has to know about charmrun, and about how Charm++ 8's PEs find it."""

import importlib.util
import os
import re
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import psutil

from ..base.errors import ConfigError
from ..base.processes import commands
from ..base.text import describe_exit

CONNECT_SECONDS = 600
"""How long charmrun waits for PEs. The script's imports may be slow on a shared file system."""

_UNFRAGMENTED_DATAGRAM = 1400
"""Fits an Ethernet frame, also inside the usual tunnels. Charm++'s own 9,000 bytes do not."""
_BYTES_IN_FLIGHT = 96_000

_START_SCRIPT = re.compile(rb'NETSTART="\$CmiMyNode ([^"]+)".*\nExit 0\n', re.DOTALL)


def find_binary() -> Path:
    """Find charmrun itself. Its Python wrapper would change the options and swallow signals."""
    spec = importlib.util.find_spec("charmrun")
    if spec and spec.origin and (binary := Path(spec.origin).with_name("charmrun")).exists():
        return binary
    raise ConfigError(
        "This Python has no charmrun. Install Charm4py's standard build: pip install charm4py. "
        "For an MPI build, see `charm-gpusched jobscript --template mpi_build`."
    )


def command(pes: int, hosts: Collection[str]) -> list[str]:
    """Return a command that makes charmrun wait for PEs which it does not start.

    It writes a script that starts a PE into its working directory, and hands that to what it
    takes for mpiexec. With `cat` in that place, the script is the first thing that it prints.
    """
    cat = shutil.which("cat") or "/bin/cat"  # Without one, charmrun would wait in silence.
    only_here = set(hosts) == {socket.gethostname()}
    return [
        *(str(find_binary()), f"+p{pes}", "++quiet", "++timeout", str(CONNECT_SECONDS)),
        *(("++useip", "127.0.0.1") if only_here else ()),
        *("++mpiexec-no-n", "++remote-shell", cat, "/bin/true"),
    ]


def start(
    pes: int, hosts: Collection[str], merge_output: bool
) -> tuple["subprocess.Popen[bytes]", str]:
    """Start charmrun. Return its process, and its *contact*: its address, port and pid."""
    with tempfile.TemporaryDirectory(prefix="charm-gpusched-") as folder:
        process = subprocess.Popen(
            commands.dying_with_us(command(pes, hosts)),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if merge_output else subprocess.PIPE,
            start_new_session=True,
        )
        assert process.stdout is not None
        printed = b""
        while data := os.read(process.stdout.fileno(), 65536):
            if script := _START_SCRIPT.search(printed := printed + data):
                return process, script[1].decode()
    said = (printed + (process.communicate()[1] or b"")).decode(errors="replace").strip()
    raise ConfigError(f"charmrun {describe_exit(process.wait())} at once:\n{said}")


def pe_variables(contact: str, pe: int, pes: int) -> dict[str, str]:
    """Return the variables that charmrun's start script would have set for a PE."""
    return {
        "FROM_CHARMRUN": "1",
        "NETSTART": f"{pe} {contact}",
        "NETMAGIC": contact.split()[2],
        "CmiMyNode": str(pe),
        "CmiNumNodes": str(pes),
        "CmiMyNodeSize": "1",
        "CmiMyForks": "0",
    }


def network_options(datagram_size: int | None, hosts: int) -> list[str]:
    """Return Charm++'s options for UDP. Its defaults hang on a network that drops fragments."""
    if datagram_size is None and hosts == 1:
        return []
    size = datagram_size or _UNFRAGMENTED_DATAGRAM
    # About as many bytes on their way as by default. The count must be a power of two.
    window = 1 << (_BYTES_IN_FLIGHT // size).bit_length() - 1
    return ["+max_dgram_size", str(size), "+window_size", str(window)]


def announced_address() -> str | None:
    """Return the address that Charm++ picks here, or None if that is not one of this host's.

    It takes the only interface's address, or else the host name's, or the first interface's if
    the name stands for loopback. Without an answer for the name, it reaches only this host.
    """
    interfaces = psutil.net_if_stats()
    own = [
        address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
        and not _is_loopback(address.address)
        and (name not in interfaces or "up" in interfaces[name].flags.split(","))
    ]
    if len(own) == 1:
        return own[0]
    try:
        named = socket.gethostbyname(socket.gethostname())
    except OSError:
        return "127.0.0.1"
    if _is_loopback(named):
        return own[0] if own else named
    return named if named in own else None


def check_addresses(addresses: Mapping[str, str | None]) -> None:
    """Refuse hosts whose PEs would announce an address that others cannot reach, and so hang."""
    for host, address in addresses.items():
        if address is None:
            problem = "an address that is not its own"
        elif len(addresses) > 1 and _is_loopback(address):
            problem = f"{address}, where no other host can reach it"
        elif list(addresses.values()).count(address) > 1:
            problem = f"{address}, as would another host"
        else:
            continue
        raise ConfigError(
            f"Charm++ would look for {host} at {problem}. In /etc/hosts on {host}, put the name "
            f"{host} on a line with that host's address on the network."
        )


def check_contact(contact: str, hosts: Collection[str]) -> None:
    address = contact.split()[0]
    if _is_loopback(address) and set(hosts) != {socket.gethostname()}:
        raise ConfigError(
            f"charmrun takes {address} for this host's address, where other hosts cannot reach "
            "it. Set CHARMRUN_IP to this host's address on the network."
        )


def _is_loopback(address: str) -> bool:
    return address.startswith("127.")
