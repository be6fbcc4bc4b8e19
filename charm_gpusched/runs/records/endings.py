"""Says how a run has ended."""

import signal
from typing import NamedTuple


class Ending(NamedTuple):
    kind: str = "ended"
    """One of "ended", which is without any trouble, "failed", "interrupted" and "killed"."""
    reason: str = ""

    @classmethod
    def by(cls, error: BaseException | None) -> "Ending":
        """Return the ending of a run whose program closes it because of this exception."""
        code = error.code if isinstance(error, SystemExit) else None
        if isinstance(error, KeyboardInterrupt) or code == 128 + signal.SIGINT:
            return cls("interrupted", "It was interrupted by Ctrl-C.")
        if isinstance(code, int) and code - 128 in (signal.SIGTERM, signal.SIGHUP):
            return cls("killed", f"It was ended by {signal.Signals(code - 128).name}.")
        if code:
            return cls(
                "failed", f"Its program exited with code {code if type(code) is int else 1}."
            )
        if isinstance(error, Exception):
            return cls("failed", f"Its program raised {type(error).__name__}.")
        return cls()

    def fields(self) -> dict[str, str]:
        """Return the ending as the status has it."""
        return {"ending": self.kind, "ending_reason": self.reason}


KILLED = Ending("killed", "It was killed or crashed.")
