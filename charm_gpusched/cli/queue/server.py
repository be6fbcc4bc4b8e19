"""The process that `add` starts. It runs the store's commands in a `Pool`, until it is idle."""

import contextlib
import itertools
import json
import os
import sys
import time

from ...api.calls.futures import TaskFuture
from ...api.plain.pool import Pool
from ...base.errors import GpuSchedError, TaskCancelledError, TaskTimeoutError
from ...base.model.attempts import TIMEOUT_STATUS, shell_status
from ...base.settings.loading import load_settings
from ...base.text import printable
from ..exec import shell
from ..exec.command import options_of_a_command
from . import program
from .store import ENDED, POLL_SECONDS, RUN_NAME, QueuedCommand, QueueStore, queue_folder

_MOST_AT_ONCE = 50
"""The number of commands that one transaction submits, while `add` and `queue` wait for it."""


def main() -> int:
    """Serve the queue. The one argument is the descriptor from `claim_server`."""
    try:
        store, (settings, origins) = QueueStore(queue_folder()), load_settings()
        given = {name: getattr(settings, name) for name in origins if origins[name] != "default"}
        given |= {"state_dir": settings.state_dir, "name": RUN_NAME, "debug": False}
        os.chdir("/")  # The directory of the first `add` may be deleted.
        sys.argv, claim = ["queue"], int(sys.argv[1])
        # The commands' output is in their logs, and would make the server's own grow for ever.
        with Pool(**given) as pool, open(os.devnull, "w") as null, contextlib.redirect_stderr(null):
            _Server(store, pool).serve(claim, settings.idle_timeout)
    except GpuSchedError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


class _Server:
    def __init__(self, store: QueueStore, pool: Pool) -> None:
        self._store, self._pool, self._client = store, pool, pool._client()
        self._run = self._client.welcome.run_id
        self._ended: list[tuple[int, TaskFuture[None], BaseException | None]] = []

    def serve(self, claim: int, idle_timeout: float) -> None:
        """Return once the queue is idle or is told to stop. Raise if the pool has died."""
        store, seen, has_more, has_work, last_change = self._store, None, True, True, 0.0
        with store.transaction():
            store.execute("UPDATE server SET run = ?", [self._run])
        while not self._client.ending:
            with store.transaction():
                version = store.execute("PRAGMA data_version").fetchone()  # Others' changes.
                if has_more or self._ended or version != seen:
                    has_more, has_work = self._step(), store.has_work()
                    seen, last_change = version, time.monotonic()
                if store.execute("SELECT 1 FROM server WHERE must_stop").fetchone():
                    return
                if not has_work and time.monotonic() >= last_change + idle_timeout:
                    os.close(claim)  # From here on, an `add` starts another server.
                    return
            time.sleep(POLL_SECONDS)
        with store.transaction():
            self._step()
        raise GpuSchedError(self._client.ending.message)

    def _step(self) -> bool:
        """Record what has ended, and take some of what is due. Return True if any was due."""
        while self._ended:
            self._record(*self._ended.pop(0))
        due = list(itertools.islice(self._store.due(_MOST_AT_ONCE), _MOST_AT_ONCE))
        for command in due:
            try:
                self._take(command)
            except GpuSchedError as error:
                if not self._client.ending:
                    self._store.update(command.number, state="failed", reason=printable(str(error)))
        return bool(due)

    def _take(self, command: QueuedCommand) -> None:
        """Submit a command, hold it back, or cancel it because an earlier one has not succeeded."""
        store, number = self._store, command.number
        query = "SELECT launch FROM commands WHERE number = ?"
        launch = json.loads(store.execute(query, [number]).fetchone()[0])
        options = shell.call_options(options_of_a_command(launch))
        self._client.refuse_if_impossible(options["resources"])
        missing = [earlier for earlier in store.earlier_than(command) if earlier.state != "done"]
        if bad := [earlier.id for earlier in missing if earlier.state in ENDED]:
            store.update(number, state="cancelled", reason=f"{bad[0]} did not succeed")
        elif missing:
            store.update(number, state="held")
        else:
            variables = launch["variables"]
            changes = {n: variables.get(n) for n, _ in variables.items() ^ os.environ.items()}
            label = f"{command.id} {command.label}"
            item = label, launch["words"], launch["directory"], changes, launch["umask"]
            options["priority"] = command.priority
            future = self._pool.apply_async(program.command, item, **options)

            def on_ended(error: BaseException | None) -> None:
                self._ended.append((number, future, error))

            future._set_callbacks(on_ended, on_ended)
            store.update(number, state="submitted", run=self._run, task=future.task_id)

    def _record(self, number: int, future: TaskFuture[None], error: BaseException | None) -> None:
        if error is None:
            self._store.update(number, state="done")
            return
        if isinstance(error, TaskCancelledError) and not self._client.ending:
            state = "cancelled"
        else:  # Without a host it has not failed: the pool has died, or has no working GPU left.
            state = "failed" if future.host else "stranded"
        reason = printable(getattr(error, "reason", str(error)))
        status = TIMEOUT_STATUS if isinstance(error, TaskTimeoutError) else None
        if isinstance(error, shell.CommandError):
            status = shell_status(error.returncode)
        self._store.update(number, state=state, reason=reason, exit_status=status)
