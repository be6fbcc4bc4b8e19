"""Runs tasks in the worker PE itself, for `isolate=False` and `@coro`."""

from __future__ import annotations

import copy
import time
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from ..core import messages as m
from ..core.errors import ConfigError
from ..runner import context, protocol
from ..runner.context import Context
from ..runner.execution import Executor, Program
from ..runner.handle import Entry
from ..runner.serialize import Packed, Payload
from . import runtime

if TYPE_CHECKING:
    from .worker import Worker


class InlineRunner:
    """It holds one task at a time, and cannot interrupt it."""

    def __init__(self, worker: Worker, runner: int, spec: m.RunnerSpec) -> None:
        if worker.device and worker.device.cuda_initialised:
            raise ConfigError(
                f"CUDA was initialised in PE {worker.pe} before it was bound to its GPU, so a task "
                "with isolate=False or @coro would get the wrong one. Touch CUDA only inside "
                "tasks, or drop isolate=False and @coro."
            )
        self.nesting = 0
        self._worker = worker
        self._id = runner
        place = spec.place
        base = Context(place.host, worker.pe, list(place.gpu_ids), list(spec.gpu_uuids))
        self._executor = Executor(base)
        self._to_load: m.Assign | None = None
        self._is_running = self._must_exit = False
        self._suspended: object = None

    @staticmethod
    def current() -> InlineRunner | None:
        return getattr(runtime.current_coroutine(), "inline_runner", None)

    def tell(self, order: protocol.Order) -> None:
        if isinstance(order, protocol.Forget):
            self._executor.forget(order.blob)

    def obey(self, command: m.RunnerCommand) -> None:
        node = self._worker.node
        if isinstance(command, m.Assign):
            self._to_load = command
        elif isinstance(command, m.Feed):
            self._feed(cast(Entry, command.tasks[0]))
        elif isinstance(command, m.Proceed):
            node.resume_soon(self._suspended)
        elif isinstance(command, m.Stop):
            self._must_exit = True
            self._exit_if_asked()

    def suspend(self) -> None:
        """The task is about to wait for the pool, which may need this very GPU."""
        self._context = context.current
        self._worker.report(m.Suspended(self._id))

    def wait_for_resources(self) -> None:
        self._suspended = runtime.current_coroutine()
        self._worker.report(m.Woken(self._id))
        runtime.pause()
        context.current = self._context

    def _feed(self, task: Entry) -> None:
        self._is_running = True
        node = self._worker.node
        program = cast(Program, self._to_load.program) if self._to_load else Program(b"")

        def on_local(payloads: list[Payload]) -> None:
            local = replace(program, function=payloads[1], setup=program.setup and payloads[2])
            entry = task[0], task[1], payloads[0]
            node.loop.call_soon(lambda: node.runtime.spawn(lambda: self._run(entry, local)))

        self._worker.localize([task[2], program.function, program.setup or b""], on_local)

    def _run(self, task: Entry, program: Program) -> None:
        worker = self._worker
        worker.node.flush()
        runtime.current_coroutine().inline_runner = self
        trouble = self._load(program)
        start = time.time()
        outcome = trouble or self._executor.run(*task)
        context.current = None
        if isinstance(outcome, m.Failure):
            worker.report(m.Failed(self._id, task[0], outcome, start, time.time()))
        else:
            value = worker.keep_result(outcome.parts) if isinstance(outcome, Packed) else outcome
            worker.report(m.Finished(self._id, [task[0]], [value], [start], [time.time()]))
        self._is_running = False
        self._exit_if_asked()

    def _load(self, program: Program) -> m.Failure | None:
        assign, self._to_load = self._to_load, None
        if assign is None:
            return None
        self.nesting = program.nesting
        # Nested tasks each have a runner, but share this process: initialise it only once.
        initialised = self._worker.initialised
        if program.setup_key and program.setup_key not in initialised:
            initialised.clear()  # This initializer may overwrite the others' globals.
        self._executor = copy.copy(initialised.get(program.setup_key, self._executor))
        trouble = self._executor.load(assign.job, program)
        if trouble is None:
            initialised[program.setup_key] = self._executor
        return trouble

    def _exit_if_asked(self) -> None:
        if self._must_exit and not self._is_running:
            self._worker.report(m.Exited(self._id))
