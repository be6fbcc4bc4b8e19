"""Running programs on the machines behind the `local` and `two_hosts` fixtures.

    local.driver.set(2)
    assert "done" in local.run(SOURCE, pes=3).output

    program = two_hosts.start(SOURCE, pes=6)
    program.wait_for_output("started")
    two_hosts.network.cut("hostb")
    assert program.wait().returncode != 0
    two_hosts.wait_until_no_process_is_left()

In `env=`, a value of None removes the variable.
"""

import contextlib
import itertools
import os
import shlex
import socket
import subprocess
import sys
import textwrap
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from .conditions import wait_until
from .driver import FakeDriver
from .network import Network

BIN = Path(sys.executable).parent
TESTS = Path(__file__).parents[1]

# Every process of a test inherits this variable, which is how teardown finds it.
MARK = "GPUSCHED_TEST_MARK"

Environment = Mapping[str, object] | None


class Program:
    """A command in a session of its own, with stdout and stderr together in one file."""

    def __init__(self, command: Sequence[object], env: Mapping[str, str], log: Path):
        self._log = log
        with log.open("ab") as file:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.pid = self.process.pid

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def returncode(self) -> int | None:
        return self.process.poll()

    @property
    def charmrun_pid(self) -> int:
        """Of the charmrun binary. `pid` is that of the Python command which started it."""
        children = psutil.Process(self.pid).children
        return wait_until(lambda: [p.pid for p in children() if p.name() == "charmrun"])[0]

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

    def _tail(self) -> str:
        return self.output[-8000:]


class Machines:
    """This machine. Programs run in `directory`, with a state and a configuration of their own."""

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
            [*self.enter(host or self.hosts[0]), "env", "-C", self.directory, *command],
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

    def start_plain(self, source: str, env: Environment = None, args: Sequence = ()) -> Program:
        """Start `source` as a plain script, whose `Pool()` has all the hosts."""
        self.write("app.py", source)
        env = {"PYTHONUNBUFFERED": 1, **(env or {})}
        return self.spawn(*self._plain_command(), "app.py", *args, env=env)

    def cli(self, *args: object, env=None, host=None, timeout=60, check=True) -> Program:
        __tracebackhide__ = True
        return self.spawn("charm-gpusched", *args, env=env, host=host).wait(timeout, check)

    def processes(self) -> list[psutil.Process]:
        """The living processes that this test has started, on any host and however indirectly."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(MARK) == self.environment[MARK]:
                    found.append(process)
        return found

    def wait_until_no_process_is_left(self, timeout: float = 15) -> None:
        __tracebackhide__ = True
        wait_until(
            lambda: not self.processes(),
            timeout,
            lambda: [process.as_dict(["pid", "cmdline"]) for process in self.processes()],
        )

    def close(self) -> None:
        def kill_the_rest() -> bool:
            processes = self.processes()
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return not processes

        for program in self._programs:
            program.process.kill()
            program.process.wait(30)
        wait_until(kill_the_rest)

    def enter(self, host: str) -> list[str]:
        return []

    def _placement(self) -> list[object]:
        return ["++local"]

    def _plain_command(self) -> list[object]:
        return [sys.executable]


class TwoHosts(Machines):
    """Those of a `Network`. charmrun runs on hosta and reaches all through `remote_shell`.

    Like ssh, that shell loses the caller's variables, so `env=` reaches no PE. Use
    `set_login_environment`.
    """

    def __init__(self, root: Path, libraries: Path, network: Network):
        super().__init__(root, libraries, network.hosts)
        self.network = network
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
            login = shlex.join([*self.enter(name), "env", "-i", *variables, "sh", "-c"])
            (self.root / f"login-{name}").write_text(f'exec {login} "$1"\n')

    def enter(self, host: str) -> list[str]:
        return self.network.enter(host)

    def _placement(self) -> list[object]:
        return ["++nodelist", self.nodelist]

    def _plain_command(self) -> list[object]:
        return ["charm-gpusched", "run", "--nodelist", self.nodelist]


def pe_number(process):
    """A forked PE has it in its name, as /proc shows only the variables that it started with."""
    return int(process.name().partition("python-pe")[2] or process.environ()["CmiMyNode"])
