"""What every part of the state shares while the engine handles one batch of events."""

from dataclasses import dataclass, field

from ..messages import Commands


@dataclass(slots=True)
class EngineStep:
    now: float
    out: Commands = field(default_factory=Commands)
    needs_pass: bool = False
    """True after any change that may let a waiting task start."""

    def say(self, notice: str) -> None:
        self.out.notices.append(notice)

    def log(self, event: str, /, **fields: object) -> None:
        """Add an event to the run's record."""
        self.out.log.append({"event": event, **fields})
