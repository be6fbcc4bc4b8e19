"""The launcher's end of its connections to the starters."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..base.errors import ConfigError
from ..base.text import describe_exit, printable
from . import charmrun, messages, processes
from .messages import Hello, Left, Resume, Signal, Start, Suspend
from .routes import Route

_ANSWER_SECONDS = 180
_CLOSE_SECONDS = 15
_COMPLAINTS_KEPT = 4000
_LOST_TASK = re.compile(rb"^srun: error: (\S+: tasks? [\d,-]+: |Node failure)", re.MULTILINE)
_FATAL_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM


@dataclass(frozen=True)
class Closed:
    """A route's command has ended, and all that it said has been delivered."""

    route: Route
    code: int
    complaints: str
    """The end of its standard error."""

    def describe(self) -> str:
        said = "".join(f"\n  {printable(line)}" for line in self.complaints.splitlines())
        ending = f"{os.path.basename(self.route.command[0])} {describe_exit(self.code)}"
        return ending + (f":{said}" if said else ".")


class _Link:
    def __init__(self, route: Route, deliver: Callable[[object], None]) -> None:
        self.route = route
        self.hellos: list[Hello] = []
        self.left: set[str] = set()
        self.needs_all_hosts = True
        self._complaints = b""
        try:
            self.process = subprocess.Popen(
                route.command,
                env=route.environment,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is ours to pass on: it would just kill ssh.
            )
        except OSError as error:
            raise ConfigError(
                f"{printable(route.command[0])}, which is needed to reach {route.name}, cannot be "
                f"run: {error.strerror}. Install it, or put it on PATH.\n{route.advice}".strip()
            ) from None
        self.reader = processes.in_background(lambda: self._read(deliver))
        self.write(os.fsencode(route.script))

    @property
    def hosts(self) -> set[str]:
        return {hello.survey.host for hello in self.hellos}

    def write(self, data: bytes) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(OSError):  # The reader reports the command's end.
            while data:
                data = data[self.process.stdin.write(data) :]

    def hang_up(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()

    def _read(self, deliver: Callable[[object], None]) -> None:
        def note(data: bytes) -> None:
            self._complaints = (self._complaints + data)[-_COMPLAINTS_KEPT:]
            # srun is told to go on without a node, which is right only once the pool has started.
            if self.needs_all_hosts and _LOST_TASK.search(self._complaints):
                self.needs_all_hosts = False
                self.process.terminate()

        errors = processes.pump(self.process.stderr, note)
        decoder = messages.Decoder()
        for data in processes.chunks(self.process.stdout):
            for message in decoder.feed(data):
                if isinstance(message, Hello):
                    self.hellos.append(message)
                elif isinstance(message, Left):
                    self.left.add(message.host)
                deliver(message)
        code = self.process.wait()
        errors.join(1)  # ssh's ControlPersist keeps it open.
        deliver(Closed(self.route, code, self._complaints.decode(errors="replace").strip()))


class Fleet:
    """A starter on every host. Their messages and this process's signals arrive in `inbox`."""

    def __init__(self, routes: Sequence[Route]) -> None:
        self.inbox = processes.Inbox()
        self.routes = routes
        self._links: list[_Link] = []
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "Fleet":
        for number in (*_FATAL_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def greet(self, more: Sequence[Route] = ()) -> list[Hello]:
        """Start the starters. What they say of their hosts, in the nodelist's or job's order."""
        self.routes = [*self.routes, *more]
        self._links.extend(
            _Link(route, self.inbox.put) for route in self.routes[len(self._links) :]
        )
        for event in self.inbox.events(_ANSWER_SECONDS):
            if isinstance(event, Signal) and event.fatal:
                self._kill_silent_links()
                raise interruption(event.number)
            if isinstance(event, Closed):
                self._kill_silent_links()
                route = event.route
                raise ConfigError(
                    f"Cannot start on {route.name}: {event.describe()}\n{route.advice}".strip()
                )
            if not any(self._silent_links()):
                hellos = [h for link in self._links for h in sorted(link.hellos, key=_node_id)]
                charmrun.check_addresses({hello.survey.host: hello.address for hello in hellos})
                return hellos
        silent = ", ".join(link.route.name for link in self._silent_links())
        self._kill_silent_links()
        raise ConfigError(
            f"No answer from {silent} in {_ANSWER_SECONDS} s. Check that Python and nvidia-smi "
            "run there: a stuck file system or GPU driver does this."
        )

    def send(self, order: Start | Signal | Suspend | Resume) -> None:
        for link in self._links:
            node, local = link.route.node, order
            if node and isinstance(order, Start):
                local = replace(order, argv=(node.path(order.argv[0]), *order.argv[1:]))
            link.write(messages.encode(local))

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self.send(Suspend())
        yield
        self.send(Resume())

    def tolerate_losses(self) -> None:
        for link in self._links:
            link.needs_all_hosts = False

    def hosts_on(self, route: Route) -> set[str]:
        return {host for link in self._links if link.route is route for host in link.hosts}

    def close(self, absent: Collection[str] = ()) -> None:
        """Hang up, and wait until the starters have cleaned their hosts."""
        links, self._links = self._links, []
        for link in links:
            link.hang_up()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for link in links:
            while link.reader.is_alive() and time.monotonic() < deadline:
                # Its command would go on waiting for a host that will never answer.
                if (missing := link.hosts - link.left) and missing.issubset(absent):
                    break
                link.reader.join(0.02)
            link.process.kill()

    def _silent_links(self) -> Iterator[_Link]:
        return (link for link in self._links if len(link.hellos) < link.route.hosts)

    def _kill_silent_links(self) -> None:
        for link in self._silent_links():
            link.process.terminate()

    def _on_signal(self, number: int, _: object) -> None:
        self.inbox.put(Signal(number, fatal=number in _FATAL_SIGNALS))


def interruption(number: int) -> BaseException:
    """What to raise for a fatal signal, once it has been dealt with."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _node_id(hello: Hello) -> int:
    return int(hello.survey.environment.get("SLURM_NODEID", 0))
