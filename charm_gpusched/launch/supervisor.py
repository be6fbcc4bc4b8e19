"""Runs charmrun and the PEs to their end, and says what went wrong if they do not get there."""

import contextlib
import functools
import json
import math
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..base.errors import ConfigError
from ..base.text import describe_exit, printable
from ..hosts.binding.visible_devices import in_slurm_job
from ..runs.records.record import Status, read_status
from ..runs.views.progress import summary_lines
from . import charmrun, processes
from . import charmrun_frames as frames
from .fleet import Closed, Fleet, interruption
from .layout import Layout
from .messages import GRACE_SECONDS, Connected, Ended, Resume, Signal, Start, StartupOutput, Suspend
from .relay import Announced, CharmrunRelay, HostUnreachable
from .routes import Route

_SLOW_START_SECONDS = 30
# After a first sign of trouble, time for a better explanation to arrive.
_SETTLE_SECONDS = 3
_LOST_PE = re.compile(rb"Charmrun> error on request socket.*\n.*\n")


class OutputSink(Protocol):
    """Where the program's standard output and error go."""

    merged: bool
    """Both streams go to one place, so their order matters."""

    def write(self, descriptor: int, data: bytes) -> None: ...


@dataclass(frozen=True)
class _CharmrunEnded:
    code: int


class Supervisor:
    def __init__(
        self,
        fleet: Fleet,
        layout: Layout,
        argv: Sequence[str],
        output: OutputSink,
    ) -> None:
        self._fleet = fleet
        self._layout = layout
        self._argv = tuple(argv)
        self._output = output
        self._unconnected = list(layout.pes)
        self._signal: int | None = None
        self._charmrun_code: int | None = None
        self._first_ended: Ended | None = None
        self._lost: Closed | None = None
        self._deadline = math.inf
        self._environment: dict[str, str] = {}
        self._last_output = b""
        self._survives = False
        self._absent: set[str] = set()
        self._working = {host for host, pes in layout.pes.items() if len(pes) > 1}

    def run(self, environment: Mapping[str, str], timeout: float = math.inf) -> int:
        """The program's exit code. `environment` is added to that of the PEs."""
        self._environment = {**environment, frames.RELAY_VARIABLE: "1"}
        datagram_size = self._layout.settings.datagram_size
        if arguments := charmrun.network_arguments(datagram_size, len(self._layout.pes)):
            self._environment["_CHARM_GPUSCHED_CHARM_ARGS"] = json.dumps(arguments)
        process, contact = self._start_charmrun()
        pumps = [
            processes.pump(pipe, functools.partial(self._show, descriptor))
            for descriptor, pipe in ((1, process.stdout), (2, process.stderr))
            if pipe
        ]
        processes.in_background(lambda: self._fleet.inbox.put(_CharmrunEnded(process.wait())))
        self._deadline = time.monotonic() + timeout
        try:
            charmrun.check_contact(contact, self._layout.pes)
            layout, deliver = self._layout, self._fleet.inbox.put
            self._relay = relay = CharmrunRelay(
                contact, layout.total, layout.settings.host_timeout, deliver
            )
            start = Start(layout.pes, self._argv, relay.contact, self._environment)
            self._fleet.send(start)
            with processes.around_ctrl_z(self._fleet.suspended):
                self._watch(address=contact.split()[0])
        finally:
            process.kill()
            self._fleet.close(self._absent)
        # Whoever reads our output may be slow, but is not worth ignoring a signal for.
        for pump in pumps:
            while pump.is_alive():
                pump.join(1)
                self._take_last_events()
                if self._signal:
                    break
        self._take_last_events()
        self._report_unfinished_work()
        if self._signal:
            raise interruption(self._signal)
        return self._verdict()

    def _report_unfinished_work(self) -> None:
        """PE 0 sums a run up itself, unless it is killed first, as at SLURM's time limit."""
        given = self._environment
        state_dir = Path(given.get("CHARM_GPUSCHED_STATE_DIR") or self._layout.settings.state_dir)
        status = read_status(state_dir, given.get("_CHARM_GPUSCHED_RUN_ID", ""))
        if status and status["state"] != "ended" and (self._signal or self._charmrun_code != 0):
            cause = f"by {signal.Signals(self._signal).name}" if self._signal else "early"
            line = f"Stopped {cause}: {summary_lines(status)[0]} {how_to_resume(status)}"
            if _as_output(line) != self._last_output:
                self._say(line)

    def _start_charmrun(self) -> tuple["subprocess.Popen[bytes]", str]:
        with tempfile.TemporaryDirectory(prefix="charm-gpusched-") as folder:
            process = subprocess.Popen(
                charmrun.command(self._layout.total, self._layout.pes),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if self._output.merged else subprocess.PIPE,
                start_new_session=True,
                preexec_fn=processes.die_with_parent,
            )
            printed = b""
            for data in processes.chunks(process.stdout):
                if contact := charmrun.contact_in(printed := printed + data):
                    return process, contact
        said = (printed + (process.communicate()[1] or b"")).decode(errors="replace").strip()
        raise ConfigError(f"charmrun {describe_exit(process.wait())} at once:\n{said}")

    def _watch(self, address: str) -> None:
        slow_start = time.monotonic() + _SLOW_START_SECONDS
        for event in self._fleet.inbox.events(math.inf):
            if isinstance(event, Signal):
                self._relay.hides_losses &= not event.fatal
                again = event.number == self._signal == signal.SIGINT
                self._fleet.send(Signal(signal.SIGKILL, fatal=True) if again else event)
            self._note(event)
            if event == Signal(signal.SIGTERM, fatal=True) and in_slurm_job(os.environ):
                # If SIGTERM has ended the job script's shell, SLURM kills us in a moment.
                self._report_unfinished_work()
            if self._charmrun_code is not None or time.monotonic() > self._deadline:
                return
            if self._unconnected and time.monotonic() > slow_start:
                slow_start = math.inf
                self._say(
                    f"Still waiting for the PEs on {', '.join(self._unconnected)} to reach "
                    f"charm.start() and connect to {address}. If they cannot reach that address, "
                    "set CHARMRUN_IP to one of this host's that they can."
                )

    def _note(self, event: object) -> None:
        match event:
            case StartupOutput(descriptor, data):
                self._show(descriptor, data)
            case Suspend() | Resume():
                self._fleet.send(event)
            case Connected(host):
                self._unconnected.remove(host)
            case Signal(number, fatal=True):
                self._signal = self._signal or number
                self._end_within(GRACE_SECONDS)
            case Ended(pe=0, connected=False):
                # The PEs usually all fail alike, and this one's output has been shown.
                self._first_ended = event
                self._end_within(0)
            case Announced(frames.SURVIVE):
                self._survives = True
                self._fleet.tolerate_losses()
            case Announced(frames.ABSENT, host):
                self._absent.add(host)
            case HostUnreachable(address) if not self._absent:
                self._say(
                    f"The host at {address} has not answered for "
                    f"{self._layout.settings.host_timeout:g} s (host_timeout), and the pool had "
                    "not started yet, so the run ends."
                )
                self._absent.update(list(self._layout.pes)[1:])  # Or closing would wait for it.
            case Ended(pe=pe) if pe and self._survives:
                pass  # The pool says so, and goes on or ends the run.
            case Closed(route) if self._survives and self._can_do_without(route):
                pass
            case Ended():
                # The PEs that exit because one was killed may be reported before it.
                first = self._first_ended
                if first is None or (first.connected and event.code < 0 <= first.code):
                    self._first_ended = event
                self._end_within(_SETTLE_SECONDS)
            case Closed():
                self._lost = self._lost or (event if event.code else None)
                self._end_within(0 if self._unconnected else _SETTLE_SECONDS)
            case _CharmrunEnded(code):
                self._charmrun_code = code

    def _can_do_without(self, route: Route) -> bool:
        hosts = self._fleet.hosts_on(route)
        self._working -= hosts
        return bool(self._working) and next(iter(self._layout.pes)) not in hosts

    def _take_last_events(self) -> None:
        """What the starters said while they closed. Ends that we caused are not news."""
        for event in self._fleet.inbox.events(0):
            explains_failure = self._charmrun_code and isinstance(event, Ended | Closed)
            if explains_failure or isinstance(event, Signal):
                self._note(event)

    def _verdict(self) -> int:
        ended, code = self._first_ended, self._charmrun_code
        if code == 0:
            return 0
        if ended and not ended.connected:
            self._show(2, ended.unseen_output)
            name = self._argv[1] if self._argv[0] == "-m" else self._argv[0]
            self._say(
                f"{printable(name)} {describe_exit(ended.code)} on "
                f"{ended.host} (PE {ended.pe}) before charm.start() had started the program."
            )
            return _shell_code(ended.code) or int(ended.pe != 0)
        if self._lost:
            self._say(f"Lost {self._lost.route.name}: {self._lost.describe()}")
        elif ended and (ended.code < 0 or code is None):
            self._say(f"PE {ended.pe} on {ended.host} {describe_exit(ended.code)}.")
        elif code is None:
            self._say("The program did not end in time.")
        elif code < 0:
            self._say(f"charmrun {describe_exit(code)}.")
        return _shell_code(code or 1)

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _show(self, descriptor: int, data: bytes) -> None:
        data = _LOST_PE.sub(b"", data) if self._signal else data
        self._last_output = data or self._last_output
        try:
            self._output.write(descriptor, data)
        except BrokenPipeError:
            self._fleet.inbox.put(Signal(signal.SIGTERM, fatal=True))
        except OSError as error:  # A full disk must not pass for a run that printed nothing.
            with contextlib.suppress(OSError):
                os.write(2, f"charm-gpusched: Cannot write output: {error.strerror}.\n".encode())
            self._fleet.inbox.put(Signal(signal.SIGTERM, fatal=True))

    def _say(self, text: str) -> None:
        self._show(2, _as_output(text))


def _as_output(message: str) -> bytes:
    return f"charm-gpusched: {message}\n".encode(errors="replace")


def how_to_resume(status: Status) -> str:
    folders = [job.get("checkpoint") for job in status["jobs"]]
    if not any(folders):
        return "A rerun skips finished tasks only in calls that have checkpoint=DIRECTORY."
    saved = printable(", ".join(dict.fromkeys(filter(None, folders))))
    others = "" if all(folders) else " Calls without checkpoint= start over."
    return f"To resume from {saved}, run the same command again.{others}"


def _shell_code(code: int) -> int:
    return 128 - code if code < 0 else code
