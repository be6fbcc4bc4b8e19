"""Gets an allocation of the pool's own from a login node, tells its fate, and gives it back."""

import contextlib
import math
import os
import re
import secrets
import select
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from ...base.errors import ConfigError
from ...base.model.slurm_jobs import SlurmEnd, SlurmEnded, SlurmGranted, SlurmNews, SlurmQueued
from ...base.processes import commands
from ...base.text import printable
from .own_job import Guard, NoAnswerError, OwnJob, QueueEntry, clusters_named, with_growing_gaps

Report = Callable[[SlurmNews], None]

# salloc gives the allocation back when its command ends, and this one ends with its input.
_HOLD = "/bin/sh", "-c", r"printf '\0'; env -0; printf '\0'; read -r _; exit 0"
_SITE_VARIABLES = re.compile(r"SLURM_(CONF\w*|JWT|CLUSTERS|TIME_FORMAT)")
_LOG_POLL_SECONDS = 0.05
_BRIEF_SECONDS = 2
"""The longest that a silent controller may hold up each step of our own release."""

# Sites ask that squeue be run sparingly, and a pool may have hundreds of launchers.
_FIRST_GAP_SECONDS = 1.0
_LONGEST_GAP_QUEUED, _LONGEST_GAP_ENDING = 60, 15
_SHORTEST_GAP_RUNNING, _LONGEST_GAP_RUNNING = 30, 600


@contextlib.contextmanager
def allocated(options: Sequence[str], report: Report, host_timeout: float) -> Iterator[None]:
    """Wait for an allocation, and give this process its variables.

    `report` gets the job's news, some of it on another thread, and last of all one `SlurmEnded`.
    An `Exception` in the body counts as a failure, and any other way out as our own release.
    If SLURM refuses or ends the job, this raises `ConfigError` as well.
    """
    for name in list(os.environ):  # The caller itself may run in a job.
        if name.startswith(("SLURM_", "SLURMD_")) and not _SITE_VARIABLES.fullmatch(name):
            del os.environ[name]
    salloc = _Salloc(options, report)
    try:
        salloc.start()
        os.environ.update(salloc.wait_until_granted())
        salloc.follow_time_left()
        yield
    except Exception as error:
        salloc.note_failure(str(error) or repr(error))
        raise
    finally:
        try:
            salloc.finish(host_timeout)
        finally:
            report(salloc.ending)
        if salloc.was_ended_by_slurm:
            is_late = salloc.ending.how is SlurmEnd.TIME_LIMIT
            advice = " Ask for more with --time, or add allocations=1." if is_late else ""
            raise ConfigError(salloc.ending.message + advice) from None


def telling_why_it_waits(tell: Callable[[str], None]) -> Report:
    """Return a `report` that only shows a notice for each new reason to wait."""
    told = ""

    def report(news: SlurmNews) -> None:
        nonlocal told
        if isinstance(news, SlurmQueued) and news.reason:
            before, told = told, news.reason.partition(",")[0]
            if told != before:
                tell(f"SLURM job {news.job} waits in the queue: {news.reason}.")

    return report


class _Salloc:
    """One salloc command and its job."""

    def __init__(self, options: Sequence[str], report: Report) -> None:
        self._options, self._report = options, report
        mark = f"charm_gpusched-{secrets.token_hex(6)}"
        self._job = OwnJob(mark, str(os.getsid(0)), clusters_named(options, os.environ))
        self._process: subprocess.Popen[bytes] | None = None
        self._is_granted = self._was_listed = False
        self._told: SlurmQueued | SlurmGranted | None = None
        self._is_done, self._lock = threading.Event(), threading.Lock()
        self._end_time = math.inf
        self.ending = SlurmEnded(SlurmEnd.RELEASED, "The pool has given its SLURM job back.")
        """How the job ends, as far as that is known yet."""
        self.was_ended_by_slurm = False

    def start(self) -> None:
        if not (program := shutil.which("salloc")):
            raise ConfigError(
                "slurm= needs SLURM's salloc, which is not on PATH. "
                "Start the pool on a login node, or leave slurm= out to use this host."
            )
        marks = f"--job-name={self._job.mark}", f"--comment={self._job.mark}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (It is read until this process ends.)
        self._guard = Guard(self._job)
        self._process = subprocess.Popen(
            commands.dying_with_us([program, *marks, "--no-kill", *self._options, *_HOLD]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )

    def wait_until_granted(self) -> dict[str, str]:
        """Return the SLURM variables that salloc has given its command."""
        assert self._process and self._process.stdout
        output, written = self._process.stdout.fileno(), b""
        gap = _FIRST_GAP_SECONDS
        next_look = time.monotonic() + gap
        while not written.endswith(b"\0\0"):
            seconds = (
                max(0, next_look - time.monotonic()) if self._job.number else _LOG_POLL_SECONDS
            )
            is_readable = select.select([output], [], [], seconds)[0]
            self._read_log()
            if is_readable:
                if not (data := os.read(output, 65536)):
                    raise ConfigError(self._gave_no_allocation)
                written += data
            elif time.monotonic() >= next_look:
                self._look_at_queue()
                gap = min(1.5 * gap, _LONGEST_GAP_QUEUED)
                next_look = time.monotonic() + gap
        self._is_granted = True
        variables = dict(re.findall(r"\0(SLURM\w*)=([^\0]*)", os.fsdecode(written)))
        self._note_number(variables["SLURM_JOB_ID"])
        if self._job.clusters or "SLURM_WORKING_CLUSTER" in variables:
            self._job.clusters = variables["SLURM_CLUSTERS"] = variables["SLURM_CLUSTER_NAME"]
        return variables

    def follow_time_left(self) -> None:
        """Report the job's time left, and from a thread any later change of it."""

        def watch() -> None:
            gap: float = _SHORTEST_GAP_RUNNING
            while not self._is_done.wait(gap):
                self._report_time_left()
                halfway = max(self._seconds_left / 2, _SHORTEST_GAP_RUNNING)
                gap = min(4 * gap, halfway, _LONGEST_GAP_RUNNING)

        self._report_time_left()
        threading.Thread(target=watch, daemon=True).start()

    def note_failure(self, reason: str) -> None:
        self.ending = SlurmEnded(SlurmEnd.FAILED if self._job.number else SlurmEnd.REFUSED, reason)

    def finish(self, host_timeout: float) -> None:
        """Settle `ending`, give the job back, and unless that was our wish, wait for its end."""
        with self._lock:  # No news may follow the end.
            self._is_done.set()
        if not self._process:
            return
        deadline = time.monotonic() + host_timeout
        has_answered, entry = False, None
        try:
            # Ask before the release, which would hide the cause.
            if self._job.number:
                self._note_end(self._cause_without_squeue())
                is_wanted = self.ending.how is SlurmEnd.RELEASED
                has_answered, entry = self._ask_until(lambda _: True, 0 if is_wanted else deadline)
                self._note_end(entry and _cause(entry), entry)
        finally:
            self._release(entry, is_controller_silent=bool(self._job.number) and not has_answered)
        if self.ending.how is not SlurmEnd.RELEASED and entry and not entry.is_over:
            _, last = self._ask_until(lambda entry: entry.is_over, deadline)
            if last and entry.is_ending_or_over:
                self._note_end(_cause(last), last)
        if entry and self.ending.how is SlurmEnd.CANCELLED:
            # If a prolog fails, SLURM itself cancels the job, and squeue shows no difference.
            said = re.search("PrologSlurmctld failed", self._said)
            if fault := said[0] if said else self._job.node_fault(entry):
                message = printable(f"SLURM job {self._job.number} has failed ({fault}).")
                self.ending = SlurmEnded(SlurmEnd.FAILED, message)

    @property
    def _said(self) -> str:
        return os.pread(self._log.fileno(), 8000, 0).decode(errors="replace")

    @property
    def _gave_no_allocation(self) -> str:
        lines = (line.removeprefix("salloc: ").rstrip(". ") for line in self._said.splitlines())
        said = "".join(f"\n  {printable(line.removeprefix('error: '))}." for line in lines if line)
        is_silent = re.search("Unable to contact slurm controller|Socket timed out", said)
        advice = "Its controller does not answer." if is_silent else "Check the options in slurm=."
        return f"SLURM gave no allocation. {advice}{said}"

    @property
    def _seconds_left(self) -> float:
        return max(0, self._end_time - time.time())

    def _note_number(self, number: str) -> None:
        if not self._job.number:
            self._job.number = number
            self._guard.tell_number(number)

    def _tell(self, news: SlurmQueued | SlurmGranted) -> None:
        if news != self._told:
            self._told = news
            self._report(news)

    def _read_log(self) -> None:
        """Report a submission or a grant at once. A job that never waits is not called queued."""
        said = dict(re.findall(r"(Pending|Granted) job allocation (\d+)", self._said))
        if "Granted" in said and not isinstance(self._told, SlurmGranted):
            self._note_number(said["Granted"])
            self._report_time_left()  # Its nodes may yet have to boot.
        elif "Pending" in said and not self._told:
            self._note_number(said["Pending"])
            self._tell(SlurmQueued(self._job.number, ""))

    def _look_at_queue(self) -> None:
        """Report why the job waits, or raise if it is over, which salloc may never hear."""
        with contextlib.suppress(NoAnswerError):
            entry = self._job.look_up()
            if entry.is_ending_or_over if entry else self._was_listed:
                raise ConfigError(f"SLURM job {self._job.number} has left the queue.")
            if entry:
                self._was_listed = True
                self._note_number(entry.number)  # With --quiet, salloc does not print it.
                if entry.state == "PENDING":
                    self._tell(SlurmQueued(entry.number, _why_it_waits(entry)))

    def _report_time_left(self) -> None:
        """Ask squeue when the job will end, and report that if it is news."""
        before = self._end_time
        with contextlib.suppress(NoAnswerError):
            if entry := self._job.look_up():
                self._end_time = float(entry.end_time) if entry.end_time.isdigit() else math.inf
        is_news = self._end_time != before or not isinstance(self._told, SlurmGranted)
        with self._lock:
            if is_news and not self._is_done.is_set():
                self._tell(SlurmGranted(self._job.number, self._seconds_left))

    def _ask_until(
        self, is_enough: Callable[[QueueEntry], bool], deadline: float
    ) -> tuple[bool, QueueEntry | None]:
        """Ask squeue at least once. Return whether it has answered, and its last answer."""
        answer: tuple[bool, QueueEntry | None] = False, None
        for _ in with_growing_gaps(deadline - time.monotonic(), 0.25, _LONGEST_GAP_ENDING):
            with contextlib.suppress(NoAnswerError):
                entry = self._job.look_up(max(_BRIEF_SECONDS, deadline - time.monotonic()))
                answer = True, entry
                if not entry or is_enough(entry):
                    break
        return answer

    def _cause_without_squeue(self) -> SlurmEnd | None:
        has_failed = self.ending.how is SlurmEnd.FAILED
        if "exceeded its time limit" in self._said or (has_failed and not self._seconds_left):
            return SlurmEnd.TIME_LIMIT
        return SlurmEnd.FAILED if "has been revoked" in self._said else None

    def _note_end(self, how: SlurmEnd | None, entry: QueueEntry | None = None) -> None:
        """Record that SLURM has ended the job, if `how` says so."""
        if "Unable to allocate resources" in self._said:  # salloc has given up, for --immediate.
            self.ending = SlurmEnded(SlurmEnd.REFUSED, self._gave_no_allocation)
        elif how:
            self.ending = SlurmEnded(how, f"SLURM job {self._job.number} {_explain(how, entry)}")
            self.was_ended_by_slurm = True

    def _release(self, entry: QueueEntry | None, is_controller_silent: bool) -> None:
        """Let salloc give the job back, and have the guard make sure of it."""
        process = self._process
        assert process and process.stdin
        process.stdin.close()
        if not self._is_granted and self.ending.how is not SlurmEnd.REFUSED:
            process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0 if is_controller_silent else _BRIEF_SECONDS)
        was_never_submitted = (
            not self._job.number
            and (process.returncode or 0) > 0
            and not re.search(r"allocate failed(?!.*connect failure)|signal", self._said)
        )
        process.kill()
        if was_never_submitted or (entry and entry.is_ending_or_over):
            self._guard.dismiss()
        self._guard.withdraw_now()


def _why_it_waits(entry: QueueEntry) -> str:
    if entry.reason == "None":
        return ""
    if not entry.start_time.isdigit():
        return printable(entry.reason)
    start = time.strftime("%Y-%m-%d %H:%M", time.localtime(int(entry.start_time)))
    return f"{printable(entry.reason)}, expected to start at {start}"


def _cause(entry: QueueEntry) -> SlurmEnd | None:
    """Return why SLURM ends the job, or None if it does not."""
    # During a partition's GraceTime, a preempted job is still RUNNING.
    if entry.preempt_time.isdigit() or entry.state == "PREEMPTED":
        return SlurmEnd.PREEMPTED
    if not entry.is_ending_or_over:
        return None
    if entry.state == "TIMEOUT" or entry.reason == "TimeLimit":
        return SlurmEnd.TIME_LIMIT
    # COMPLETING hides the state, and a cancel is the likeliest end that leaves no reason.
    if entry.state == "CANCELLED" or (not entry.is_over and entry.reason == "None"):
        return SlurmEnd.CANCELLED
    return SlurmEnd.FAILED


def _explain(how: SlurmEnd, entry: QueueEntry | None) -> str:
    if how is SlurmEnd.TIME_LIMIT:
        return "has reached its time limit."
    if how is not SlurmEnd.FAILED:
        return f"has ended: it was {how.value}."
    if not entry:
        return "has ended, and SLURM does not say why."
    reason = "" if entry.reason == "None" else f" ({entry.reason})"
    return printable(f"has ended: {entry.state}{reason}.")
