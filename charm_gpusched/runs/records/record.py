"""A run's folder in `state_dir`: `RunRecord` writes it, and `StoredRun` reads it."""

import contextlib
import os
import shutil
import time
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from ...base import files, lease
from ...base.errors import ControlError
from .endings import KILLED, Ending
from .events import Event, EventLog, EventReader
from .task_logs import TaskLog

Status = dict[str, Any]
"""The content of status.json, whose fields docs/monitoring.md lists."""

FORMAT = 3
STALE_SECONDS = 1.5
"""A live run whose status is older than this is held up: by native code that keeps the GIL on
PE 0, or by the disk."""

COMMANDS = "commands"
ANSWERS = "answers"
_PREFIX = "run-"
_STATUS = "status.json"
_EVENTS = "events.jsonl"
_LEASE = "alive"
_LOGS = "logs"
_SILENCE_NOT_WORTH_WATCHING = 120
_SILENCE_OF_THE_DEAD = 7 * 86400


def new_run_id() -> str:
    """Make an id from the date and time in UTC, the millisecond and six random digits."""
    seconds, milliseconds = divmod(time.time_ns() // 10**6, 1000)
    stamp = time.strftime("%y%m%d-%H%M%S", time.gmtime(seconds))
    return f"{stamp}-{milliseconds:03x}{os.urandom(3).hex()}"


class RunRecord:
    """Creates and writes the folder of a live run. Every method may raise OSError."""

    def __init__(self, state_dir: Path, run_id: str, events: EventLog | None = None) -> None:
        self.events = events or EventLog()
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder = files.private_folder(state_dir.absolute() / f"{_PREFIX}{run_id}")
        self.logs_folder = self.folder / _LOGS
        self._status = _blank_status(run_id, time.time())
        for name in ANSWERS, COMMANDS:
            files.private_folder(self.folder / name)
        self._lease = lease.FileLease(self.folder / _LEASE)
        try:
            # Last, because the log is what makes the folder count as a run.
            self._log_file = files.create(self.folder / _EVENTS)
        except OSError:
            self._lease.close()
            raise

    def publish(self, status: Status) -> None:
        """Write the new events, and replace the status."""
        self._status = status
        try:
            self.events.write_to(self._log_file)
        finally:
            files.write_json(self.folder / _STATUS, {"format": FORMAT, **status})

    def close(self) -> None:
        with contextlib.closing(self._lease), contextlib.closing(self._log_file):
            self.publish({**self._status, "state": "ended"})


class StoredRun:
    """Reads the folder of one of this user's runs, whether it is live or over."""

    def __init__(self, state_dir: Path, run_id: str) -> None:
        self.id = run_id
        self.folder = state_dir / f"{_PREFIX}{run_id}"

    def is_alive(self) -> bool:
        if not os.path.lexists(f"{self.folder}/{_LEASE}"):
            return False  # As in most of thousands, where the steps below would add up.
        alive = lease.alive_by_lock(path := self.folder / _LEASE)
        if alive is not None:
            return alive
        try:
            silence = files.age(path)
        except OSError:
            return False
        if abs(silence) < 2 * lease.BEAT_SECONDS:
            return True
        return silence < _SILENCE_NOT_WORTH_WATCHING and path in lease.living([path])

    def has_recent_heartbeat(self) -> bool:
        beat = lease.last_beat(self.folder / _LEASE)
        return beat is not None and time.time() - beat < _SILENCE_NOT_WORTH_WATCHING

    def is_surely_over(self) -> bool:
        """Return True if the run cannot come back, as one that is stopped on another host can."""
        alive = lease.alive_by_lock(path := self.folder / _LEASE)
        if alive is None:
            return time.time() - (lease.last_beat(path) or time.time()) > _SILENCE_OF_THE_DEAD
        return not alive

    def delete(self) -> None:
        try:
            shutil.rmtree(self.folder)
        except OSError as error:
            raise ControlError(f"Run {self.id} cannot be deleted: {error}.") from error

    def status(self) -> Status:
        """Return the last status, with its age and whether the run has died since."""
        alive = self.is_alive()  # Before the status, or a run that just ends would seem dead.
        try:
            status, age = self._last_status()
            commands = len(files.published(self.folder / COMMANDS)) if alive else 0
        except (OSError, ValueError) as error:
            raise ControlError(f"Run {self.id} cannot be read: {error}.") from error
        if status.get("format", FORMAT) not in range(1, FORMAT + 1):
            raise ControlError(
                f"Run {self.id} was recorded by a newer charm_gpusched. Upgrade to read it."
            )
        if not alive and status["state"] != "ended":
            status |= {"state": "dead", **KILLED.fields()}
        elif "ending" not in status:  # It is still running, or its format does not say.
            status |= {
                **Ending().fields(),
                "ending": "ended" if status["state"] == "ended" else None,
            }
        computing = status["state"] == "running" and age > STALE_SECONDS
        return {**status, "age": max(age, 0), "computing": computing, "pending_commands": commands}

    def events(self) -> Iterator[Event]:
        return self.event_reader().read()

    def event_reader(self) -> EventReader:
        return EventReader(self.folder / _EVENTS)

    def log_of(self, task_id: str) -> TaskLog:
        """Return a task's log, which is empty if it printed nothing or had to make room."""
        return TaskLog(self.folder / _LOGS / task_id)

    def _last_status(self) -> tuple[Status, float]:
        try:
            return files.read_json(self.folder / _STATUS), files.age(self.folder / _STATUS)
        except FileNotFoundError:
            log = self.folder / _EVENTS
            return _blank_status(self.id, files.modified(log)), files.age(log)


def stored_runs(state_dir: Path, known: Container[str] = ()) -> list[StoredRun]:
    """Return this user's runs, oldest first. The folders of `known` ones are not looked into."""
    try:
        names = sorted(name for name in os.listdir(state_dir) if name.startswith(_PREFIX))
    except OSError:
        return []
    runs = (StoredRun(state_dir, name.removeprefix(_PREFIX)) for name in names)
    return [run for run in runs if run.id in known or _is_own_record(run.folder)]


def _is_own_record(folder: Path) -> bool:
    try:
        is_ours = isinstance(folder, files.TrustedPath) or folder.lstat().st_uid == os.geteuid()
    except OSError:
        return False
    return is_ours and os.path.isfile(f"{folder}/{_EVENTS}")


def read_status(state_dir: Path, run_id: str) -> Status | None:
    """Return the status as the run last published it, or None. Unlike `status`, it never waits."""
    try:
        return files.read_json(StoredRun(state_dir, run_id).folder / _STATUS)
    except (OSError, ValueError):
        return None


def _blank_status(run_id: str, started: float) -> Status:
    """Return the status of a run that has not published one yet."""
    return {
        "run": run_id,
        "script": "",
        "state": "running",
        "started": started,
        "time": started,
        "tasks": dict.fromkeys(("queued", "running", "done", "failed", "retries"), 0),
        "gpus": [],
        "running": [],
        "jobs": [],
        "waiting": [],
    }
