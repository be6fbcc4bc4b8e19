"""Asks git which commit a run's code is at."""

import re
import subprocess

_PATIENCE_SECONDS = 30
# Without optional locks, git leaves the index alone, which the user's own commands may need.
_STATUS = "git --no-optional-locks status --porcelain=v2 --branch --no-ahead-behind -uno"


def commit_at(folder: str) -> str | None:
    """Return the commit, with a "+" if tracked files differ from it, or None if there is none."""
    try:
        status = subprocess.run(
            _STATUS.split(),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    commit = re.search(rb"^# branch.oid ([0-9a-f]+)$", status, re.MULTILINE)
    is_changed = any(not line.startswith(b"#") for line in status.splitlines())
    return commit[1].decode() + "+" * is_changed if commit else None
