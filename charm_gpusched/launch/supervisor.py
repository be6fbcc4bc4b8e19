"""Runs charmrun and the PEs to their end: shows their output, and passes signals on to them."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import IO, NamedTuple

import psutil

from ..base.program.launch_info import Caller, LaunchInfo
from ..hosts.binding.visible_devices import in_slurm_job
from ..runs.records.record import read_status
from ..runs.views.progress import summary_lines
from . import charmrun
from . import charmrun_frames as frames
from .fleet import Fleet
from .layout import Layout
from .messages import FATAL_SIGNALS, Signal, StartPes, StartupOutput
from .outcome import PoolNotice, RunOutcome, how_to_resume, interruption
from .relay import CharmrunRelay
from .request import LaunchRequest
from .waiting import wait_until

_SLOW_START_SECONDS = 30
_CALLER_POLL_SECONDS = 0.1
_LOST_PE = re.compile(rb"Charmrun> error on request socket.*\n.*\n")


class Console(NamedTuple):
    """Where a job's output and the launcher's notices go."""

    write: Callable[[int, bytes], object]
    """Takes 1 or 2 and output for that stream. It is called from several threads, and may block."""
    tell: Callable[[str], None]
    """Shows a notice at once."""
    is_merged: bool = True
    """True if both streams go to one place, so that their order matters."""
    while_stopped: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Entered before Ctrl-Z stops this process, and left after `fg`."""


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
        self._outcome = RunOutcome(layout.pes, request.argv)
        self._relay = CharmrunRelay(layout.total, layout.settings.host_timeout, self._on_event)
        self._is_over = asyncio.Event()
        self._charmrun_code: int | None = None
        self._is_ending_it_ourselves = False
        self._last_output = b""
        fleet.on_event = self._on_event

    async def run(self) -> int:
        """Return the program's exit code."""
        layout = self._layout
        process, contact = charmrun.start(layout.total, layout.pes, self._console.is_merged)
        try:
            # Threads, so that a slow reader of our output holds up charmrun but not our signals.
            copiers = [
                threading.Thread(target=self._copy, args=[process, pipe, descriptor], daemon=True)
                for descriptor, pipe in ((1, process.stdout), (2, process.stderr))
                if pipe
            ]
            for copier in copiers:
                copier.start()
            charmrun.check_contact(contact, layout.pes)
            self._fleet.send(StartPes(layout.pes, self._relay.open(contact), self._launch_info()))
            self._loop.call_later(self._request.time_limit, self._is_over.set)
            self._loop.call_later(_SLOW_START_SECONDS, self._tell_of_slow_start, contact.split()[0])
            if self._request.caller:
                self._suspend_with_caller(psutil.Process(self._request.caller.pid), False)
            elif signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
                self._loop.add_signal_handler(signal.SIGTSTP, self._on_ctrl_z)
            await self._is_over.wait()
            self._charmrun_code = process.poll()
            self._is_ending_it_ourselves = not self._charmrun_code
        finally:
            process.kill()
            await self._fleet.close(self._outcome.absent_hosts)

        def has_shown_all() -> bool:
            return not any(copier.is_alive() for copier in copiers)

        await wait_until(lambda: has_shown_all() or self._outcome.signal)
        await wait_until(has_shown_all, 1)
        return self._report_ending()

    def _launch_info(self) -> LaunchInfo:
        request, layout, caller = self._request, self._layout, self._request.caller
        return LaunchInfo(
            request.run_id,
            request.argv,
            charmrun.network_options(layout.settings.datagram_size, len(layout.pes)),
            request.shows_progress,
            layout.surveys[-1][0].granted_gpus,
            caller and Caller(caller.socket_path, caller.argv, vars(layout.settings), caller.pid),
        )

    def _on_event(self, event: object) -> None:
        match event:
            case StartupOutput(descriptor, data):
                self._show(descriptor, data)
            case PoolNotice(frames.SURVIVE):
                self._fleet.tolerate_losses()
            case Signal(number):
                self._pass_on(number)
            case _ if self._is_ending_it_ourselves:
                return  # What ends now explains nothing, unlike the PE that made charmrun fail.
        if (seconds := self._outcome.note(event)) is not None:
            self._loop.call_later(seconds, self._is_over.set)

    def _pass_on(self, number: int) -> None:
        is_second_ctrl_c = number == self._outcome.signal == signal.SIGINT
        self._fleet.send(Signal(signal.SIGKILL if is_second_ctrl_c else number))
        if number in FATAL_SIGNALS:
            self._relay.hides_losses = False
        if number == signal.SIGTERM and in_slurm_job(os.environ):
            # If SIGTERM has ended the job script's shell, SLURM kills us in a moment.
            self._report_unfinished_work(self._outcome.signal or number)

    def _on_ctrl_z(self) -> None:
        self._fleet.send(Signal(signal.SIGSTOP))
        with self._console.while_stopped():
            self._loop.remove_signal_handler(signal.SIGTSTP)
            signal.raise_signal(signal.SIGTSTP)  # This returns after `fg` or `bg`.
            self._loop.add_signal_handler(signal.SIGTSTP, self._on_ctrl_z)
        self._fleet.send(Signal(signal.SIGCONT))

    def _suspend_with_caller(self, caller: psutil.Process, was_stopped: bool) -> None:
        """Poll the caller's state. Ctrl-Z reaches only the caller, whose signals are its own."""
        is_stopped = False  # Also once it has gone, so that PE 0 can close the run's record.
        with contextlib.suppress(psutil.Error):
            is_stopped = caller.status() == psutil.STATUS_STOPPED
        if is_stopped != was_stopped:
            self._fleet.send(Signal(signal.SIGSTOP if is_stopped else signal.SIGCONT))
        self._loop.call_later(_CALLER_POLL_SECONDS, self._suspend_with_caller, caller, is_stopped)

    def _tell_of_slow_start(self, address: str) -> None:
        if hosts := self._outcome.unconnected_hosts:
            self._console.tell(
                f"Still waiting for the PEs on {', '.join(hosts)} to reach charm.start() and "
                f"connect to {address}. If they cannot reach that address, set CHARMRUN_IP to one "
                "of this host's that they can."
            )

    def _report_ending(self) -> int:
        if self._outcome.signal or self._charmrun_code != 0:
            self._report_unfinished_work(self._outcome.signal)
        if self._outcome.signal:
            raise interruption(self._outcome.signal)
        ending = self._outcome.ending(self._charmrun_code)
        self._show(2, ending.output + _as_output(ending.message))
        return ending.exit_code

    def _report_unfinished_work(self, stopped_by: int | None) -> None:
        """Print the run's summary if PE 0 died before it could, as at SLURM's time limit."""
        status = read_status(self._layout.settings.state_dir, self._request.run_id)
        if status and status["state"] != "ended":
            cause = f"by {signal.Signals(stopped_by).name}" if stopped_by else "early"
            advice = how_to_resume([job.get("checkpoint") for job in status["jobs"]])
            line = _as_output(f"Stopped {cause}: {summary_lines(status)[0]} {advice}")
            if line != self._last_output:
                self._show(2, line)

    def _copy(self, process: "subprocess.Popen[bytes]", pipe: IO[bytes], descriptor: int) -> None:
        """Show what charmrun prints, and end the job when it exits. This runs on a thread."""
        while data := os.read(pipe.fileno(), 65536):
            self._show(descriptor, data)
        process.wait()
        self._call_in_loop(self._is_over.set)

    def _show(self, descriptor: int, data: bytes) -> None:
        if self._outcome.signal or self._request.caller:
            data = _LOST_PE.sub(b"", data)  # The signal or the caller's exception says it better.
        self._last_output = data or self._last_output
        try:
            self._console.write(descriptor, data)
        except OSError as error:
            if not isinstance(error, BrokenPipeError):  # A full disk must not pass for silence.
                with contextlib.suppress(OSError):
                    os.write(2, _as_output(f"Cannot write output: {error.strerror}."))
            if not self._outcome.signal:
                self._call_in_loop(lambda: self._on_event(Signal(signal.SIGTERM)))

    def _call_in_loop(self, function: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # After a signal, the loop may close first.
            self._loop.call_soon_threadsafe(function)


def _as_output(message: str) -> bytes:
    return f"charm-gpusched: {message}\n".encode(errors="replace") if message else b""
