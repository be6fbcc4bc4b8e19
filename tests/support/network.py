"""Hosts on this machine, joined by a switch and cut off from everything else.

Each has its own address, host name, /etc/hosts, /run and /dev/shm. They share the file system
and the process table. The namespaces have no names, so they vanish with their last process.
"""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

from .conditions import require

FIVE_HOSTS = "hosta", "hostb", "hostc", "hostd", "hoste"
HOSTS = FIVE_HOSTS[:2]
ADDRESSES = {host: f"10.77.0.{number}" for number, host in enumerate(FIVE_HOSTS, 1)}
_MACS = {host: f"02:00:00:00:00:0{host[-1]}" for host in FIVE_HOSTS}


class Network:
    def __init__(self, directory: Path, hosts: tuple[str, ...] = HOSTS):
        require(os.geteuid() == 0, "the test hosts need root")
        require(shutil.which("ip"), "the test hosts need `ip`, from iproute2")
        self.hosts = hosts
        self._directory = directory
        self._holders: dict[str, subprocess.Popen] = {}

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for holder in self._holders.values():
            holder.communicate(timeout=30)

    def enter(self, host: str) -> list[str]:
        """The words that, put before a command, run it on a host under the same pid, in `/`."""
        return ["nsenter", f"--target={self._holders[host].pid}", "--net", "--uts", "--mount"]

    def path(self, host: str, path: str) -> Path:
        """Where this process finds a host's private file or folder, such as its /dev/shm."""
        return Path(f"/proc/{self._holders[host].pid}/root{path}")

    def cut(self, host: str = "hostb") -> None:
        """Drop the host's packets at the switch, so that neither side is told."""
        self._shell("switch", f"ip link set dev {host} nomaster")

    def restore(self, host: str = "hostb") -> None:
        self._shell("switch", f"ip link set dev {host} master switch")

    def throttle(self, host: str, rate: str) -> None:
        """Of what the host sends, as in "1mbit"."""
        self._shell(host, f"tc qdisc add dev eth0 root tbf rate {rate} burst 32kb latency 400ms")

    def unthrottle(self, host: str) -> None:
        self._shell(host, "tc qdisc del dev eth0 root")

    def block_new_tcp_ports(self, host: str) -> None:
        """Connections to the host get no answer, and its own are refused. Existing ones go on."""
        self._shell(host, "echo 20000 20999 >/proc/sys/net/ipv4/ip_local_port_range")
        self._shell(host, "ip rule add ipproto tcp sport 20000-20999 blackhole")

    def bytes_sent(self, host: str) -> int:
        counters = Path(f"/proc/{self._holders[host].pid}/net/dev").read_text()
        return int(counters.partition("eth0:")[2].split()[8])

    def crash(self, host: str) -> None:
        """As a power cut does. The others then ask for it by ARP, and get no answer."""
        self.cut(host)
        for other in set(self.hosts) - {host}:
            self._shell(other, f"ip neighbour flush to {ADDRESSES[host]} nud all")
        while doomed := self.processes(host):
            for number in signal.SIGSTOP, signal.SIGKILL:  # So that none sees another die.
                for pid in doomed:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)

    def processes(self, host: str) -> list[int]:
        """All on that host. Only what a test has started can be in its namespace."""
        holder, found = self._holders[host].pid, []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if pid != holder and os.path.samefile(
                    f"/proc/{pid}/ns/net", f"/proc/{holder}/ns/net"
                ):
                    found.append(pid)
        return found

    def drop_fragments(self) -> None:
        """As some firewalls and cloud networks do. The hosts get no memory to reassemble any."""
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
                ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo ready; exec cat"],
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
                mount --bind '{names}' /etc/hosts
                mount -t tmpfs tmpfs /dev/shm
                mount -t tmpfs -o mode=755 tmpfs /run
                ip address add {ADDRESSES[host]}/24 dev eth0
                ip link set dev lo up
                ip link set dev eth0 address {_MACS[host]} up
                """,
            )
            # Without ARP, a cut link gives no "no route to host" and heals at once.
            others = [other for other in self.hosts if other != host]
            lines = [f"ip neighbour add {ADDRESSES[o]} lladdr {_MACS[o]} dev eth0" for o in others]
            self._shell(host, "\n".join(lines))

    def _shell(self, host: str, script: str) -> None:
        subprocess.run([*self.enter(host), "sh", "-ec", script], check=True, timeout=30)
