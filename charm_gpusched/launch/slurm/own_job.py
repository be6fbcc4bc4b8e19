"""Finds the job that a launcher has asked for in SLURM's queue, and sees that it leaves the queue.

A number alone does not name a job: each cluster counts for itself, and starts again if its
controller loses its state. So a job is ours only if it has our mark, or both the number that salloc
gave and our session.
"""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...base.processes import commands

COMMAND_SECONDS = 20

_COLUMNS = "Cluster JobID AllocSID State Reason StartTime EndTime PreemptTime NodeList Name Comment"
_NEXT_COLUMN, _NEXT_JOB = "\x1f", "\x1e"  # A name or a comment may hold any other separator.
_CLUSTERS_OPTION = re.compile(r"--clusters?(?:=(.*))?|-[HOQsv]*M(.*)")
_ENDED_STATES = re.compile(
    "BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT"
)
_FAULT_SECONDS = 60
_GUARD = 'read -r number; read -r _; exec "$@" "$number"'
_GUARD_SECONDS, _LONGEST_GUARD_GAP_SECONDS = 24 * 3600, 300


class NoAnswerError(Exception):
    """The controller has not answered, so nothing is known about the job."""


class QueueEntry(NamedTuple):
    """What squeue says of a job. Times are seconds since 1970, or a word if there is none."""

    cluster: str
    number: str
    session: str
    state: str
    reason: str
    start_time: str
    end_time: str
    preempt_time: str
    nodes: str
    name: str
    comment: str

    @property
    def is_over(self) -> bool:
        """True once none of the job's processes is left."""
        return bool(_ENDED_STATES.fullmatch(self.state))

    @property
    def is_ending_or_over(self) -> bool:
        return self.is_over or self.state in ("COMPLETING", "STAGE_OUT")


@dataclass
class OwnJob:
    """What tells our job from all others."""

    mark: str
    """A random text, which is the job's name and its comment unless the user gives those."""
    session: str
    clusters: str
    """Where the job may be, as --clusters takes it. Empty means this host's own cluster."""
    number: str = ""
    """Empty until SLURM has told it."""

    def look_up(self, seconds: float = COMMAND_SECONDS) -> QueueEntry | None:
        """Ask squeue. Return None if SLURM has no such job, or raise `NoAnswerError`."""
        which = f"--jobs={self.number}" if self.number else f"--user={os.getuid()}"
        columns = f":{_NEXT_COLUMN},".join(_COLUMNS.split()) + f":{_NEXT_JOB}"
        question = "squeue", "--noheader", "--all", "--states=all", which, f"--Format={columns}"
        answer = _run(question, self.clusters, seconds)
        rows = (row.lstrip("\n").split(_NEXT_COLUMN) for row in answer.stdout.split(_NEXT_JOB))
        for entry in (QueueEntry(*row) for row in rows if len(row) == len(QueueEntry._fields)):
            has_our_number = (entry.number, entry.session) == (self.number, self.session)
            if has_our_number or self.mark in (entry.name, entry.comment):
                return entry
        errors = answer.stderr.splitlines()
        if answer.returncode and not (errors and all("Invalid job id" in line for line in errors)):
            raise NoAnswerError
        return None

    def node_fault(self, entry: QueueEntry) -> str:
        """Return the reason for which a node was taken out of service as the job ended, if any."""
        if not entry.nodes or not entry.end_time.isdigit():
            return ""
        question = "sinfo", "--noheader", "--all", f"--nodes={entry.nodes}", "--format=%H %N: %E"
        with contextlib.suppress(NoAnswerError):
            answer = _run(question, self.clusters and entry.cluster).stdout
            for since, fault in re.findall(r"^(\d+) (.*)", answer, re.MULTILINE):
                if abs(int(since) - int(entry.end_time)) <= _FAULT_SECONDS:
                    return str(fault)
        return ""

    def withdraw(self) -> None:
        """Cancel the job unless it has ended. Keep trying through an outage of the controller."""
        # A submission that has timed out may still be on its way when we first look.
        looks_left = 1 if self.number else 2
        for _ in with_growing_gaps(_GUARD_SECONDS, first=1, longest=_LONGEST_GUARD_GAP_SECONDS):
            with contextlib.suppress(NoAnswerError):
                entry = self.look_up()
                if entry and not entry.is_ending_or_over:
                    _run(["scancel", entry.number], self.clusters and entry.cluster)
                elif entry or not (looks_left := looks_left - 1):
                    return


class Guard:
    """A detached process that withdraws the job once the launcher has gone, however that ended.

    Until then it is only a shell that waits for its input to close.
    """

    def __init__(self, job: OwnJob) -> None:
        withdraw = *commands.running_main(__name__), job.mark, job.session, job.clusters
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "charm-gpusched-guard", *withdraw],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._process.stdin
        self._input = self._process.stdin

    def tell_number(self, number: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._input.write(f"{number}\n".encode())

    def withdraw_now(self) -> None:
        self._input.close()

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()


def main() -> None:
    OwnJob(*sys.argv[1:]).withdraw()


def clusters_named(options: Sequence[str], environment: Mapping[str, str]) -> str:
    """Return the clusters among which salloc will choose, or nothing for this host's own."""
    clusters = environment.get("SLURM_CLUSTERS", environment.get("SALLOC_CLUSTERS", ""))
    for option, following in zip(options, [*options[1:], ""], strict=False):
        if match := _CLUSTERS_OPTION.fullmatch(option):
            clusters = match[1] or match[2] or following
    return clusters


def with_growing_gaps(seconds: float, first: float, longest: float) -> Iterator[None]:
    """Yield at once, and again after ever longer sleeps until that many seconds have passed."""
    deadline, gap = time.monotonic() + seconds, first
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(gap, left))
        gap = min(2 * gap, longest)
        yield


def _run(
    command: Sequence[str], clusters: str, seconds: float = COMMAND_SECONDS
) -> "subprocess.CompletedProcess[str]":
    # The user's own defaults for these commands could hide the job, or name another cluster.
    defaults = "SQUEUE_", "SCANCEL_", "SINFO_", "SLURM_CLUSTERS"
    environment = {k: v for k, v in os.environ.items() if not k.startswith(defaults)}
    try:
        return subprocess.run(
            [*command, *([f"--clusters={clusters}"] if clusters else [])],
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )
    except (OSError, subprocess.TimeoutExpired):
        raise NoAnswerError from None
