"""Another user of a test host, who says hello to the ports of the test's own run.

A test host has no other ports, and reaches nothing but the other test hosts. The five bytes are
shorter than any message, so that they are harmless even where they are read.
"""

import json
import sys

from .conditions import wait_until
from .network import ADDRESSES

_AS_NOBODY = """
import encodings.idna, json, os, socket, sys, time
os.setgroups([]); os.setgid(65534); os.setuid(65534)
addresses = [tuple(address) for address in json.loads(sys.argv[1])]
"""
_SEND = """
with socket.socket(type=socket.SOCK_DGRAM) as own:
    own.bind(addresses.pop(0))
    for address in addresses:
        own.sendto(b"hello", address)
"""
_CONNECT = """
silent = [socket.create_connection(address) for address in addresses * 100]
for address in addresses:
    with socket.create_connection(address) as connection:
        connection.sendall(b"hello")
        assert connection.recv(1) == b""
print("connected", flush=True)
time.sleep(600)
"""
_KNOCK = """
with socket.socket(socket.AF_UNIX) as own:
    is_refused = own.connect_ex(addresses[0][0].replace("@", chr(0), 1))
    print("refused" if is_refused else own.recv(1) or "turned away", end="")
"""


def knock(machines, name):
    """Connect to an abstract Unix socket, named as psutil does, and say what has come of it."""
    return _start(machines, None, _KNOCK, [[name]]).wait(check=True).output


def send_hello(machines, host, targets, source=("", 0)):
    """Send a datagram to each target. Return False if the source's port cannot be had."""
    program = _start(machines, host, _SEND, [source, *targets]).wait()
    assert not program.returncode or "Address already in use" in program.output, program.output
    return not program.returncode


def assert_dropped(machines, host, ports, sender, source=("", 0)):
    """Say hello to these ports of a host, and see the kernel drop that at each."""
    assert ports and send_hello(machines, sender, [reachable(host, p) for p in ports], source)

    def spared():
        now = {port.inode: port.dropped_datagrams for port in machines.network.ports(host, "udp")}
        return [port for port in ports if now[port.inode] <= port.dropped_datagrams]

    wait_until(lambda: not spared(), 10, spared)


def stay_connected(machines, host, targets):
    """Be turned away from each TCP port, and then keep many silent connections to each."""
    _start(machines, host, _CONNECT, targets).wait_for_output("connected")


def reachable(host, port):
    """Where a socket of that host can be reached from it."""
    address, number = port.address
    return ADDRESSES[host] if address == "0.0.0.0" else address, number


def _start(machines, host, code, addresses):
    command = sys.executable, "-I", "-S", "-c", _AS_NOBODY + code, json.dumps(addresses)
    return machines.spawn(*command, host=host)
