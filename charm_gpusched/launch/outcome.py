"""Decides from a job's events when it is over, and what to tell the user of its end."""

import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..base.text import describe_exit, printable
from . import charmrun_frames as frames
from .messages import FATAL_SIGNALS, GRACE_SECONDS, PeEnded, Signal

_SETTLE_SECONDS = 3
"""After a first sign of trouble, time for a better explanation to arrive."""


class RouteClosed(NamedTuple):
    """A route's command has ended, and all that its starters said has been delivered."""

    name: str
    hosts: set[str]
    code: int
    how: str
    """Says how the command ended, and quotes the end of its standard error."""
    advice: str


class PeConnected(NamedTuple):
    """A PE has reached `charm.start`, and the relay."""

    pe: int


class PoolNotice(NamedTuple):
    """A frame that PE 0 has sent to the relay. charmrun_frames.py has the kinds."""

    kind: str
    text: str


class HostUnreachable(NamedTuple):
    """A PE's host has not answered the relay's probes for `seconds`."""

    pe: int
    address: str
    seconds: float


class RunEnding(NamedTuple):
    exit_code: int
    message: str = ""
    output: bytes = b""
    """What a failed PE printed, to be shown before the message."""


class RunOutcome:
    """Collects the events of one job. It does no I/O."""

    def __init__(self, pes: Mapping[str, range], argv: Sequence[str]) -> None:
        """`pes` has the PEs of each host, and PE 0's host first."""
        self.signal: int | None = None
        """The first fatal signal that the launcher has received."""
        self.absent_hosts: set[str] = set()
        """Hosts that will never answer again."""
        self._pes = pes
        self._program = argv[1] if argv[0] == "-m" else argv[0]
        self._connected: set[int] = set()
        self._hosts_with_workers = {host for host in pes if len(pes[host]) > 1}
        self._pool_survives = False
        self._first_ended: PeEnded | None = None
        self._closed: RouteClosed | None = None
        self._unreachable: HostUnreachable | None = None

    @property
    def unconnected_hosts(self) -> list[str]:
        return [host for host, pes in self._pes.items() if not self._connected.issuperset(pes)]

    def note(self, event: object) -> float | None:
        """Take an event into account. If the job must now end, return within how many seconds."""
        match event:
            case Signal(number) if number in FATAL_SIGNALS:
                self.signal = self.signal or number
                return GRACE_SECONDS
            case PeConnected(pe):
                self._connected.add(pe)
            case PoolNotice(frames.SURVIVE):
                self._pool_survives = True
            case PoolNotice(frames.ABSENT, host):
                self.absent_hosts.add(host)
            case HostUnreachable() if self._unreachable is None:
                self._unreachable = event
                # Others may have been cut off with it.
                self.absent_hosts.update(list(self._pes)[1:], [self._host_of(event.pe)])
                return _SETTLE_SECONDS
            case PeEnded(pe=0) if 0 not in self._connected:
                # The PEs usually all fail alike, and this one's output has been shown.
                self._first_ended = event
                return 0
            case PeEnded(pe=pe) if pe == 0 or not self._pool_survives:
                # The PEs that exit because one was killed may be reported before it.
                first = self._first_ended
                if first is None or (first.pe in self._connected and event.code < 0 <= first.code):
                    self._first_ended = event
                return _SETTLE_SECONDS
            case RouteClosed(hosts=hosts):
                self._hosts_with_workers -= hosts
                can_go_on = self._hosts_with_workers and self._host_of(0) not in hosts
                if not (self._pool_survives and can_go_on):
                    self._closed = self._closed or (event if event.code else None)
                    return 0 if self.unconnected_hosts else _SETTLE_SECONDS
        return None

    def ending(self, charmrun_code: int | None) -> RunEnding:
        """Explain the job's end. `charmrun_code` is None if charmrun had to be killed."""
        ended, code = self._first_ended, _shell_code(charmrun_code or 1)
        if charmrun_code == 0:
            return RunEnding(0)
        if lost := self._unreachable:
            host = f"Host {self._host_of(lost.pe)} at {lost.address}"
            silence = f"has not answered for {lost.seconds:g} s (host_timeout)"
            return RunEnding(code, f"{host} {silence}, so the run ends.")
        if ended and ended.pe not in self._connected:
            message = (
                f"{printable(self._program)} {describe_exit(ended.code)} on {ended.host} "
                f"(PE {ended.pe}) before charm.start() had started the program."
            )
            # If PE 0 exits with 0, the script has chosen to, as after --help.
            code = _shell_code(ended.code) or int(ended.pe != 0)
            return RunEnding(code, message, ended.unseen_output)
        if self._closed:
            what = "Cannot start on" if self.unconnected_hosts else "Lost"
            return RunEnding(code, f"{what} {self._closed.name}: {self._closed.how}")
        if ended and (ended.code < 0 or charmrun_code is None):
            return RunEnding(code, f"PE {ended.pe} on {ended.host} {describe_exit(ended.code)}.")
        if charmrun_code is None:
            return RunEnding(code, "The program did not end in time.")
        if charmrun_code < 0:
            return RunEnding(code, f"charmrun {describe_exit(charmrun_code)}.")
        return RunEnding(code)

    def _host_of(self, pe: int) -> str:
        return next(host for host, pes in self._pes.items() if pe in pes)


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


def _shell_code(code: int) -> int:
    return 128 - code if code < 0 else code
