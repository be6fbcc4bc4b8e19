"""What a launcher reports of the SLURM job that it has asked for."""

from enum import Enum
from typing import NamedTuple


class SlurmEnd(Enum):
    """The ways in which a request for a SLURM job comes to its end."""

    REFUSED = "refused"
    """SLURM gave no job: it refused the options, or its controller did not answer."""
    TIME_LIMIT = "time limit"
    PREEMPTED = "preempted"
    CANCELLED = "cancelled"
    """Somebody has cancelled the job, in the queue or while it ran."""
    FAILED = "failed"
    """A node has failed, or the pool's processes could not start or go on."""
    RELEASED = "released"
    """The launcher was told to give the job back, or to withdraw it from the queue."""


class SlurmQueued(NamedTuple):
    """SLURM has accepted the job, which waits. This comes again when the reason changes."""

    job: str
    reason: str
    """SLURM's word for why it waits, and when it is expected to start if that is known."""


class SlurmGranted(NamedTuple):
    """The job has its nodes. This comes again if its time limit turns out to have changed."""

    job: str
    seconds_left: float
    """Infinite if the job has no time limit, or SLURM has not told it."""


class SlurmEnded(NamedTuple):
    """The job is over, and none of its processes runs a task any more."""

    how: SlurmEnd
    message: str
    """Whole sentences that tell the user why."""


SlurmNews = SlurmQueued | SlurmGranted | SlurmEnded
