"""Running programs on the machines behind the `local` and `two_hosts` fixtures.

    local.driver.set(2)
    assert "done" in local.run(SOURCE, pes=3).output

    program = two_hosts.start(SOURCE, pes=6)
    program.wait_for_output("started")
    two_hosts.network.cut("hostb")
    assert program.wait().returncode != 0
    two_hosts.wait_until_no_process_is_left()

In `env=`, a value of None removes the variable.

Send every signal with `kill`, `send_signal` or `signal_group`, which refuse what is not the test's.
A pid that a program prints is its host's: `process(pid, host)` finds it. See also `apps.held`
and `roles`.
"""

import contextlib
import functools
import itertools
import os
import shlex
import signal
import socket
import subprocess
import sys
import textwrap
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from . import fence
from .conditions import wait_until
from .driver import FakeDriver
from .fence import MARK
from .network import Network
from .roles import agents, pid_on_its_host

BIN = Path(sys.executable).parent
TESTS = Path(__file__).parents[1]

_DAEMONS = "sshd", "slurmd", "slurmctld", "slurmscriptd", "slurmstepd", "munged"

Environment = Mapping[str, object] | None


class Program:
    """A command in a session of its own, with stdout and stderr together in one file."""

    def __init__(self, popen: Callable, command: Sequence, env: Mapping[str, str], log: Path):
        self._log = log
        with log.open("ab") as file:
            self._child = popen(
                [str(word) for word in command],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.pid = self._child.pid
        self.process = psutil.Process(self.pid)

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def returncode(self) -> int | None:
        return self._child.poll()

    @property
    def charmrun(self) -> psutil.Process:
        """The charmrun binary. `process` is the Python command which started it."""
        return wait_until(lambda: [p for p in self.process.children() if p.name() == "charmrun"])[0]

    def wait(self, timeout: float = 60, check: bool = False) -> "Program":
        __tracebackhide__ = True
        wait_until(lambda: self.returncode is not None, timeout, self._tail)
        assert not (check and self.returncode), f"Exit code {self.returncode}.\n{self._tail()}"
        return self

    def wait_for_output(self, text: str, timeout: float = 60, count: int = 1) -> None:
        __tracebackhide__ = True

        def printed() -> bool:
            return self.output.count(text) >= count

        wait_until(lambda: printed() or self.returncode is not None, timeout, self._tail)
        assert printed(), f"It ended without printing {text!r}.\n{self._tail()}"

    def close(self) -> None:
        self._child.kill()  # Its pid cannot pass to another before we have collected it.
        self._child.wait(30)

    def _tail(self) -> str:
        return self.output[-8000:]


class Machines:
    """The local machine. Programs run in `directory`, with their own state and configuration."""

    def __init__(self, root: Path, libraries: Path, hosts: Sequence[str] = ()):
        self.hosts = hosts or (socket.gethostname(),)
        self.root = root
        self.directory = root / "work"
        self.directory.mkdir()
        self.state_dir = root / "state"
        self.config_home = root / "config"
        self.driver = FakeDriver(root / "driver", libraries, self.hosts)
        self.environment = {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "HOME": str(root),
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(TESTS),
            "CHARM_GPUSCHED_STATE_DIR": str(self.state_dir),
            "XDG_CONFIG_HOME": str(self.config_home),
            MARK: uuid.uuid4().hex,
            **self.driver.environment,
        }
        self._log_numbers = itertools.count()
        self._programs: list[Program] = []

    def write(self, name: str, text: str) -> Path:
        """Write dedented text into the working directory."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def spawn(self, *command: object, env: Environment = None, host: str | None = None) -> Program:
        """Start any command in the background, by default on the first host."""
        merged = {**self.environment, **(env or {})}
        program = Program(
            functools.partial(self.popen, host or self.hosts[0]),
            ["env", "-C", self.directory, *command],
            {name: str(value) for name, value in merged.items() if value is not None},
            self.root / f"output-{next(self._log_numbers)}.log",
        )
        self._programs.append(program)
        return program

    def start(self, source: str, pes: int, env: Environment = None, args: Sequence = ()) -> Program:
        """Start `source` as app.py under charmrun, in the background."""
        self.write("app.py", source)
        return self.spawn("charmrun", f"+p{pes}", "app.py", *args, *self._placement(), env=env)

    def run(self, source: str, pes: int, env=None, args=(), timeout=60, check=True) -> Program:
        __tracebackhide__ = True
        return self.start(source, pes, env, args).wait(timeout, check)

    def start_plain(
        self, source: str, env: Environment = None, args: Sequence = (), run_options: Sequence = ()
    ) -> Program:
        """Start `source` as a plain script, whose `Pool()` has all the hosts.

        On several hosts that takes `charm-gpusched run`, which gets `run_options`.
        """
        self.write("app.py", source)
        env = {"PYTHONUNBUFFERED": 1, **(env or {})}
        return self.spawn(*self._plain_command(run_options), "app.py", *args, env=env)

    def cli(self, *args: object, env=None, host=None, timeout=60, check=True) -> Program:
        __tracebackhide__ = True
        return self.spawn("charm-gpusched", *args, env=env, host=host).wait(timeout, check)

    def processes(self, host: str | None = None) -> list[psutil.Process]:
        """The living processes that this test has started, however indirectly, on a host or all."""
        return fence.marked(self.environment[MARK])

    def process(self, pid: int, host: str | None = None) -> psutil.Process:
        """The test's living process that knows itself by this pid, by default on the first host."""
        for process in self.processes(host or self.hosts[0]):
            with contextlib.suppress(psutil.NoSuchProcess):
                if pid_on_its_host(process) == pid:
                    return process
        raise psutil.NoSuchProcess(pid, msg="this test has no such process")

    def agent(self, host: str | None = None) -> psutil.Process:
        """The reserved PE of the one run on a host. On the first host that is PE 0."""
        (agent,) = wait_until(lambda: agents(self.processes(host or self.hosts[0])))
        return agent

    def send_signal(self, target: "Program | psutil.Process", number: int) -> None:
        process = target.process if isinstance(target, Program) else target
        fence.send_signal(process, number, self.environment[MARK])

    def kill(self, target: "Program | psutil.Process") -> None:
        self.send_signal(target, signal.SIGKILL)

    def signal_group(self, program: Program, number: int) -> None:
        """Signal a program's whole process group, as a terminal does."""
        fence.signal_group(program.process, number, self.environment[MARK])

    def wait_until_no_process_is_left(self, timeout: float = 15) -> None:
        __tracebackhide__ = True
        wait_until(lambda: not self.leftovers(), timeout, self.leftovers)

    def leftovers(self) -> list[psutil.Process]:
        """The processes that must have gone once the test's runs have ended."""
        return self.processes()

    def close(self) -> None:
        def kill_the_rest() -> bool:
            processes = self.processes()
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self.kill(process)
            return not processes

        for program in self._programs:
            program.close()
        wait_until(kill_the_rest)

    def popen(self, host: str, command: Sequence[object], **options) -> subprocess.Popen:
        return subprocess.Popen(command, **options)

    def _placement(self) -> list[object]:
        return ["++local"]

    def _plain_command(self, run_options: Sequence) -> list[object]:
        return [sys.executable]


class TwoHosts(Machines):
    """The hosts of a `Network`. charmrun runs on hosta and reaches all through `remote_shell`.

    Like ssh, that shell loses the caller's variables, so `env=` reaches no PE. Use
    `set_login_environment`.
    """

    def __init__(self, root: Path, libraries: Path, network: Network):
        super().__init__(root, libraries, network.hosts)
        self.network = network
        self._were_there_before = self._on_the_hosts()
        self.nodelist = self.write(
            "nodes", "group main\n" + "".join(f"host {h}\n" for h in self.hosts)
        )
        self.remote_shell = root / "remote-shell"
        self.remote_shell.write_text(
            "#!/bin/sh\n"
            "host=$1; shift\n"
            'while [ "$1" = -l ] || [ "$1" = -o ]; do shift 2; done\n'
            f'exec sh "{root}/login-$host" "$*"\n'
        )
        self.remote_shell.chmod(0o755)
        self.environment["CONV_RSH"] = str(self.remote_shell)
        self.set_login_environment({})

    def set_login_environment(self, env: Environment, host: str | None = None) -> None:
        """Choose what a login to a host, or to either, finds beside the test's own variables."""
        merged = {**self.environment, **env}
        variables = [f"{name}={value}" for name, value in merged.items() if value is not None]
        for name in [host] if host else self.hosts:
            login = shlex.join([*self.network.login(name), "env", "-i", *variables, "sh", "-c"])
            (self.root / f"login-{name}").write_text(f'exec {login} "$1"\n')

    def processes(self, host: str | None = None) -> list[psutil.Process]:
        everywhere = super().processes()
        return [p for p in self.network.processes(host) if p in everywhere] if host else everywhere

    def leftovers(self) -> list[psutil.Process]:
        # What the real sshd starts has no mark, so anything new on a host counts too.
        found = set(self.processes())
        for process in self._on_the_hosts() - self._were_there_before:
            with contextlib.suppress(psutil.NoSuchProcess):
                if not process.name().startswith(_DAEMONS):
                    found.add(process)
        return list(found)

    def popen(self, host: str, command: Sequence[object], **options) -> subprocess.Popen:
        return self.network.popen(host, command, **options)

    def _on_the_hosts(self) -> set[psutil.Process]:
        return {process for host in self.hosts for process in self.network.processes(host)}

    def _placement(self) -> list[object]:
        return ["++nodelist", self.nodelist]

    def _plain_command(self, run_options: Sequence) -> list[object]:
        return ["charm-gpusched", "run", *run_options, "--nodelist", self.nodelist]
