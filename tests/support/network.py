"""Hosts on this machine, joined by a switch and cut off from everything else.

Each has its own address, host name, process table, /etc/hosts, /run and /dev/shm. They share the
rest of the file system. The namespaces have no names, so they vanish with their last process.

A host can see and signal only its own processes. The test sees those of all hosts, but under
other pids than the ones that they print or write: `Machines.process` translates.
"""

import contextlib
import ctypes
import ipaddress
import os
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from .conditions import require, wait_until

FIVE_HOSTS = "hosta", "hostb", "hostc", "hostd", "hoste"
HOSTS = FIVE_HOSTS[:2]
ADDRESSES = {host: f"10.77.0.{number}" for number, host in enumerate(FIVE_HOSTS, 1)}
_MACS = {host: f"02:00:00:00:00:0{host[-1]}" for host in FIVE_HOSTS}
_HOST_INIT = sys.executable, "-I", "-S", str(Path(__file__).with_name("host_init.py"))
_CLONE_NEWPID = 0x20000000
_UNCONNECTED, _LISTENING = "07", "0A"


class Port(NamedTuple):
    address: tuple[str, int]
    inode: int
    unread_bytes: int = 0
    dropped_datagrams: int = 0


class Network:
    def __init__(self, directory: Path, hosts: tuple[str, ...] = HOSTS):
        require(os.geteuid() == 0, "the test hosts need root")
        require(shutil.which("ip"), "the test hosts need `ip`, from iproute2")
        self.hosts = hosts
        self._directory = directory
        # These keep the network namespaces, which outlive a crash.
        self._holders: dict[str, subprocess.Popen] = {}
        # Each of these is the parent of a host's init, and ends when all on that host has.
        self._boots: list[subprocess.Popen] = []
        self._inits: dict[str, tuple[subprocess.Popen, psutil.Process]] = {}
        self._started: list[subprocess.Popen] = []

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        keepers = [*self._boots, *self._holders.values()]
        for process in keepers:
            process.stdin.close()
        for process in *self._started, *keepers:  # An init waits until those are collected.
            process.wait(30)
        for process in keepers:
            process.stdout.close()

    def popen(self, host: str, command: Sequence[object], **options) -> subprocess.Popen:
        """Start a command on a host, in `/`, as a child of this process."""
        init = self._inits[host][1].pid
        enter = _enter(init, net="net", uts="uts", mount="mnt")
        with _children_in_the_pid_namespace_of(init):
            process = subprocess.Popen([*enter, *map(str, command)], **options)
        self._started.append(process)
        return process

    def login(self, host: str) -> list[str]:
        """The words that, put before a command on any host, run it on this one, in `/`."""
        return [*_HOST_INIT, "login", str(self._directory / f"{host}.socket")]

    def path(self, host: str, path: str) -> Path:
        """Where this process finds a host's private file or folder, such as its /dev/shm."""
        return Path(f"/proc/{self._inits[host][1].pid}/root{path}")

    def cut(self, host: str = "hostb") -> None:
        """Drop the host's packets at the switch, so that neither side is told."""
        self._shell("switch", f"ip link set dev {host} nomaster")

    def restore(self, host: str = "hostb") -> None:
        self._shell("switch", f"ip link set dev {host} master switch")

    def throttle(self, host: str, rate: str) -> None:
        """Limit what the host sends to a rate such as "1mbit"."""
        self._shell(host, f"tc qdisc add dev eth0 root tbf rate {rate} burst 32kb latency 400ms")

    def unthrottle(self, host: str) -> None:
        self._shell(host, "tc qdisc del dev eth0 root")

    def block_new_tcp_ports(self, host: str) -> None:
        """Leave new connections to the host unanswered, and refuse its own. Old ones go on."""
        self._shell(host, "echo 20000 20999 >/proc/sys/net/ipv4/ip_local_port_range")
        self._shell(host, "ip rule add ipproto tcp sport 20000-20999 blackhole")

    def add_address(self, host: str, address: str) -> None:
        """Give a host a second address, which it then prefers for sending."""
        self._shell(host, f"ip address add {address}/24 dev eth0")
        self._shell(host, f"ip route replace 10.77.0.0/24 dev eth0 src {address}")

    def ports(self, host: str, protocol: str) -> list[Port]:
        """List a host's unconnected "udp" sockets, or its listening "tcp" ones, of IPv4 and 6."""
        found = {}  # By inode, as a table that grows while it is read repeats a row.
        for table in Path(f"/proc/{self._holders[host].pid}/net").glob(f"{protocol}*"):
            for row in table.read_text().splitlines()[1:] if "lite" not in table.name else ():
                _, local, _, state, queues, *_, inode = (fields := row.split())[:10]
                words, port = local.split(":")
                packed = b"".join(bytes.fromhex(w)[::-1] for w in textwrap.wrap(words, 8))
                address = str(ipaddress.ip_address(packed)), int(port, 16)
                if (protocol, state) == ("udp", _UNCONNECTED):
                    found[inode] = Port(address, int(inode), int(queues[9:], 16), int(fields[-1]))
                elif state == _LISTENING:
                    found[inode] = Port(address, int(inode))
        return list(found.values())

    def bytes_sent(self, host: str) -> int:
        counters = Path(f"/proc/{self._holders[host].pid}/net/dev").read_text()
        return int(counters.partition("eth0:")[2].split()[8])

    def crash(self, host: str) -> None:
        """End all of a host's processes, as a power cut does. The others' ARP gets no answer.

        The host starts again at once, empty, but stays cut off until it is restored.
        """
        self.cut(host)
        for other in set(self.hosts) - {host}:
            self._shell(other, f"ip neighbour flush to {ADDRESSES[host]} nud all")
        doomed = self.processes(host)
        self._inits[host][0].stdin.close()  # The kernel kills the rest when the init ends.
        wait_until(lambda: not any(map(_is_alive, doomed)))
        self._boot([host])

    def processes(self, host: str) -> list[psutil.Process]:
        """List the living processes of a host, but for its init."""
        init, found = self._inits[host][1], []
        namespace = os.readlink(f"/proc/{init.pid}/ns/pid")
        for pid in set(psutil.pids()) - {init.pid}:
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{pid}/ns/pid") == namespace:
                    found.append(psutil.Process(pid))
        return list(filter(_is_alive, found))

    def drop_fragments(self) -> None:
        """Drop IP fragments, as some firewalls do, by leaving no memory to reassemble them."""
        for host in self.hosts:
            self._shell(host, "echo 0 >/proc/sys/net/ipv4/ipfrag_low_thresh")
            self._shell(host, "echo 0 >/proc/sys/net/ipv4/ipfrag_high_thresh")

    def fragments_dropped(self) -> int:
        total = 0
        for host in self.hosts:
            counters = Path(f"/proc/{self._holders[host].pid}/net/snmp").read_text().splitlines()
            total += int(dict(zip(*map(str.split, counters[:2]), strict=True))["ReasmFails"])
        return total

    def _build(self) -> None:
        for name in ("switch", *self.hosts):
            # `cat` ends when its pipe closes, even if pytest is killed.
            holder = self._holders[name] = subprocess.Popen(
                ["unshare", "--net", "--uts", "sh", "-c", "echo ready; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            require(holder.stdout.readline(), "this machine does not allow new namespaces")
        names = self._directory / "etc-hosts"
        names.write_text(
            "127.0.0.1 localhost\n" + "".join(f"{ADDRESSES[host]} {host}\n" for host in self.hosts)
        )
        self._shell("switch", "ip link add name switch up type bridge")
        for host in self.hosts:
            cable = f"type veth peer name eth0 netns {self._holders[host].pid}"
            self._shell("switch", f"ip link add name {host} up master switch {cable}")
            self._shell(
                host,
                f"""
                hostname {host}
                ip address add {ADDRESSES[host]}/24 dev eth0
                ip link set dev lo up
                ip link set dev eth0 address {_MACS[host]} up
                """,
            )
            # Without ARP, a cut link gives no "no route to host" and heals at once.
            others = [other for other in self.hosts if other != host]
            lines = [f"ip neighbour add {ADDRESSES[o]} lladdr {_MACS[o]} dev eth0" for o in others]
            self._shell(host, "\n".join(lines))
        self._boot(self.hosts)

    def _boot(self, hosts: Sequence[str]) -> None:
        mounts = f"""
            mount --bind '{self._directory}/etc-hosts' /etc/hosts
            mount -t tmpfs tmpfs /dev/shm
            mount -t tmpfs -o mode=755 tmpfs /run
            exec "$@"
        """
        unshare = "unshare", "--pid", "--kill-child", "--mount-proc", "--propagation=private"
        for host in hosts:
            init = *_HOST_INIT, "serve", self._directory / f"{host}.socket"
            command = *self._enter_network(host), *unshare, "sh", "-ec", mounts, "sh", *init
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._boots.append(subprocess.Popen(command, start_new_session=True, **pipes))
        for host, boot in zip(hosts, self._boots[-len(hosts) :], strict=True):
            require(boot.stdout.readline(), "this machine does not allow new PID namespaces")
            (init,) = psutil.Process(boot.pid).children()
            self._inits[host] = boot, init

    def _enter_network(self, host: str) -> list[str]:
        return _enter(self._holders[host].pid, net="net", uts="uts")

    def _shell(self, host: str, script: str) -> None:
        subprocess.run([*self._enter_network(host), "sh", "-ec", script], check=True, timeout=30)


def _enter(pid: int, **namespaces: str) -> list[str]:
    """Build the words that enter namespaces, each given by nsenter's name and the kernel's."""
    return ["nsenter", *(f"--{kind}=/proc/{pid}/ns/{name}" for kind, name in namespaces.items())]


@contextlib.contextmanager
def _children_in_the_pid_namespace_of(pid: int) -> Iterator[None]:
    """Make this thread's new children start in the PID namespace of another process.

    `nsenter --pid` would instead stand between the test and its program, and get its signals.
    """

    def join(path: str) -> None:
        with open(path) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWPID):
                raise OSError(ctypes.get_errno(), "setns has failed", path)

    join(f"/proc/{pid}/ns/pid")
    try:
        yield
    finally:
        join("/proc/self/ns/pid")


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
