"""Runs a task as a coroutine of the worker PE itself, for `isolate=False` and `@coro`."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ..base.errors import ConfigError
from ..base.model.attempts import Failure, RunnerSpec
from ..base.model.cluster import node_of
from ..caller_state import random_streams
from ..caller_state.mirror import Mirror, TaskNotice
from ..caller_state.surroundings.log_forwarding import LogEntry
from ..caller_state.surroundings.process_state import ProcessState
from ..runs.trials import context
from ..runs.trials.context import Context
from ..scheduler import messages as m
from ..values.serialize import Packed
from ..worker import protocol
from ..worker.execution import Program, TaskExecutor
from ..worker.in_process import InProcessRunner, ReadyTask
from ..worker.runner import gpu_binding, stacks
from ..worker.services import WorkerServices
from ..worker.tee import copying_output
from .internals import coroutines
from .internals.runtime import Runtime

_LONGEST_WAIT_FOR_CALLER = 10
"""Seconds that a logging task waits for its caller. The whole PE waits, and cannot be killed."""

_threads_before_task: dict[PeRunner, list[threading.Thread]] = {}
"""For each task that holds its resources in this process, the threads that it has not started."""


def current() -> PeRunner | None:
    """Return the runner of the calling coroutine, if that is a task."""
    return getattr(coroutines.current(), "pe_runner", None)


def is_tasks_thread() -> bool:
    """Return True if the calling thread was started while a task in this PE ran."""
    thread = threading.current_thread()
    return any(thread not in before for before in list(_threads_before_task.values()))


class PeRunnerState:
    """What the `PeRunner`s of one PE have in common, because they share its process."""

    def __init__(self) -> None:
        self.mirror = Mirror(self.tell_caller, context.running_attempt)
        self.active: PeRunner | None = None
        """The runner whose task the process now belongs to."""

    def tell_caller(self, message: LogEntry | TaskNotice) -> None:
        if self.active:
            self.active.tell_caller(message)


class PeRunner(InProcessRunner):
    """Runs a task on the PE's main thread, and lends its GPU while it waits for the pool."""

    def __init__(
        self,
        worker: WorkerServices,
        runtime: Runtime,
        share: PeRunnerState,
        runner: int,
        spec: RunnerSpec,
    ) -> None:
        base = Context(
            node_of(spec.place.host), worker.pe, [*spec.place.gpu_ids], [*spec.gpu_uuids]
        )
        super().__init__(worker, runner, TaskExecutor(base, mirror=share.mirror), spec.delay)
        self._worker = worker
        self._runtime = runtime
        self._share = share
        self._coroutine: Any = None
        self._caller_caught_up = threading.Event()
        self._occupation = contextlib.ExitStack()
        """Closing this gives the process back to the PE's chares."""

    def send_order(self, order: object) -> None:
        if isinstance(order, protocol.ForgetShared):
            self._runtime.call_on_main(lambda: self.executor.forget(order.blob))

    def execute(self, command: m.RunnerCommand) -> None:
        if isinstance(command, m.ResumeTask):
            self._runtime.call_on_main(lambda: coroutines.resume(self._coroutine))
        elif isinstance(command, m.ResumeOutput):
            self._caller_caught_up.set()
        elif isinstance(command, m.DumpStack):
            self._report_soon(m.StackDumped(self.id, self._stack()))
        else:
            super().execute(command)

    def tell_caller(self, message: LogEntry | TaskNotice) -> None:
        """Send a message of the task's. If the task must wait, a standby thread turns the loop."""
        self._batcher.log_records([message])
        self._caller_caught_up.clear()
        if self._worker.send_messages(self.job, self.id, [message]):
            self._caller_caught_up.wait(_LONGEST_WAIT_FOR_CALLER)

    def lend_resources(self) -> None:
        """Free the task's GPU before it waits for the pool, which may need this very GPU."""
        self._context, self._restore_streams = context.current, random_streams.saved_states()
        self._occupation.close()
        self._report_soon(m.TaskSuspended(self.id))
        self._runtime.flush()

    def wait_for_resources(self) -> None:
        """Pause the task until the scheduler has given it its GPU back."""
        self._report_soon(m.TaskWoken(self.id))
        self._runtime.flush()
        coroutines.pause()
        context.current = self._context
        self._occupation.enter_context(self._occupying_process())
        self.executor.follow_caller()
        self._restore_streams()

    def _stack(self) -> str:
        if not self._coroutine:  # It has not begun, or is over.
            return ""
        # Only a paused coroutine has its frame. A running one is what the main thread is doing.
        running = sys._current_frames()[threading.main_thread().ident or 0]
        return stacks.describe(self._coroutine.gr_frame or running)

    def _on_task_ready(self) -> None:
        def run() -> None:
            self.run_task()
            self._runtime.flush()

        self._runtime.call_on_main(lambda: coroutines.spawn(run))

    @contextlib.contextmanager
    def _task_scope(self, task: ReadyTask) -> Iterator[None]:
        self._coroutine = coroutines.current()
        self._coroutine.pe_runner = self
        self._threads_before = threading.enumerate()
        self._log = functools.partial(self._batcher.log, f"{self.job}.{task.task}", task.attempt)
        with self._occupation:
            self._occupation.enter_context(self._occupying_process())
            yield
        context.current = None

    @contextlib.contextmanager
    def _occupying_process(self) -> Iterator[None]:
        """Let the task have the process. Afterwards the PE's chares find their own state again."""
        self._share.active, _threads_before_task[self] = self, self._threads_before
        guard = gpu_binding.protected(lambda text: self.tell_caller(TaskNotice(text)))
        restore_streams = random_streams.saved_states()
        with copying_output(self._log), guard:
            yield
        restore_streams()
        with contextlib.suppress(ConfigError):  # The PE's own directory may have been deleted.
            self._share.mirror.leave()
        self._share.active = None
        del _threads_before_task[self]

    def _prepare(self, program: Program | None) -> Failure | None:
        self.executor.expect_changes()
        return super()._prepare(program)

    def _run(self, task: ReadyTask) -> bytes | Packed | Failure:
        clean_state = ProcessState()
        outcome = super()._run(task)
        clean_state.restore()
        return outcome
