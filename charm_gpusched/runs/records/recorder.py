"""Keeps the run's folder in `state_dir`, on a thread of its own: a slow disk delays no task."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ...base.files import NotPrivateError
from ...base.text import printable
from ...scheduler.messages import ControlAnswer, ControlRequest
from .catalog import size_warning
from .commands import Mailbox
from .events import EventLog
from .git import commit_at
from .record import RunRecord, Status
from .task_logs import LogWriter

T = TypeVar("T")
_COMMAND_SECONDS = 0.5
"""Commands are looked for after each status, and this often when none comes."""
_OPEN_SECONDS = 0.2
_CLOSE_SECONDS = 20
_SURVEY_SECONDS = 0.5
"""How long the end of a very short run waits for `_survey`."""
_LOG_SECONDS = 0.2
_LOGS_AT_ONCE = 200
"""The most logs written in one turn. In a flood, most of the rest are dropped while they wait."""


class Recorder:
    """Writes a run's status, events and logs on a thread, and reads its commands."""

    def __init__(
        self,
        state_dir: Path,
        run_id: str,
        code_folder: str,
        on_command: Callable[[ControlRequest], None],
        say: Callable[[str], None],
    ) -> None:
        """`on_command` and `say` are called on the recorder's threads."""
        self._state_dir = state_dir
        self._on_command = on_command
        self._say = say
        self._log = EventLog()
        self.logs = LogWriter()
        self._logs_are_over = threading.Event()
        self._status: deque[Status] = deque(maxlen=1)
        self._answers: deque[ControlAnswer] = deque()
        self._has_news, self._is_open = threading.Event(), threading.Event()
        self._is_closing = self._has_warned = False
        self._commit: str | None = None
        self._thread = threading.Thread(
            target=self._run, args=[run_id, code_folder], name="gpusched-recorder", daemon=True
        )
        self._thread.start()
        # On any sound disk, a program can `connect()` to its run as soon as the pool has started.
        self._is_open.wait(_OPEN_SECONDS)

    def log(self, events: Iterable[Mapping[str, Any]]) -> None:
        for event in events:
            self._log.append({"time": time.time(), **event})
            if event["event"] == "attempt":
                self.logs.note_failure(f"{event['job']}.{event['index']}")

    def publish(self, status: Status) -> None:
        self.logs.running = {row["task"] for row in status["running"]}
        self._log.flush()
        self._status.append(status)
        self._has_news.set()

    def answer(self, answer: ControlAnswer, status: Status) -> None:
        """Write the status and then the answer, so that its reader sees the command's effect."""
        self._log.flush()
        self._status.append(status)
        self._answers.append(answer)
        self._has_news.set()

    def close(self, status: Status) -> None:
        self._log.flush()
        self.log([{"event": "end"}])
        self._status.append(status)
        self._is_closing = True
        self._has_news.set()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self, run_id: str, code_folder: str) -> None:
        record = self._try(RunRecord, self._state_dir, run_id, self._log)
        self._is_open.set()
        if record is None:
            return
        # Logs may be many files, and must not hold up the status.
        logs = threading.Thread(
            target=self._write_logs, args=[record.logs_folder], name="gpusched-logs", daemon=True
        )
        logs.start()
        survey = threading.Thread(
            target=self._survey, args=[code_folder], name="gpusched-survey", daemon=True
        )
        survey.start()
        mailbox = Mailbox(record.folder, run_id)
        while True:
            self._has_news.wait(_COMMAND_SECONDS)
            self._has_news.clear()
            if is_last := self._is_closing:
                survey.join(_SURVEY_SECONDS)
            answers = [self._answers.popleft() for _ in range(len(self._answers))]
            if self._status:
                self._try(record.publish, {**self._status.pop(), "commit": self._commit})
            for answer in answers:
                self._try(mailbox.answer, answer)
            if is_last:
                self._logs_are_over.set()
                logs.join()
                self._try(record.close)
                return
            for command in self._try(mailbox.take) or []:
                self._on_command(command)

    def _survey(self, code_folder: str) -> None:
        """Look up the commit and the size of all records, either of which may take a while."""
        self._commit = commit_at(code_folder)
        if warning := size_warning(self._state_dir):
            self._say(warning)

    def _write_logs(self, folder: Path) -> None:
        while not self._logs_are_over.wait(_LOG_SECONDS):
            self._try(self.logs.write_to, folder, _LOGS_AT_ONCE)
        self._try(self.logs.write_to, folder)

    def _try(self, action: Callable[..., T], *args: object) -> T | None:
        """Call `action`. If the disk fails, warn once and return None, as the run must go on."""
        try:
            return action(*args)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                is_refused = isinstance(error, NotPrivateError)
                other_way = ", or list it in trusted_folders" if is_refused else ""
                self._say(
                    f"state_dir {printable(str(self._state_dir))} cannot be written "
                    f"({error.strerror or error}). The run goes on, but status, drain and report "
                    f"may not see it. Set CHARM_GPUSCHED_STATE_DIR to another directory{other_way}."
                )
            return None
