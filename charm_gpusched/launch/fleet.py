"""The launcher's end of its connections to the starters."""

import asyncio
import os
import re
import signal
import subprocess
from collections.abc import Callable, Collection, Sequence

from ..base.errors import ConfigError
from ..base.processes import ulimits
from ..base.text import describe_exit, printable
from .messages import FATAL_SIGNALS, Goodbye, Hello, MessageDecoder, Signal, StartPes, encode
from .outcome import RouteClosed, interruption
from .routes import Route
from .waiting import read_pipe, wait_until

_ANSWER_SECONDS = 180
_CLOSE_SECONDS = 15
_ERROR_BYTES_KEPT = 4000
_LOST_TASK = re.compile(rb"^srun: error: (\S+: tasks? [\d,-]+: |Node failure)", re.MULTILINE)


class _Link:
    """The running command of one route, and the starters behind it."""

    def __init__(self, route: Route, deliver: Callable[[object], None]) -> None:
        self.route = route
        self.hellos: list[Hello] = []
        self.goodbyes: set[str] = set()
        self.needs_all_hosts = True
        self._deliver = deliver
        self._errors = b""
        try:
            with ulimits.naming_limits():
                self.process = subprocess.Popen(
                    route.command,
                    env=route.environment,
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
        self.reading = asyncio.create_task(self._read_to_the_end())

    @property
    def hosts(self) -> set[str]:
        return {hello.survey.host for hello in self.hellos}

    @property
    def has_answered(self) -> bool:
        return len(self.hellos) >= self.route.host_count

    async def introduce(self) -> None:
        loop = asyncio.get_running_loop()
        self._input, _ = await loop.connect_write_pipe(asyncio.Protocol, self.process.stdin)
        self._input.write(os.fsencode(self.route.script) + encode(self.route.introduction))

    def send(self, order: object) -> None:
        if isinstance(order, StartPes) and (node := self.route.node):
            script, *arguments = order.info.argv
            order = order._replace(info=order.info._replace(argv=[node.path(script), *arguments]))
        if not self._input.is_closing():
            self._input.write(encode(order))

    def hang_up(self) -> None:
        self._input.close()
        if not self.has_answered:
            self.process.terminate()  # Nothing may be reading that input yet.

    async def _read_to_the_end(self) -> None:
        process, route = self.process, self.route
        assert process.stdout and process.stderr
        errors = asyncio.create_task(self._read_errors(process.stderr.fileno()))
        await self._read_messages(process.stdout.fileno())
        await wait_until(lambda: process.poll() is not None)
        await wait_until(errors.done, 1)  # ssh's ControlPersist keeps the pipe open.
        lines = self._errors.decode(errors="replace").strip().splitlines()
        said = "".join(f"\n  {printable(line)}" for line in lines)
        how = f"{os.path.basename(route.command[0])} {describe_exit(process.returncode)}"
        how += f":{said}" if said else "."
        self._deliver(RouteClosed(route.name, self.hosts, process.returncode, how, route.advice))

    async def _read_messages(self, pipe: int) -> None:
        decoder = MessageDecoder()
        async for data in read_pipe(pipe):
            for message in decoder.feed(data):
                if isinstance(message, Hello):
                    self.hellos.append(message)
                elif isinstance(message, Goodbye):
                    self.goodbyes.add(message.host)
                else:
                    self._deliver(message)

    async def _read_errors(self, pipe: int) -> None:
        async for data in read_pipe(pipe):
            self._errors = (self._errors + data)[-_ERROR_BYTES_KEPT:]
            # srun is told to go on without a node, which is right only once the pool has started.
            if self.needs_all_hosts and _LOST_TASK.search(self._errors):
                self.needs_all_hosts = False
                self.process.terminate()


class Fleet:
    """A starter on every host. Inside `async with`, it also takes this process's signals."""

    def __init__(self) -> None:
        self.on_event: Callable[[object], None] = self._note_early_failure
        """Gets the starters' messages, each `RouteClosed`, and each `Signal`."""
        self._links: list[_Link] = []
        self._early_failure: BaseException | None = None

    async def __aenter__(self) -> "Fleet":
        numbers = *FATAL_SIGNALS, signal.SIGUSR1, signal.SIGUSR2
        self._old_handlers = {number: signal.getsignal(number) for number in numbers}
        for number, handler in self._old_handlers.items():
            if (number, handler) != (signal.SIGHUP, signal.SIG_IGN):  # As under nohup.
                asyncio.get_running_loop().add_signal_handler(number, self._deliver, Signal(number))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
        for number, handler in self._old_handlers.items():
            asyncio.get_running_loop().remove_signal_handler(number)
            signal.signal(number, handler)

    @property
    def routes(self) -> list[Route]:
        return [link.route for link in self._links]

    @property
    def hellos(self) -> list[Hello]:
        """What the starters have said of their hosts, in the nodelist's or the job's order."""
        return [hello for link in self._links for hello in sorted(link.hellos, key=_node_id)]

    async def greet(self, routes: Sequence[Route]) -> None:
        """Run these routes' commands, and wait until each of their starters has said hello."""

        def silent() -> list[str]:
            return [link.route.name for link in self._links if not link.has_answered]

        for route in routes:
            self._links.append(link := _Link(route, self._deliver))
            await link.introduce()
        await wait_until(lambda: self._early_failure or not silent(), _ANSWER_SECONDS)
        if self._early_failure:
            raise self._early_failure
        if silent():
            raise ConfigError(
                f"No answer from {', '.join(silent())} in {_ANSWER_SECONDS} s. Check that Python "
                "and nvidia-smi run there: a stuck file system or GPU driver does this."
            )

    def send(self, order: object) -> None:
        for link in self._links:
            link.send(order)

    def tolerate_losses(self) -> None:
        for link in self._links:
            link.needs_all_hosts = False

    async def close(self, absent_hosts: Collection[str] = ()) -> None:
        """Hang up, and wait until the starters have cleaned their hosts."""

        def is_over(link: _Link) -> bool:
            # Its command would go on waiting for a host that will never answer.
            missing = link.hosts - link.goodbyes
            return link.reading.done() or (bool(missing) and missing.issubset(absent_hosts))

        links, self._links = self._links, []
        for link in links:
            link.hang_up()
        await wait_until(lambda: all(map(is_over, links)), _CLOSE_SECONDS)
        for link in links:
            link.reading.cancel()
            link.process.kill()

    def _deliver(self, event: object) -> None:
        self.on_event(event)

    def _note_early_failure(self, event: object) -> None:
        if isinstance(event, Signal) and event.number in FATAL_SIGNALS:
            self._early_failure = interruption(event.number)
        elif isinstance(event, RouteClosed) and not self._early_failure:
            message = f"Cannot start on {event.name}: {event.how}\n{event.advice}"
            self._early_failure = ConfigError(message.strip())


def _node_id(hello: Hello) -> int:
    return int(hello.survey.environment.get("SLURM_NODEID", 0))
