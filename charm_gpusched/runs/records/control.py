"""`connect()`: reads and steers a run from any process that shares its `state_dir`."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from ...base.errors import ControlError
from ...base.settings import checks
from ...base.text import printable
from ...scheduler.messages import ControlAnswer
from .commands import Mailbox
from .lookup import find_run
from .record import Status, StoredRun

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 1.5
_TIMEOUT_SECONDS = 30


def _print_note(note: str) -> None:
    print(printable(note), file=sys.stderr, flush=True)


class RunConnection:
    """A handle on a run. Each command returns the run's answer once it has been carried out."""

    def __init__(self, run: StoredRun, notify: Callable[[str], None] = _print_note) -> None:
        self._run = run
        self._notify = notify
        self._mailbox = Mailbox(run.folder, run.id)

    @property
    def run(self) -> str:
        return self._run.id

    def status(self) -> Status:
        return self._run.status()

    def drain(self, gpu: str | int, graceful: bool = False) -> str:
        """Empty a GPU, or all of a host's, and keep it empty. `graceful` lets its tasks finish."""
        return self._command("drain", gpu, graceful).message

    def resume(self, gpu: str | int) -> str:
        """Let a drained or quarantined GPU take tasks again."""
        return self._command("resume", gpu).message

    def cancel(self, task_id: str) -> str:
        """End one task, running or queued, by its id or by words of its label."""
        return self._command("cancel", task_id).message

    def stack(self, task_id: str) -> str:
        """Return the Python stack of a running task, which goes on running."""
        return self._command("stack", task_id).message

    def priority(self, task_id: str, priority: int) -> str:
        """Change a waiting task's priority. Higher goes first."""
        priority = checks.priority(priority, "priority")
        return self._command("priority", task_id, priority=priority).message

    def waiting(self) -> list[Mapping[str, Any]]:
        """Return the tasks that have not started, in the order in which they would."""
        return list(self._command("waiting", "").tasks)

    def _command(
        self, verb: str, target: str | int, graceful: bool = False, priority: int = 0
    ) -> ControlAnswer:
        self._require_running(self.status())
        try:
            command_id = self._mailbox.send(verb, str(target), bool(graceful), priority)
            try:
                answer = self._await_answer(command_id)
            except KeyboardInterrupt:
                self._mailbox.withdraw(command_id)
                raise
        except (OSError, ValueError) as error:
            raise ControlError(f"Run {self.run} cannot be reached: {error}.") from error
        self._mailbox.withdraw(command_id)
        if not answer.ok:
            raise ControlError(printable(answer.message))
        return answer

    def _await_answer(self, command_id: str) -> ControlAnswer:
        sent = time.monotonic()
        note = None
        while True:
            waited = time.monotonic() - sent
            # The status is read before the answer, because a run may answer and then end.
            status = self.status()
            answer = self._mailbox.read_answer(command_id)
            if answer and not answer.pending:
                return answer
            if answer and answer.message != note:
                note = answer.message
                self._notify(note)
            self._require_running(status)
            if note is None:
                self._require_progress(status, waited)
            time.sleep(_POLL_SECONDS)

    def _require_running(self, status: Status) -> None:
        if status["state"] != "running":
            fate = "has ended" if status["state"] == "ended" else "is dead"
            raise ControlError(f"Run {self.run} {fate}, so it takes no commands.")

    def _require_progress(self, status: Status, waited: float) -> None:
        if status["computing"] and waited > _PATIENCE_SECONDS:
            raise ControlError(
                f"The command is pending: main() of run {self.run} is computing without releasing "
                "the GIL, the run is stopped, or state_dir is slow. It stays queued for up to an "
                "hour, and is carried out when that is over."
            )
        if waited > _TIMEOUT_SECONDS:
            raise ControlError(
                f"The command is pending: run {self.run} has not confirmed it in "
                f"{_TIMEOUT_SECONDS} s, and may still carry it out. See `charm-gpusched status`."
            )


def connect(run: str | None = None) -> RunConnection:
    """Connect to the run with this id or name, or else the only live run, or else the latest."""
    return RunConnection(find_run(run))
