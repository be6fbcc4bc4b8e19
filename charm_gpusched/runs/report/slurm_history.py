"""Follows one SLURM job of a pool with allocations through the run's events."""

from dataclasses import dataclass, field

from ..records.events import Event


@dataclass
class SlurmHistory:
    """What happened to one request for a SLURM job, and when."""

    asked: float
    job: str | None = None
    granted: float | None = None
    joined: float | None = None
    ended: float | None = None
    ends_at: float | None = None
    """The time of its time limit."""
    state: str = "asked"
    """Its latest state, or how it has ended."""
    waited_for: str = ""
    """SLURM's latest reason for keeping it in the queue."""
    message: str = ""
    """The reason why it is given back, or has ended."""
    gpus: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"SLURM job {self.job}" if self.job else "Request for a SLURM job"

    def add(self, event: Event) -> None:
        time, state, reason = event["time"], event["state"], event["reason"] or ""
        self.job, self.state = event["job"], event.get("how") or state
        self.ends_at = None if event["seconds_left"] is None else time + event["seconds_left"]
        if state == "queued":
            self.waited_for = reason or self.waited_for
        else:
            self.message = reason
        if self.granted is None and (state == "starting" or "gpus" in event):
            self.granted = time
        if "gpus" in event:
            self.joined, self.gpus = time, [gpu["id"] for gpu in event["gpus"]]
        if state == "ended":
            self.ended = time
