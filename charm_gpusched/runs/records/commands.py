"""Commands to a run and its answers, as files in the run's folder."""

import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from ...base import files

Verb = Literal["drain", "resume", "cancel"]

EXPIRY_SECONDS = 3600
_MAX_BYTES = 4096


@dataclass(frozen=True)
class RunCommand:
    id: str
    verb: Verb
    target: str
    graceful: bool = False


@dataclass(frozen=True)
class CommandAnswer:
    ok: bool
    message: str
    pending: bool = False
    """A note on the way; the final answer follows."""


class Mailbox:
    """Both ends of the exchange: the sender's, then the run's."""

    def __init__(self, run_folder: Path, run_id: str) -> None:
        self._run_id = run_id
        self._commands = run_folder / "commands"
        self._answers = run_folder / "answers"

    def send(self, verb: Verb, target: str, graceful: bool) -> str:
        command_id = f"{time.time_ns()}-{os.urandom(4).hex()}"
        content = {"run": self._run_id, "verb": verb, "target": target, "graceful": graceful}
        files.write_json(self._commands / command_id, content)
        return command_id

    def queued(self) -> list[str]:
        return [path.name for path in files.published(self._commands)]

    def read_answer(self, command_id: str) -> CommandAnswer | None:
        # Listing the folder gets past an NFS client's memory that the file was not there.
        if command_id not in os.listdir(self._answers):
            return None
        content = files.read_json(self._answers / command_id)
        return CommandAnswer(content["ok"], content["message"], content["pending"])

    def withdraw(self, command_id: str) -> None:
        """Take back a command that the run has not taken yet, and drop any answer."""
        files.remove(self._commands / command_id)
        files.remove(self._answers / command_id)

    def create(self) -> None:
        files.private_folder(self._answers)
        files.private_folder(self._commands)

    def take(self) -> list[RunCommand]:
        """The valid commands, oldest first. The others are refused and removed."""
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
                self.answer(path.name, CommandAnswer(False, f"The command was refused: {error}."))
            else:
                taken.append(command)
        return taken

    def answer(self, command_id: str, answer: CommandAnswer) -> None:
        files.write_json(self._answers / command_id, vars(answer))

    def _read(self, path: Path) -> RunCommand:
        content = files.read_json(path, _MAX_BYTES)
        verb, target = content.get("verb", ""), content.get("target")
        graceful = content.get("graceful", False)
        if verb not in get_args(Verb) or not isinstance(target, str) or not target:
            raise ValueError(f"it needs a target and one of the verbs {', '.join(get_args(Verb))}")
        if not isinstance(graceful, bool):
            raise ValueError("'graceful' must be true or false")
        if content.get("run") != self._run_id:
            raise ValueError("it is meant for another run")
        if files.age(path) > EXPIRY_SECONDS:
            raise ValueError("it was sent more than an hour ago")
        return RunCommand(path.name, verb, target, graceful)
