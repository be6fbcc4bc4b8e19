"""Looking at a run and commanding it from any process that shares its `state_dir`."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from ...base.errors import ControlError
from ...base.settings.loading import load_settings
from ...base.text import printable
from ..views.progress import describe_program, slurm_names
from .commands import CommandAnswer, Verb
from .record import Status, StoredRun, read_status, stored_runs

_POLL_SECONDS = 0.02
_CHECK_SECONDS = 0.25
_PATIENCE_SECONDS = 1.5
_TIMEOUT_SECONDS = 30


def _print_note(note: str) -> None:
    print(printable(note), file=sys.stderr, flush=True)


class RunConnection:
    """A run, from outside. A command returns the run's answer once it has been carried out."""

    def __init__(self, run: StoredRun, notify: Callable[[str], None] = _print_note) -> None:
        self._run = run
        self._notify = notify

    @property
    def run(self) -> str:
        return self._run.id

    def status(self) -> Status:
        return self._run.status()

    def drain(self, gpu: str | int, graceful: bool = False) -> str:
        """Empty a GPU, or all of a host's, and keep it empty. `graceful` lets its tasks finish."""
        return self._command("drain", gpu, graceful)

    def resume(self, gpu: str | int) -> str:
        """Let a drained or quarantined GPU take tasks again."""
        return self._command("resume", gpu)

    def cancel(self, task_id: str) -> str:
        """End one task, running or queued, by its id or by words of its label."""
        return self._command("cancel", task_id)

    def _command(self, verb: Verb, target: str | int, graceful: bool = False) -> str:
        self._require_running(self.status())
        mailbox = self._run.mailbox
        try:
            command_id = mailbox.send(verb, str(target), bool(graceful))
            try:
                answer = self._await_answer(command_id)
            except KeyboardInterrupt:
                mailbox.withdraw(command_id)
                raise
        except (OSError, ValueError) as error:
            raise ControlError(f"Run {self.run} cannot be reached: {error}.") from error
        mailbox.withdraw(command_id)
        if not answer.ok:
            raise ControlError(printable(answer.message))
        return answer.message

    def _await_answer(self, command_id: str) -> CommandAnswer:
        sent = time.monotonic()
        next_check = sent + _CHECK_SECONDS
        note = None
        while True:
            waited = time.monotonic() - sent
            # The status is read before the answer, because a run may answer and then end.
            status = None
            if time.monotonic() >= next_check:
                status, next_check = self.status(), time.monotonic() + _CHECK_SECONDS
            answer = self._run.mailbox.read_answer(command_id)
            if answer and not answer.pending:
                return answer
            if answer and answer.message != note:
                note = answer.message
                self._notify(note)
            if status:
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
    """The run with this id, or else the only live run, or else the latest one."""
    return RunConnection(choose_run(run))


def choose_run(run: str | None) -> StoredRun:
    state_dir = load_settings()[0].state_dir
    if run is not None:
        return find_run(state_dir, run)
    live = [stored for stored in stored_runs(state_dir) if stored.is_alive()]
    if len(live) > 1:
        raise ControlError(f"Several runs are live. Choose one with --run ID:{_listing(live)}")
    return live[0] if live else find_run(state_dir, None)


def find_run(state_dir: Path, name: str | None) -> StoredRun:
    """The run of that SLURM job, or whose id is, begins or ends so. Without a name, the latest."""
    runs = stored_runs(state_dir)
    if not runs:
        raise ControlError(
            f"No run of yours is recorded in {printable(str(state_dir))}. If one uses another "
            "state_dir, set CHARM_GPUSCHED_STATE_DIR to it."
        )
    if name is None:
        return runs[-1]
    matches = [run for run in runs if run.id == name] or _matches(state_dir, runs, name)
    if not matches:
        raise ControlError(f"There is no run {name!r}. The latest are:{_listing(runs[-5:])}")
    if len(matches) > 1:
        raise ControlError(f"{name!r} fits several runs:{_listing(matches)}")
    return matches[0]


def _matches(state_dir: Path, runs: list[StoredRun], name: str) -> list[StoredRun]:
    jobs = {run: slurm_names(read_status(state_dir, run.id) or {}) for run in runs}
    if of_job := [run for run in runs if name in jobs[run]]:
        # A requeued job has several runs in turn, and the last one is meant.
        is_one_job = len({jobs[run][0] for run in of_job}) == 1
        return [run for run in of_job if run.is_alive()] or (of_job[-1:] if is_one_job else of_job)
    if name.isdecimal() and any(jobs.values()):
        # It may be the id of a job that has no run yet, and must not pass for a piece of an id.
        return [run for run in runs if name in run.id.split("-")]
    return [run for run in runs if run.id.startswith(name) or run.id.endswith(name)]


def _listing(runs: list[StoredRun]) -> str:
    lines = []
    for run in runs:
        try:
            status = run.status()
            lines.append(f"{run.id}  {status['state']}  {describe_program(status)}")
        except ControlError:
            lines.append(f"{run.id}  unreadable")
    return "".join(f"\n  {printable(line)}" for line in lines)
