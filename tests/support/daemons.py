"""Real sshd and real SLURM on the test hosts. Their clients work only on those hosts."""

import contextlib
import os
import shutil
import signal
import subprocess
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from .conditions import require, wait_until
from .network import Network

GPUS_PER_NODE = 4
CPUS_PER_NODE = 8

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


class _Daemons(contextlib.ExitStack):
    def __init__(self, network: Network, directory: Path, environment: dict[str, str]):
        super().__init__()
        self._network = network
        self._log = directory / "daemons.log"
        self._environment = {"PATH": _PATH, **environment}

    def start(self, host: str, program: str, *args: object) -> subprocess.Popen:
        """Start a daemon. What it leaves running ends with its host."""
        command = shutil.which(program, path=_PATH), *args
        with self._log.open("ab") as log:
            daemon = self._network.popen(
                host, command, env=self._environment, stdout=log, stderr=log
            )
        self.callback(daemon.wait, 30)
        self.callback(daemon.kill)  # Its pid cannot pass to another before we have collected it.
        return daemon

    def wait_until_it_prints(self, text: str, host: str, *command: str) -> None:
        def prints() -> bool:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            process = self._network.popen(host, command, env=self._environment, **pipes)
            return text in process.communicate(timeout=60)[0].decode()

        wait_until(prints, 60, self._log.read_text)


def _require_programs(packages: str, *programs: str) -> None:
    found = all(shutil.which(program, path=_PATH) for program in programs)
    require(found, f"these packages are needed: {packages}")


@contextlib.contextmanager
def sshd(network: Network, directory: Path) -> Iterator[Path]:
    """Yields a folder for the front of PATH, whose `ssh` is the real one with our key."""
    _require_programs("openssh-server openssh-client", "sshd", "ssh", "ssh-keygen")
    key = directory / "key"
    subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", key], check=True, timeout=60)
    (directory / "known_hosts").write_text(f"* {key.with_suffix('.pub').read_text()}")
    (directory / "sshd_config").write_text(
        f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\n"
        # With PAM, root may log in even where its password is locked.
        "UsePAM yes\n"
    )
    client = directory / "bin" / "ssh"
    client.parent.mkdir()
    client.write_text(
        f"#!/bin/sh\nexec {shutil.which('ssh')} -F none -i '{key}' "
        f"-o 'UserKnownHostsFile={directory}/known_hosts' \"$@\"\n"
    )
    client.chmod(0o755)
    with _Daemons(network, directory, {}) as daemons:
        for host in network.hosts:
            network.path(host, "/run/sshd").mkdir(exist_ok=True)
            daemons.start(host, "sshd", "-De", "-f", directory / "sshd_config")
        for host in network.hosts:
            daemons.wait_until_it_prints(host, "hosta", str(client), host, "hostname")
        yield client.parent


class Slurm(os.PathLike):
    """A running SLURM. As a path or a text, it is the value for SLURM_CONF."""

    def __init__(self, daemons: _Daemons, configuration: Path):
        self._daemons = daemons
        self._configuration = configuration
        self._controller = daemons.start("hosta", "slurmctld", "-D")

    def __fspath__(self) -> str:
        return str(self._configuration)

    __str__ = __fspath__

    @contextlib.contextmanager
    def outage(self) -> Iterator[None]:
        """Shut the controller down, and afterwards start it again with its saved state."""
        self._controller.terminate()
        self._controller.wait(60)
        try:
            yield
        finally:
            self._controller = self._daemons.start("hosta", "slurmctld", "-D")
            self._daemons.wait_until_it_prints("is UP", "hosta", "scontrol", "ping")

    @contextlib.contextmanager
    def overload(self) -> Iterator[None]:
        """Stop the controller. Requests time out, and it carries them out afterwards."""
        self._controller.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._controller.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def slurm(network: Network, directory: Path, settings: Sequence[str] = ()) -> Iterator[Slurm]:
    """Start SLURM, with these further lines in slurm.conf. hosta is the controller.

    All hosts are nodes of each partition. A job in `urgent` that needs the room preempts those in
    the default partition at once, and those in `graceful` after ten minutes' notice.
    """
    _require_programs("slurmctld slurmd slurm-client munge", "slurmctld", "slurmd", "munged")
    for number in range(GPUS_PER_NODE):
        (directory / f"nvidia{number}").symlink_to("/dev/null")  # SLURM only counts them.
    gres = f"gpu:a100:{GPUS_PER_NODE},scratch:100"
    nodes = ",".join(network.hosts)
    files = {
        "slurm.conf": f"""
            ClusterName=test
            SlurmctldHost=hosta
            SlurmUser=root
            StateSaveLocation={directory}/state
            SlurmdSpoolDir={directory}/spool-%n
            MailProg=/bin/true
            MpiDefault=none
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/affinity
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
            SlurmdParameters=config_overrides
            GresTypes=gpu,scratch
            NodeName={nodes} CPUs={CPUS_PER_NODE} RealMemory=4000 Gres={gres}
            PartitionName=all Nodes=ALL Default=YES State=UP
            PartitionName=graceful Nodes=ALL GraceTime=600
            PartitionName=urgent Nodes=ALL PriorityTier=2
            PreemptType=preempt/partition_prio
            PreemptMode=CANCEL
        """,
        "gres.conf": f"""
            Name=gpu Type=a100 File={directory}/nvidia[0-{GPUS_PER_NODE - 1}]
            Name=scratch Count=100 Flags=CountOnly
        """,
        "cgroup.conf": "CgroupPlugin=cgroup/v1\n",
    }
    for name, text in files.items():
        more = settings if name == "slurm.conf" else ()
        (directory / name).write_text("\n".join([textwrap.dedent(text), *more, ""]))
    key = directory / "munge.key"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))

    configuration = directory / "slurm.conf"
    with _Daemons(network, directory, {"SLURM_CONF": str(configuration)}) as daemons:
        for host in network.hosts:
            network.path(host, "/run/munge").mkdir(exist_ok=True)
            seed = "--seed-file=/run/munge/seed"
            daemons.start(host, "munged", "--foreground", "--force", f"--key-file={key}", seed)
            daemons.wait_until_it_prints("MUNGE:", host, "munge", "--no-input")
        running = Slurm(daemons, configuration)
        for host in network.hosts:
            daemons.start(host, "slurmd", "-D")
        idle = f"{len(network.hosts)} idle\n"
        daemons.wait_until_it_prints(idle, "hosta", "sinfo", "-h", "-p", "all", "--format=%D %t")
        yield running
