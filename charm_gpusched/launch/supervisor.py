"""Runs a job to its end: connects its PEs, shows their output, and passes signals on to them."""

import asyncio
import contextlib
import os
import secrets
import signal
from collections.abc import Callable
from typing import NamedTuple

import psutil

from ..base.background import Background
from ..base.errors import ConfigError
from ..base.model.slurm_jobs import SlurmNews
from ..base.ports import Address
from ..base.program.launch_info import LaunchInfo
from ..hosts.binding.visible_devices import in_slurm_job
from ..runs.records.record import read_status
from ..runs.views.progress import summary_lines
from . import charmrun
from . import messages as m
from .fleet import Fleet
from .layout import Layout
from .outcome import PulsesDue, RunOutcome, how_to_resume, interruption
from .request import LaunchRequest
from .waiting import wait_until

_SLOW_START_SECONDS, _LONGEST_START_SECONDS = 30, 600
"""The script's imports may be slow on a shared file system."""
_CALLER_POLL_SECONDS = 0.1
_OUTPUT_AT_ONCE = 1 << 20
"""After so many bytes, the PEs' output is held until it has all been shown."""


class Console(NamedTuple):
    """Where a job's output and the launcher's notices go."""

    write: Callable[[int, bytes], object]
    """Takes 1 or 2 and output for that stream. It is called on a thread, and may block."""
    tell: Callable[[str], None]
    """Shows a notice at once."""
    while_stopped: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Entered before Ctrl-Z stops this process, and left after `fg`."""
    report: Callable[[SlurmNews], None] | None = None
    """Takes the news of the SLURM job that the request asks for. It may be called on a thread."""


class Supervisor:
    """Has the starters of a fleet run a program. `RunOutcome` decides when and how that ends."""

    def __init__(
        self, request: LaunchRequest, layout: Layout, fleet: Fleet, console: Console
    ) -> None:
        self._request = request
        self._layout = layout
        self._fleet = fleet
        self._console = console
        self._loop = asyncio.get_running_loop()
        self._outcome = RunOutcome(layout.pes, request.argv, layout.settings.host_timeout)
        self._is_over = asyncio.Event()
        self._refusal: ConfigError | None = None
        self._addresses: dict[int, Address] = {}
        self._at_barrier = 0
        self._writer = Background("output")
        """A thread, so that a slow reader of our output holds up the PEs but not our signals."""
        self._bytes_since_hold = 0
        self._last_output = b""
        fleet.on_event = self._on_event

    async def run(self) -> int:
        """Return the program's exit code."""
        self._writer.start()
        self._fleet.send(m.StartPes(self._layout.pes, secrets.randbits(31), self._launch_info()))
        self._loop.call_later(self._request.time_limit, self._is_over.set)
        self._loop.call_later(_SLOW_START_SECONDS, self._tell_of_slow_start)
        self._loop.call_later(_LONGEST_START_SECONDS, self._end_unless_connected)
        self._count_pulses()
        if self._request.caller:
            self._suspend_with_caller(psutil.Process(self._request.caller.pid), False)
        elif signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
            self._loop.add_signal_handler(signal.SIGTSTP, self._on_ctrl_z)
        await self._is_over.wait()
        await self._fleet.close(self._outcome.absent_hosts)

        ending = self._outcome.ending()
        self._show(2, ending.output)
        if self._outcome.signal or ending.exit_code:
            self._report_unfinished_work(self._outcome.signal)
        if not (self._outcome.signal or self._refusal):
            self._show(2, _as_output(ending.message))
        has_shown_all = asyncio.Event()
        self._after_output(has_shown_all.set)
        await wait_until(lambda: has_shown_all.is_set() or self._outcome.signal)
        await wait_until(has_shown_all.is_set, 1)
        if self._outcome.signal:
            raise interruption(self._outcome.signal)
        if self._refusal:
            raise self._refusal
        return ending.exit_code

    def _launch_info(self) -> LaunchInfo:
        request, layout, caller = self._request, self._layout, self._request.caller
        return LaunchInfo(
            request.run_id,
            request.argv,
            charmrun.network_options(layout.settings.datagram_size, len(layout.pes)),
            request.shows_progress,
            layout.surveys[-1][0].granted_gpus,
            caller and caller._replace(settings=vars(layout.settings)),
            request.allocation,
        )

    def _on_event(self, event: object) -> None:
        match event:
            case m.PeOutput(descriptor, data):
                self._show(descriptor, data)
            case m.Signal(number):
                self._pass_on(number)
            case m.PeEnded() | m.PeFrame() | m.NoEcho() | PulsesDue() if self._is_over.is_set():
                return  # This follows from the end, and explains nothing.
            case m.PeFrame(pe, charmrun.FIRST, data):
                self._connect(pe, charmrun.announced_address(data))
            case m.PeFrame(kind=charmrun.BARRIER):
                self._at_barrier = (self._at_barrier + 1) % self._layout.total
                if not self._at_barrier:
                    self._fleet.send(m.PassBarrier())
            case m.EchoAt():
                self._fleet.send(event._replace(address=self._addresses[0][0]))
            case m.PeFrame(kind=charmrun.WATCHED):
                self._fleet.send(m.EndEchoes())
            case m.PeFrame(kind=charmrun.SURVIVE):
                self._fleet.tolerate_losses()
        if (seconds := self._outcome.note(event)) is not None:
            self._loop.call_later(seconds, self._is_over.set)

    def _connect(self, pe: int, address: Address) -> None:
        self._addresses[pe] = address
        if len(self._addresses) == self._layout.total:
            try:
                table = charmrun.node_table(self._layout.pes, self._addresses)
                self._fleet.send(m.NodeTable(table))
            except ConfigError as error:
                self._refusal = error
                self._is_over.set()

    def _count_pulses(self) -> None:
        """Count in steps, as time for which this process is stopped must not count."""
        self._on_event(PulsesDue())
        self._loop.call_later(m.PULSE_SECONDS, self._count_pulses)

    def _pass_on(self, number: int) -> None:
        is_second_ctrl_c = number == self._outcome.signal == signal.SIGINT
        self._fleet.send(m.Signal(signal.SIGKILL if is_second_ctrl_c else number))
        if number == signal.SIGTERM and in_slurm_job(os.environ):
            # If SIGTERM has ended the job script's shell, SLURM kills us in a moment.
            self._report_unfinished_work(self._outcome.signal or number)

    def _on_ctrl_z(self) -> None:
        self._fleet.send(m.Signal(signal.SIGSTOP))
        with self._console.while_stopped():
            self._loop.remove_signal_handler(signal.SIGTSTP)
            signal.raise_signal(signal.SIGTSTP)  # This returns after `fg` or `bg`.
            self._loop.add_signal_handler(signal.SIGTSTP, self._on_ctrl_z)
        self._fleet.send(m.Signal(signal.SIGCONT))

    def _suspend_with_caller(self, caller: psutil.Process, was_stopped: bool) -> None:
        """Poll the caller's state. Ctrl-Z reaches only the caller, whose signals are its own."""
        is_stopped = False  # Also once it has gone, so that PE 0 can close the run's record.
        with contextlib.suppress(psutil.Error):
            is_stopped = caller.status() == psutil.STATUS_STOPPED
        if is_stopped != was_stopped:
            self._fleet.send(m.Signal(signal.SIGSTOP if is_stopped else signal.SIGCONT))
        self._loop.call_later(_CALLER_POLL_SECONDS, self._suspend_with_caller, caller, is_stopped)

    def _tell_of_slow_start(self) -> None:
        if hosts := ", ".join(self._outcome.unconnected_hosts):
            self._console.tell(f"Still waiting for the PEs on {hosts} to reach charm.start().")

    def _end_unless_connected(self) -> None:
        if self._outcome.unconnected_hosts:
            self._is_over.set()

    def _report_unfinished_work(self, stopped_by: int | None) -> None:
        """Print the run's summary if PE 0 died before it could, as at SLURM's time limit."""
        status = read_status(self._layout.settings.state_dir, self._request.run_id)
        if status and status["state"] != "ended":
            cause = f"by {signal.Signals(stopped_by).name}" if stopped_by else "early"
            advice = how_to_resume([job.get("checkpoint") for job in status["jobs"]])
            line = _as_output(f"Stopped {cause}: {summary_lines(status)[0]} {advice}")
            if line != self._last_output:
                self._show(2, line)

    def _show(self, descriptor: int, data: bytes) -> None:
        self._last_output = data or self._last_output
        self._writer.submit(lambda: self._write(descriptor, data))
        before, self._bytes_since_hold = self._bytes_since_hold, self._bytes_since_hold + len(data)
        if before < _OUTPUT_AT_ONCE <= self._bytes_since_hold:
            self._fleet.send(m.HoldOutput(True))
            self._after_output(self._release_output)

    def _release_output(self) -> None:
        self._bytes_since_hold = 0
        self._fleet.send(m.HoldOutput(False))

    def _after_output(self, function: Callable[[], None]) -> None:
        self._writer.submit(lambda: self._call_in_loop(function))

    def _write(self, descriptor: int, data: bytes) -> None:
        try:
            self._console.write(descriptor, data)
        except OSError as error:
            if not (self._outcome.signal or self._is_over.is_set()):
                self._call_in_loop(lambda: self._on_event(m.Signal(signal.SIGTERM)))
            if not isinstance(error, BrokenPipeError):  # A full disk must not pass for silence.
                with contextlib.suppress(OSError):
                    os.write(2, _as_output(f"Cannot write output: {error.strerror}."))

    def _call_in_loop(self, function: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # After a signal, the loop may close first.
            self._loop.call_soon_threadsafe(function)


def _as_output(message: str) -> bytes:
    return f"charm-gpusched: {message}\n".encode(errors="replace") if message else b""
