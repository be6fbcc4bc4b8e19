"""Runs tasks in the worker PE itself, for `isolate=False` and `@coro`."""

from __future__ import annotations

import copy
import threading
import time
from dataclasses import replace
from typing import cast

from ..core import messages as m
from ..runner import context, protocol
from ..runner.context import Context
from ..runner.execution import Executor, Program
from ..runner.handle import Entry, WorkerServices
from ..runner.serialize import Packed, Payload
from . import coroutines
from .runtime import Runtime

_threads_before_task: dict[InlineRunner, list[threading.Thread]] = {}
"""For each task that holds its resources in this process."""


def current() -> InlineRunner | None:
    """The runner of the task that is calling."""
    return getattr(coroutines.current(), "inline_runner", None)


def is_tasks_thread() -> bool:
    """Whether the calling thread was started while such a task ran."""
    thread = threading.current_thread()
    return any(thread not in before for before in list(_threads_before_task.values()))


class InlineRunner:
    """It holds one task at a time, and cannot interrupt it.

    `tell` and `obey` run in the loop. The task runs on the main thread, and reports by the loop.
    """

    def __init__(
        self,
        worker: WorkerServices,
        runtime: Runtime,
        initialised: dict[str, Executor],
        runner: int,
        spec: m.RunnerSpec,
    ) -> None:
        """`initialised` is shared by the PE's inline runners, so that an initializer runs once."""
        self.nesting = 0
        self._worker = worker
        self._runtime = runtime
        self._initialised = initialised
        self._id = runner
        place = spec.place
        base = Context(place.host, worker.pe, list(place.gpu_ids), list(spec.gpu_uuids))
        self._executor = Executor(base)
        self._to_load: m.Assign | None = None
        self._is_running = self._must_exit = False
        self._coroutine: object = None

    def tell(self, order: protocol.Order) -> None:
        if isinstance(order, protocol.Forget):
            self._runtime.call_on_main(lambda: self._executor.forget(order.blob))

    def obey(self, command: m.RunnerCommand) -> None:
        if isinstance(command, m.Assign):
            self._to_load = command
        elif isinstance(command, m.Feed):
            self._feed(cast(Entry, command.tasks[0]))
        elif isinstance(command, m.Proceed):
            self._runtime.call_on_main(lambda: coroutines.resume(self._coroutine))
        elif isinstance(command, m.Stop):
            self._must_exit = True
            self._exit_if_asked()

    def lend_resources(self) -> None:
        """The task is about to wait for the pool, which may need this very GPU."""
        self._context, self._threads = context.current, _threads_before_task.pop(self)
        self._report_soon(m.Suspended(self._id))

    def wait_for_resources(self) -> None:
        self._report_soon(m.Woken(self._id))
        coroutines.pause()
        context.current, _threads_before_task[self] = self._context, self._threads

    def _feed(self, task: Entry) -> None:
        self._is_running = True
        assign, self._to_load = self._to_load, None
        program = cast(Program, assign.program) if assign else Program(b"")

        def on_local(payloads: list[Payload]) -> None:
            local = replace(program, function=payloads[1], setup=program.setup and payloads[2])
            load = assign and assign._replace(program=local)
            entry = task[0], task[1], payloads[0]
            self._runtime.call_on_main(lambda: coroutines.spawn(lambda: self._run(entry, load)))

        self._worker.localize([task[2], program.function, program.setup or b""], on_local)

    def _run(self, task: Entry, load: m.Assign | None) -> None:
        self._coroutine = coroutines.current()
        coroutines.current().inline_runner = self
        _threads_before_task[self] = threading.enumerate()
        trouble = self._load(load.job, cast(Program, load.program)) if load else None
        start = time.time()
        outcome = trouble or self._executor.run(*task)
        context.current = None
        del _threads_before_task[self]
        if isinstance(outcome, m.Failure):
            self._report_soon(m.Failed(self._id, task[0], outcome, start, time.time()))
        else:
            value = self._worker.keep(outcome.parts) if isinstance(outcome, Packed) else outcome
            self._report_soon(m.Finished(self._id, [task[0]], [value], [start], [time.time()]))

    def _load(self, job: int, program: Program) -> m.Failure | None:
        self.nesting = program.nesting
        initialised = self._initialised
        if program.setup_key and program.setup_key not in initialised:
            initialised.clear()  # This initializer may overwrite the others' globals.
        self._executor = copy.copy(initialised.get(program.setup_key, self._executor))
        trouble = self._executor.load(job, program)
        if trouble is None:
            initialised[program.setup_key] = self._executor
        return trouble

    def _report_soon(self, event: object) -> None:
        def report() -> None:
            self._worker.report(event)
            if isinstance(event, m.Failed | m.Finished):
                self._is_running = False
                self._exit_if_asked()

        self._worker.loop.call_soon(report)
        self._runtime.flush()

    def _exit_if_asked(self) -> None:
        if self._must_exit and not self._is_running:
            self._worker.report(m.Exited(self._id))
