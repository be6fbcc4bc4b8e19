"""Carries commands to a run, and its answers back, as files in the run's folder."""

import os
import shutil
import time
from pathlib import Path

from ...base import files
from ...base.settings import checks
from ...scheduler.messages import ControlAnswer, ControlRequest
from .record import ANSWERS, COMMANDS

_VERBS = "drain", "resume", "cancel", "priority", "waiting", "stack"
_EXPIRY_SECONDS = 3600
_MAX_BYTES = 4096


class Mailbox:
    """A sender uses `send`, `read_answer` and `withdraw`. The run uses `take` and `answer`."""

    def __init__(self, run_folder: Path, run_id: str) -> None:
        self._run_id = run_id
        self._commands = run_folder / COMMANDS
        self._answers = run_folder / ANSWERS

    def send(self, verb: str, target: str, graceful: bool, priority: int = 0) -> str:
        command_id = f"{time.time_ns()}-{os.urandom(4).hex()}"
        content = {"run": self._run_id, "verb": verb, "target": target, "graceful": graceful}
        files.write_json(self._commands / command_id, content | {"priority": priority})
        return command_id

    def read_answer(self, command_id: str) -> ControlAnswer | None:
        # Listing the folder gets past an NFS client's memory that the file was not there.
        if command_id not in os.listdir(self._answers):
            return None
        content = files.read_json(self._answers / command_id)
        ok, message, tasks = content["ok"], content["message"], content.get("tasks", ())
        return ControlAnswer(command_id, ok, message, content["pending"], tasks)

    def withdraw(self, command_id: str) -> None:
        """Take back a command that the run has not taken yet, and drop any answer."""
        files.remove(self._commands / command_id)
        files.remove(self._answers / command_id)

    def take(self) -> list[ControlRequest]:
        """Remove and return the valid commands, oldest first. The others are refused."""
        taken = []
        for path in files.published(self._commands):
            try:
                command = self._read(path)
                path.unlink()  # Of the run and a sender that withdraws, only one succeeds.
            except FileNotFoundError:
                continue
            except (OSError, ValueError) as error:
                if path.is_dir():  # Given a named pipe, rmtree would wait for its writer.
                    shutil.rmtree(path, ignore_errors=True)
                files.remove(path)
                self.answer(ControlAnswer(path.name, False, f"The command was refused: {error}."))
            else:
                taken.append(command)
        return taken

    def answer(self, answer: ControlAnswer) -> None:
        content = {"ok": answer.ok, "message": answer.message, "pending": answer.pending}
        files.write_json(self._answers / str(answer.request), content | {"tasks": answer.tasks})

    def _read(self, path: Path) -> ControlRequest:
        content = files.read_json(path, _MAX_BYTES)
        verb, target = content.get("verb", ""), content.get("target")
        graceful = content.get("graceful", False)
        if verb not in _VERBS or not isinstance(target, str) or not (target or verb == "waiting"):
            raise ValueError(f"it needs a target and one of the verbs {', '.join(_VERBS)}")
        if not isinstance(graceful, bool):
            raise ValueError("'graceful' must be true or false")
        if content.get("run") != self._run_id:
            raise ValueError("it is meant for another run")
        if files.age(path) > _EXPIRY_SECONDS:
            raise ValueError("it was sent more than an hour ago")
        priority = checks.priority(content.get("priority", 0), "priority")
        return ControlRequest(path.name, verb, target, graceful, priority)
