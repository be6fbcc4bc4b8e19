"""Feeds the scheduler's engine, and takes its commands to workers, callers and the run's record."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from ...api.connection import AskStatus, RunnersEnded, Status
from ...base.background import Background
from ...base.loop import Loop
from ...base.model.cluster import Cluster
from ...base.program.launch_info import launch_info
from ...base.settings.fields import Settings
from ...runs.records.endings import Ending
from ...runs.records.recorder import Recorder
from ...runs.views.progress import ProgressLines, summary_lines
from ...scheduler import messages as m
from ...scheduler.engine import Engine
from ...values.serialize import blobs_in
from ...values.transfer.storage import Free
from ...worker.report_batcher import Logged
from ..messages import caller_pe
from ..router import SCHEDULER_PE, Router
from .task_directories import read_directory

_TICK_SECONDS = 0.25
_EXIT_SECONDS = 4
_JOBS_PUBLISHED = 100

_NewTasks = m.TasksSubmitted | m.TasksRestored | m.TaskRejected


class SchedulerDriver:
    """Does the I/O for the engine, which only decides."""

    def __init__(
        self,
        loop: Loop,
        router: Router,
        cluster: Cluster,
        settings: Settings,
        about: dict[str, Any],
        code_folder: str,
        say: Callable[[str], None],
    ) -> None:
        """`about` holds the status's fields that name the run. git is asked in `code_folder`."""
        self._loop = loop
        self._router = router
        self._say = say
        self._about = {**about, "state": "running", "started": time.time()}
        allocations = (caller := launch_info().caller) and caller.allocations
        self._engine = engine = Engine(cluster, settings, time.monotonic(), allocations)
        self._events: list[object] = []
        self._progress = None if launch_info().shows_progress else ProgressLines()
        self._storage = Background("task directories")
        self._wants_summary = False
        self._is_shutting_down = False
        self._recorder = Recorder(
            settings.state_dir,
            about["run"],
            code_folder,
            lambda command: router.send(router.pe, command),
            say,
        )
        gpus = [{key: gpu[key] for key in ("id", "uuid", "name")} for gpu in self._status()["gpus"]]
        self._recorder.log([{"event": "run", **about, "gpus": gpus}])
        self._recorder.publish(self._status())
        router.on(dict.fromkeys(engine.event_types, self.on_event))
        router.on({m.JobOpened: self._on_job_opened, AskStatus: self._on_ask_status})
        router.on(dict.fromkeys(get_args(_NewTasks), self._on_new_tasks))
        router.on({m.Shutdown: self._on_shutdown})
        router.on({Logged: lambda logged: self._recorder.logs.add(logged.texts)})
        loop.every(_TICK_SECONDS, self._on_tick)

    @property
    def has_work(self) -> bool:
        return self._engine.has_work

    def on_loss(self, event: m.PesGone) -> None:
        self._decide()
        # Tasks on those PEs may have made calls of their own, which nobody waits for now.
        for job in self._engine.open_jobs:
            if caller_pe(job) in event.pes:
                self.on_event(m.JobCancelled(job))
        self.on_event(event)

    def shut_down(self, ending: Ending, then: Callable[[], None]) -> None:
        """Stop the runners, and call `then` once they have gone and their GPUs are free."""
        self._decide()
        self._is_shutting_down, status = True, self._status(is_last=True)
        status |= ending.fields()

        def finish() -> None:
            status["time"] = time.time()
            self._recorder.close(status)
            for line in summary_lines(status) if self._wants_summary else ():
                self._say(line)
            then()

        self.on_event(m.Shutdown())
        self._when_runners_have_gone(finish, time.monotonic() + _EXIT_SECONDS)

    def _on_shutdown(self, event: m.Shutdown) -> None:
        """Stop the runners for a caller that is willing to wait, and tell it when they are gone."""
        answer = partial(self._router.send, self._router.sender, RunnersEnded())
        self.on_event(event)
        self._when_runners_have_gone(answer, math.inf)

    def _when_runners_have_gone(self, then: Callable[[], None], deadline: float) -> None:
        self._decide()
        if self._engine.has_runner_processes and time.monotonic() < deadline:
            self._loop.call_later(0.002, partial(self._when_runners_have_gone, then, deadline))
        else:
            then()

    def _on_job_opened(self, event: m.JobOpened) -> None:
        self._wants_summary |= event.spec.progress
        self.on_event(event)

    def _on_new_tasks(self, event: _NewTasks) -> None:
        if event.record:
            kind = "restored" if isinstance(event, m.TasksRestored) else "tasks"
            self._recorder.log([{"event": kind, "job": event.job, "columns": event.record}])
        self.on_event(event)

    def on_event(self, event: object) -> None:
        """Queue an event. The engine gets all those of one turn of the loop together."""
        if not self._events:
            self._router.defer(self._decide)
        self._events.append(event)

    def _decide(self) -> None:
        """Give the engine all events that have gathered, and send its commands on."""
        events, self._events = self._events, []
        commands, send = self._engine.handle(events, time.monotonic()), self._router.send
        for pe, command in commands.for_workers:
            send(pe, command)
        for outcome in commands.for_callers:
            send(caller_pe(outcome.job), outcome)
        for request in commands.for_slurm:
            send(SCHEDULER_PE, request)  # On to the caller, whose children the launchers are.
        for question in commands.for_storage:
            self._storage.submit(partial(self._read_directory, question))
        for answer in commands.answers:
            if isinstance(answer.request, int):  # It came from a caller, not from the command line.
                send(caller_pe(answer.request), answer)
            else:
                self._recorder.answer(answer, self._status())
        if commands.unwanted:
            for blob in blobs_in(commands.unwanted):
                send(blob.id.owner, Free(blob.id))
        for notice in commands.notices:
            self._say(notice)
        self._recorder.log(commands.log)

    def _read_directory(self, question: m.ReadDirectory) -> None:
        self._router.send(self._router.pe, read_directory(question))

    def _status(
        self, most_jobs: int | None = _JOBS_PUBLISHED, is_last: bool = False
    ) -> dict[str, Any]:
        status = self._engine.status(time.monotonic(), most_jobs, is_last)
        return {**self._about, "time": time.time(), **status}

    def _on_ask_status(self, question: AskStatus) -> None:
        self._decide()
        self._router.send(self._router.sender, Status(question.request, self._status(None)))

    def _on_tick(self) -> None:
        if not self._is_shutting_down:
            status = self._status()
            self._recorder.publish(status)
            for line in self._progress.due(status) if self._progress else ():
                self._say(line)
        self.on_event(m.Tick(time.time()))
