"""Runs tasks in the worker PE itself, for `isolate=False` and `@coro`."""

from __future__ import annotations

import contextlib
import copy
import functools
import pickle
import threading
import time
from dataclasses import replace
from typing import cast

from ..base.errors import ConfigError
from ..base.model.attempts import Cause, Failure, RunnerSpec
from ..caller_state.log_forwarding import LogEntry
from ..caller_state.mirror import FromRunner, Mirror, TaskNotice
from ..caller_state.process_state import ProcessState
from ..runs.trials import context
from ..runs.trials.context import Context
from ..runs.trials.reports import Answers, CallbackAnswer, Reporter
from ..scheduler import messages as m
from ..values.serialize import Packed, Payload
from ..worker import failures, protocol
from ..worker.execution import Executor, Program
from ..worker.handle import MESSAGE_WINDOW, Entry, WorkerServices
from ..worker.report_batcher import ReportBatcher
from ..worker.runner import gpu_binding
from .inline_output import CopiedOutput
from .internals import coroutines
from .internals.runtime import Runtime

_LONGEST_WAIT_FOR_CALLER = 10
"""Seconds. The whole PE waits, and it cannot be killed."""
_threads_before_task: dict[InlineRunner, list[threading.Thread]] = {}
"""For each task that holds its resources in this process."""


def current() -> InlineRunner | None:
    """The runner of the task that is calling."""
    return getattr(coroutines.current(), "inline_runner", None)


def is_tasks_thread() -> bool:
    """Whether the calling thread was started while such a task ran."""
    thread = threading.current_thread()
    return any(thread not in before for before in list(_threads_before_task.values()))


class PeMirror(Mirror):
    """The PE's chares share its state, so it follows a caller only while that one's task runs."""

    def __init__(self, worker: WorkerServices) -> None:
        super().__init__(self._tell_caller, context.running_attempt)
        self._worker = worker
        self._active: InlineRunner | None = None
        self._guard = contextlib.ExitStack()

    def enter(self, runner: InlineRunner) -> None:
        self._active = runner
        self._guard.enter_context(
            gpu_binding.kept(lambda text: self._tell_caller(TaskNotice(text)))
        )

    def leave(self) -> None:
        self._guard.close()
        with contextlib.suppress(ConfigError):  # The PE's own directory may have been deleted.
            self.follow(None, lambda *_: None)
        self._active = None

    def _tell_caller(self, message: LogEntry | TaskNotice) -> None:
        if self._active:
            self._active.tell_caller(pickle.dumps(message))


class InlineRunner:
    """It holds one task at a time, and cannot interrupt it.

    Orders and commands come in the loop. The task runs on the main thread, and reports by the loop.
    """

    def __init__(
        self,
        worker: WorkerServices,
        runtime: Runtime,
        mirror: PeMirror,
        initialised: dict[str, Executor],
        runner: int,
        spec: RunnerSpec,
    ) -> None:
        """`initialised` is shared by the PE's inline runners, so that an initializer runs once."""
        self.nesting = 0
        self._worker = worker
        self._runtime = runtime
        self._initialised = initialised
        self._id, self._delay = runner, spec.delay
        place = spec.place
        base = Context(place.host, worker.pe, list(place.gpu_ids), list(spec.gpu_uuids))
        self._mirror = mirror
        self._executor = Executor(base, mirror=mirror)
        self._relay = ReportBatcher(
            runner, 0, worker.report, worker.tell_caller, worker.loop.call_later
        )
        self._answers = Answers()
        self._reporter = Reporter(lambda report: self._answers.ask(report, self._relay.report))
        self._job = self._message_bytes = 0
        self._caught_up = threading.Event()
        self._to_load: m.LoadJob | None = None
        self._is_running = self._must_exit = False
        self._coroutine: object = None

    def send_order(self, order: protocol.Order) -> None:
        if isinstance(order, protocol.Forget):
            self._runtime.call_on_main(lambda: self._executor.forget(order.blob))

    def execute(self, command: m.RunnerCommand) -> None:
        if isinstance(command, m.LoadJob):
            self._to_load = command
        elif isinstance(command, m.RunTasks):
            self._feed(cast(Entry, command.tasks[0]))
        elif isinstance(command, m.ResumeTask):
            self._runtime.call_on_main(lambda: coroutines.resume(self._coroutine))
        elif isinstance(command, m.ResumeLogging):
            self._caught_up.set()
        elif isinstance(command, m.AnswerReport):
            self._answers.put(cast(CallbackAnswer, command.answer))
        elif isinstance(command, m.EvictTasks):
            self._answers.cancel(command.indices)
        elif isinstance(command, m.StopRunner):
            self._must_exit = True
            self._exit_if_asked()

    def tell_caller(self, message: bytes) -> None:
        """From the task. While it waits here, the standby thread turns the loop."""
        self._relay.log_records([message])
        self._message_bytes += len(message)
        must_wait = self._message_bytes >= MESSAGE_WINDOW
        self._caught_up.clear()
        self._worker.tell_caller(self._job, FromRunner([message], self._id if must_wait else None))
        if must_wait:
            self._message_bytes = 0
            self._caught_up.wait(_LONGEST_WAIT_FOR_CALLER)

    def lend_resources(self) -> None:
        """The task is about to wait for the pool, which may need this very GPU."""
        self._context, self._threads = context.current, _threads_before_task.pop(self)
        self._mirror.leave()
        self._output.close()
        self._report_soon(m.TaskSuspended(self._id))

    def wait_for_resources(self) -> None:
        self._report_soon(m.TaskWoken(self._id))
        coroutines.pause()
        context.current, _threads_before_task[self] = self._context, self._threads
        self._mirror.enter(self)
        self._output = CopiedOutput(self._log)
        self._executor.follow_caller()

    def _feed(self, task: Entry) -> None:
        self._is_running = True
        assign, self._to_load = self._to_load, None
        program = cast(Program, assign.program) if assign else Program(b"")

        def on_local(payloads: list[Payload]) -> None:
            local = replace(program, function=payloads[1], setup=program.setup and payloads[2])
            load = assign and assign._replace(program=local)
            entry = task[0], task[1], payloads[0]
            self._runtime.call_on_main(lambda: coroutines.spawn(lambda: self._run(entry, load)))

        payloads = [task[2], program.function, program.setup or b""]
        delay, self._delay = self._delay, 0
        if delay:
            self._worker.loop.call_later(delay, lambda: self._worker.localize(payloads, on_local))
        else:
            self._worker.localize(payloads, on_local)

    def _run(self, task: Entry, load: m.LoadJob | None) -> None:
        self._coroutine = coroutines.current()
        coroutines.current().inline_runner = self
        _threads_before_task[self] = threading.enumerate()
        self._mirror.enter(self)
        name = f"{load.job if load else self._job}.{task[0]}"
        self._log = functools.partial(self._relay.log, name, task[1])
        self._output = CopiedOutput(self._log)
        trouble = self._load(load.job, cast(Program, load.program)) if load else self._follow()
        start, state = time.time(), ProcessState()
        outcome = trouble or self._executor.run(*task)
        state.restore()
        self._mirror.leave()
        self._output.close()
        self._relay.flush()
        context.current = None
        del _threads_before_task[self]
        if isinstance(outcome, Failure):
            self._report_soon(m.TaskFailed(self._id, task[0], outcome, start, time.time()))
        else:
            value = self._worker.keep(outcome.parts) if isinstance(outcome, Packed) else outcome
            times, is_kept = ([start], [time.time()]), value is not outcome
            self._report_soon(m.TasksFinished(self._id, [task[0]], [value], *times, is_kept))

    def _follow(self) -> Failure | None:
        try:
            self._executor.follow_caller()
        except Exception as error:
            return failures.from_exception(error, Cause.SETUP)
        return None

    def _load(self, job: int, program: Program) -> Failure | None:
        self.nesting, self._job = program.nesting, job
        initialised = self._initialised
        if program.setup_key and program.setup_key not in initialised:
            initialised.clear()  # This initializer may overwrite the others' globals.
        self._executor = copy.copy(initialised.get(program.setup_key, self._executor))
        self._executor.reporter = self._reporter
        trouble = self._executor.load(job, program)
        if trouble is None:
            initialised[program.setup_key] = self._executor
        return trouble

    def _report_soon(self, event: object) -> None:
        def report() -> None:
            self._worker.report(event)
            if isinstance(event, m.TaskFailed | m.TasksFinished):
                self._is_running = False
                self._exit_if_asked()

        self._worker.loop.call_soon(report)
        self._runtime.flush()

    def _exit_if_asked(self) -> None:
        if self._must_exit and not self._is_running:
            self._worker.report(m.RunnerExited(self._id))
