"""The queue's commands, in an SQLite file that outlasts its server.

All processes of the queue meet only in this file, and each of their steps is one transaction.
tests/data/queue-format-1.sql shows its tables.
"""

import contextlib
import fcntl
import os
import re
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from ...base import files
from ...base.errors import ControlError
from ...base.settings.loading import load_settings
from ...base.text import printable

T = TypeVar("T")

FORMAT = 1
RUN_NAME = "queue"
ACTIVE = "new", "held", "submitted"
"""The states of a command that the server has yet to take, holds for `--after`, or has started."""
ENDED = "done", "failed", "cancelled"
INSIDE_QUEUE = "_CHARM_GPUSCHED_QUEUED"
"""A variable that is set for each command, which may itself call `add`."""
POLL_SECONDS = 0.03
_BUSY_SECONDS = 60
_SCHEMA = (
    """CREATE TABLE commands (
        number INTEGER PRIMARY KEY, state TEXT, priority INTEGER, after TEXT, label TEXT,
        run TEXT, task TEXT, reason TEXT, exit_status INTEGER, launch TEXT)""",
    "CREATE INDEX by_state ON commands (state)",
    "CREATE TABLE server (run TEXT, gpus TEXT, last_before INTEGER, must_stop INTEGER)",
    "INSERT INTO server VALUES (NULL, '', 0, 0)",
    f"PRAGMA user_version = {FORMAT}",
)


class QueuedCommand(NamedTuple):
    number: int
    state: str
    """One of `ACTIVE` or `ENDED`, or "stranded" if its server has gone without it."""
    priority: int
    after: str
    """The numbers of the commands that must succeed first, separated by spaces."""
    label: str
    run: str | None
    task: str | None
    reason: str | None
    """Why it has not succeeded."""
    exit_status: int | None
    """The status with which it has failed, if it has run."""

    @property
    def id(self) -> str:
        return f"q{self.number}"


def number_in(name: str) -> int | None:
    """Return the number of an id such as q7, or None if the name is no such id."""
    return int(name[1:]) if re.fullmatch(r"q[1-9][0-9]{0,17}", name) else None


def queue_folder() -> Path:
    return load_settings()[0].state_dir / f"queue-{socket.gethostname()}"


class QueueStore:
    """The user's queue on this host. Use the methods after `transaction` only inside one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = self.folder / "server.log"
        path = self.folder / "commands.sqlite"
        with self._explained():
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            files.private_folder(folder)
            with contextlib.suppress(FileExistsError):
                files.create(path).close()  # The commands' variables may hold secrets.
            self._database = sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None)
            self.execute = self._database.execute
            self.execute("PRAGMA secure_delete = ON")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Shut all other processes out. Inside, a command is active only if its server lives."""
        with self._explained(), self._database:
            self.execute("BEGIN IMMEDIATE")
            (stored_format,) = self.execute("PRAGMA user_version").fetchone()
            if stored_format > FORMAT:
                raise ControlError("The queue is of a newer charm_gpusched. Upgrade to use it.")
            for statement in () if stored_format else _SCHEMA:
                self.execute(statement)
            if not self.has_server():
                self.execute(f"UPDATE commands SET state = 'stranded' WHERE state IN {ACTIVE}")
            yield

    def wait_for(self, look: Callable[[], T | None], pause: float = POLL_SECONDS) -> T:
        """Call `look` in one transaction after another, until it returns something true."""
        while True:
            with self.transaction():
                if found := look():
                    return found
            time.sleep(pause)

    def claim_server(self) -> BinaryIO | None:
        """Return the locked file whose holder is the server, or None if another process is."""
        file = open(os.open(self.folder / "server.lock", os.O_RDWR | os.O_CREAT, 0o600), "wb")  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file

    def has_server(self) -> bool:
        if claim := self.claim_server():
            claim.close()
        return claim is None

    def select(self, condition: str, *values: object) -> list[QueuedCommand]:
        query = f"SELECT {', '.join(QueuedCommand._fields)} FROM commands WHERE {condition}"
        return list(map(QueuedCommand._make, self.execute(query, values)))

    def get(self, number: int) -> QueuedCommand:
        if not (found := self.select("number = ?", number)):
            raise ControlError(f"Your queue on {socket.gethostname()} has no command q{number}.")
        return found[0]

    def earlier_than(self, command: QueuedCommand) -> list[QueuedCommand]:
        return [self.get(int(number)) for number in command.after.split()]

    def due(self, most: int) -> Iterator[QueuedCommand]:
        """Yield up to `most` new commands, and then the held ones whose turn has come."""
        yield from self.select("state = 'new' ORDER BY priority DESC, number LIMIT ?", most)
        for command in self.select("state = 'held' ORDER BY number"):
            states = {earlier.state for earlier in self.earlier_than(command)}
            if states == {"done"} or states & {"failed", "cancelled"}:
                yield command

    def has_work(self) -> bool:
        return bool(self.select("state = 'submitted' LIMIT 1") or next(self.due(1), None))

    def update(self, number: int, **columns: Any) -> None:
        if columns.get("state") in ENDED:
            columns["launch"] = None
        changes = ", ".join(f"{name} = ?" for name in columns)
        self.execute(f"UPDATE commands SET {changes} WHERE number = ?", [*columns.values(), number])

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise ControlError(
                f"The queue in {printable(str(self.folder))} cannot be used: {error}. Put that "
                "right, or set CHARM_GPUSCHED_STATE_DIR to a directory on a local disk."
            ) from error
