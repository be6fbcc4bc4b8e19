"""Runs tasks in the process that gets the scheduler's commands, without a child process.

A worker PE does so for `isolate=False` and `@coro`, and the caller does under the setting `debug`.
"""

import contextlib
import functools
import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import replace
from typing import NamedTuple, cast

from ..base.model.attempts import Cause, Failure
from ..runs.trials.reports import AnswerQueue, CallbackAnswer, Reporter
from ..scheduler import messages as m
from ..values.serialize import Packed, Payload
from .execution import Program, TaskEntry, TaskExecutor
from .report_batcher import ReportBatcher
from .services import RunnerOwner


class ReadyTask(NamedTuple):
    """A task whose data has reached this host."""

    task: int
    attempt: int
    payload: Payload
    program: Program | None
    """The job's program, if that must be loaded first."""


class InProcessRunner(ABC):
    """Holds one task at a time, and cannot interrupt it.

    Commands arrive in the owner's loop. A subclass chooses the thread that calls `run_task`, and
    what the process looks like meanwhile.
    """

    def __init__(
        self, owner: RunnerOwner, runner: int, executor: TaskExecutor, delay: float = 0
    ) -> None:
        """The first task waits for `delay` seconds."""
        self.id = runner
        self.job = self.nesting = 0
        self.executor = executor
        self._owner = owner
        self._delay = delay
        self._batcher = ReportBatcher(
            runner, 0, self._report_soon, owner.tell_caller, owner.loop.call_later
        )
        self._answers = AnswerQueue()
        self._reporter = Reporter(lambda report: self._answers.ask(report, self._batcher.report))
        executor.reporter = self._reporter
        executor.on_initialized = lambda took: self._report_soon(m.RunnerLoaded(self.id, took))
        self._to_load: Program | None = None
        self._held_task: int | None = None
        """The index of the task that the runner has been given and has not yet answered for."""
        self._ready: deque[ReadyTask] = deque()
        """That task, until a thread pops it: either to run it, or to give it back."""
        self._must_exit = False

    @abstractmethod
    def _on_task_ready(self) -> None:
        """Arrange for `run_task` to be called. This is called in the loop."""

    @abstractmethod
    def _task_scope(self, task: ReadyTask) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that prepares the process for a task, and undoes that."""

    @property
    def has_ready_task(self) -> bool:
        return bool(self._ready)

    def execute(self, command: m.RunnerCommand) -> None:
        """Carry out a command of the scheduler's."""
        match command:
            case m.LoadJob():
                self._to_load = cast(Program, command.program)
                self.job, self.nesting = command.job, self._to_load.nesting
            case m.RunTasks():
                (task,) = command.tasks
                self._fetch(cast(TaskEntry, task))
            case m.AnswerReport():
                self._answers.put(cast(CallbackAnswer, command.answer))
            case m.RecallTasks():
                self._owner.tell_scheduler(m.TasksReturned(self.id, []))
            case m.EvictTasks():
                self._answers.cancel(command.indices)
                if self._held_task in command.indices and (unstarted := self._pop_ready_task()):
                    self._release_task(m.TasksReturned(self.id, [unstarted.task]))
            case m.StopRunner():
                self._must_exit = True
                if self._held_task is None or self._pop_ready_task():
                    self._owner.tell_scheduler(m.RunnerExited(self.id))

    def abandon(self) -> None:
        """Give up the task, because the scheduler has gone. A running one is told if it asks."""
        self._pop_ready_task()
        self._answers.close()

    def run_task(self) -> None:
        """Run the ready task on this thread and report its outcome, unless it was taken back."""
        if (task := self._pop_ready_task()) is None:
            return
        outcome: bytes | Packed | Failure = Failure(Cause.CANCELLED, "the task was interrupted")
        start = time.time()
        try:
            with self._task_scope(task):
                failure = self._prepare(task.program)
                self._to_load = None  # Only now, as an interrupt may leave the setup half done.
                start = time.time()
                outcome = failure or self._run(task)
        finally:
            self._batcher.flush()
            event = self._event_for(task.task, outcome, start, time.time())
            self._owner.loop.call_soon(lambda: self._release_task(event))

    def _prepare(self, program: Program | None) -> Failure | None:
        return self.executor.load_function(self.job, program) if program else None

    def _run(self, task: ReadyTask) -> bytes | Packed | Failure:
        return self.executor.run(task.task, task.attempt, task.payload)

    def _fetch(self, task: TaskEntry) -> None:
        index, attempt, payload = task
        self._held_task, program = index, self._to_load

        def on_local(payloads: list[Payload]) -> None:
            item, *of_program = payloads
            local_program = replace(program, function=of_program[0]) if program else None
            self._ready.append(ReadyTask(index, attempt, item, local_program))
            self._on_task_ready()

        payloads = [payload, *([program.function] if program else ())]
        localize = functools.partial(self._owner.localize, payloads, on_local)
        delay, self._delay = self._delay, 0
        if delay:
            self._owner.loop.call_later(delay, localize)
        else:
            localize()

    def _pop_ready_task(self) -> ReadyTask | None:
        try:
            return self._ready.pop()
        except IndexError:
            return None

    def _event_for(
        self, index: int, outcome: bytes | Packed | Failure, start: float, end: float
    ) -> m.TaskFailed | m.TasksFinished:
        if isinstance(outcome, Failure):
            return m.TaskFailed(self.id, index, outcome, start, end)
        value = self._owner.keep(outcome.parts) if isinstance(outcome, Packed) else outcome
        is_kept, summaries = value is not outcome, [self.executor.summary]
        return m.TasksFinished(self.id, [index], [value], [start], [end], is_kept, summaries)

    def _release_task(self, event: object) -> None:
        """Report what has become of the task, and exit if the scheduler has asked for that."""
        self._held_task = None
        self._owner.tell_scheduler(event)
        if self._must_exit:
            self._owner.tell_scheduler(m.RunnerExited(self.id))

    def _report_soon(self, event: object) -> None:
        """Send an event to the scheduler, from any thread."""
        self._owner.loop.call_soon(lambda: self._owner.tell_scheduler(event))
