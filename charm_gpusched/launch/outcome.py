"""Decides from a job's events when it is over, and what to tell the user of its end."""

import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..base.model.attempts import shell_status
from ..base.program.launch_info import program_name
from ..base.text import describe_exit, printable
from . import charmrun
from . import messages as m

_SETTLE_SECONDS = 3
"""After a first sign of the end, time for a better explanation or the last output to arrive."""


class RouteClosed(NamedTuple):
    """A route's command has ended, and all that its starters said has been delivered."""

    name: str
    hosts: set[str]
    code: int
    how: str
    """Says how the command ended, and quotes the end of its standard error."""
    advice: str


class PulsesDue(NamedTuple):
    """The launcher has run for another PULSE_SECONDS."""


class RunEnding(NamedTuple):
    exit_code: int
    message: str = ""
    output: bytes = b""
    """What a failed PE printed, to be shown before the message."""


class RunOutcome:
    """Collects the events of one job. It does no I/O."""

    def __init__(self, pes: Mapping[str, range], argv: Sequence[str], host_timeout: float) -> None:
        """`pes` has the PEs of each host, and PE 0's host first."""
        self.signal: int | None = None
        """The first fatal signal that the launcher has received."""
        self.absent_hosts: set[str] = set()
        """Hosts that will never answer again."""
        self._pes = pes
        self._first_host = next(iter(pes))
        self._program = printable(program_name(argv))
        self._host_timeout = host_timeout
        self._connected: set[int] = set()
        self._hosts_with_workers = {host for host in pes if len(pes[host]) > 1}
        self._watched = set(pes)
        """The hosts whose silence no watchdog would notice."""
        self._silence: dict[str, float] = {}
        self._pool_survives = False
        self._exit_codes: list[int] = []
        self._pe_0_has_exited = False
        self._failure: RunEnding | None = None
        self._first_ended: m.PeEnded | None = None
        self._closed: RouteClosed | None = None

    @property
    def unconnected_hosts(self) -> list[str]:
        return [host for host, pes in self._pes.items() if not self._connected.issuperset(pes)]

    def note(self, event: object) -> float | None:
        """Take an event into account. If the job must now end, return within how many seconds."""
        match event:
            case m.Signal(number) if number in m.FATAL_SIGNALS:
                self.signal = self.signal or number
                return m.GRACE_SECONDS
            case m.PeFrame(pe, kind, data):
                return self._note_frame(pe, kind, charmrun.text_of(data))
            case m.Pulse(host, is_suspended):
                self._silence[host] = float("-inf") if is_suspended else 0
            case PulsesDue():
                return self._note_silence()
            case m.NoEcho(host, seconds) if host in self._watched and self._is_too_long(seconds):
                message = (
                    f"No datagram has passed between {host} and {self._first_host} for "
                    f"{self._host_timeout:g} s (host_timeout), so the run ends. Check their "
                    "network. Allow UDP between the hosts."
                )
                self._failure = self._failure or RunEnding(1, message)
                return 0
            case m.PeEnded(pe=0) if 0 not in self._connected:
                # The PEs usually all fail alike, and this one's output has been shown.
                self._first_ended = event
                return 0
            case m.PeEnded(pe=pe) if pe == 0 or self.signal or not self._pool_survives:
                self._first_ended = self._first_ended or event
                return 0 if pe in self._connected else _SETTLE_SECONDS
            case RouteClosed(hosts=hosts):
                self._hosts_with_workers -= hosts
                can_go_on = self._hosts_with_workers and self._first_host not in hosts
                if not (self._pool_survives and can_go_on):
                    self._closed = self._closed or (event if event.code else None)
                    return _SETTLE_SECONDS if self._pool_survives else 0
        return None

    def _note_frame(self, pe: int, kind: str, text: str) -> float | None:
        match kind:
            case charmrun.FIRST:
                self._connected.add(pe)
            case charmrun.WATCHED:
                self._watched, self._host_timeout = {self._first_host}, float(text)
            case charmrun.SURVIVE:
                self._pool_survives = True
            case charmrun.ABSENT:
                self.absent_hosts.add(text)
            case charmrun.ABORT:
                self._failure = self._failure or RunEnding(1, output=f"{text}\n".encode())
                return 0
            case charmrun.ENDING:
                self._exit_codes.append(int(text))
                self._pe_0_has_exited |= pe == 0
                if len(self._exit_codes) >= len(self._connected):
                    return 0
                return _SETTLE_SECONDS if pe == 0 else None  # A PE may be lost during the exit.
        return None

    def _note_silence(self) -> float | None:
        for host in self._watched & self._silence.keys():
            self._silence[host] += m.PULSE_SECONDS
            if self._is_too_long(self._silence[host]):
                # Others may have been cut off with it.
                self.absent_hosts.update(list(self._pes)[1:], [host])
                cause = f"Host {host} has not answered for {self._host_timeout:g} s (host_timeout)"
                self._failure = self._failure or RunEnding(1, f"{cause}, so the run ends.")
                return 0
        return None

    def _is_too_long(self, silence: float) -> bool:
        return silence > self._host_timeout + m.PULSE_SECONDS

    def ending(self) -> RunEnding:
        """Explain the job's end."""
        ended = self._first_ended
        if self._failure:
            return self._failure
        if self._pe_0_has_exited:
            return RunEnding(next(filter(None, self._exit_codes), 0) % 256)
        if ended and ended.pe not in self._connected:
            message = (
                f"{self._program} {describe_exit(ended.code)} on {ended.host} "
                f"(PE {ended.pe}) before charm.start() had started the program."
            )
            # If PE 0 exits with 0, the script has chosen to, as after --help.
            code = shell_status(ended.code) if ended.code or ended.pe else 0
            return RunEnding(code, message, ended.unseen_output)
        if self._closed:
            what = "Cannot start on" if self.unconnected_hosts else "Lost"
            return RunEnding(1, f"{what} {self._closed.name}: {self._closed.how}")
        if ended and (ended.pe, ended.code) == (0, 1):
            return RunEnding(1)  # That is how the pool ends a run, once it has said why.
        if ended:
            return RunEnding(1, f"PE {ended.pe} on {ended.host} {describe_exit(ended.code)}.")
        if hosts := ", ".join(self.unconnected_hosts):
            return RunEnding(1, f"The PEs on {hosts} did not reach charm.start() in time.")
        return RunEnding(1, "The program did not end in time.")


def interruption(number: int) -> BaseException:
    """Return what to raise for a fatal signal, once it has been dealt with."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def how_to_resume(checkpoints: Sequence[str | None]) -> str:
    """Advise on a rerun, given the checkpoint folder of each call."""
    if not any(checkpoints):
        return "A rerun skips finished tasks only in calls that have checkpoint=DIRECTORY."
    saved = printable(", ".join(dict.fromkeys(filter(None, checkpoints))))
    others = "" if all(checkpoints) else " Calls without checkpoint= start over."
    return f"To resume from {saved}, run the same command again.{others}"
