"""The setting `debug`: a connection whose tasks run one at a time in the calling process.

The real core decides, on a thread of its own. A task runs on a thread that waits for the pool, as
the terminal, the debugger and Ctrl-C belong to that one.
"""

import bdb
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Any, cast

from ..base.errors import ConfigError, GpuSchedError
from ..base.model.attempts import Cause, Failure
from ..base.model.cluster import Cluster, Device
from ..base.notices import say
from ..base.processes import environment
from ..base.settings.fields import Settings
from ..runs.records.record import new_run_id
from ..runs.trials import context
from ..runs.trials.reports import Answers, CallbackAnswer, Reporter
from ..scheduler import messages as m
from ..scheduler.resources import PlacementGroup, Request, Resources
from ..values import blobs
from ..values.blobs import Blob, BlobId, Buffer
from ..values.serialize import Packed, Payload, parts_of
from ..worker.execution import Executor, Program
from ..worker.report_batcher import ReportBatcher
from .calls.client import Client
from .calls.work import Work
from .connection import (
    AskStatus,
    Connection,
    Disconnected,
    FromTask,
    Receiver,
    Refusal,
    Status,
    ThreadWaiter,
    Waiter,
    Welcome,
)

# Every program and runner imports this file, so what only `debug` needs is imported on use.
if TYPE_CHECKING:
    from ..scheduler.engine import Engine

_NEXT_TO_NOTHING = Resources(gpus=0, cpus=1e-6)
"""What a task's own tasks are charged, as that task holds the one worker."""
_STOPS = {kind.__name__: kind for kind in (KeyboardInterrupt, bdb.BdbQuit)}
"""Ctrl-C and the debugger's `quit` are meant for the caller, and are no failure of the task."""


def connect(settings: Settings, receive: Receiver) -> Connection:
    return DebugConnection(settings, receive)


def is_on(client: Client) -> bool:
    return type(client.connection) is DebugConnection


def kind_of_work(client: Client) -> type[Work]:
    return _DebugWork if is_on(client) else Work


class _DebugWork(Work):
    """It runs whatever it asks for, so that a GPU task can be tested on a host without a GPU."""

    def _checked_request(self, item: Any) -> Request:
        function, item = item if self.style == "pair" else (self.function, item)
        request = self.options.request_for(function, item)
        if isinstance(request, PlacementGroup):
            raise ConfigError(
                "A PlacementGroup's ranks run together, and under the setting debug tasks run one "
                "at a time. Turn debug off, or debug one rank with resources=Resources()."
            )
        return request


@dataclass
class _Runner:
    id: int
    executor: Executor
    relay: ReportBatcher
    answers: Answers
    to_load: m.LoadJob | None = None
    job: int = 0
    nesting: int = 0
    task: tuple[int, int, Payload] | None = None
    """The one that it has been given and has not started."""
    is_running: bool = False
    must_exit: bool = False


class _Depth(threading.local):
    tasks = 0
    """How many tasks the thread is inside of."""


class DebugConnection(Connection):
    runs_script = False
    is_in_process = True

    def __init__(self, settings: Settings, receive: Receiver) -> None:
        self._settings = settings
        self._receive = receive
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._files: dict[BlobId, int] = {}
        self._serial = count()
        self._devices: list[Device] = []
        self._nested_jobs: set[int] = set()
        self._runners: dict[int, _Runner] = {}
        self._lock = threading.Lock()
        """Guards the runners."""
        self._turn = threading.RLock()
        """Held by the thread that runs a task."""
        self._depth = _Depth()
        self._waiters: set[Waiter] = set()
        self._has_ended = False
        threading.Thread(target=self._serve, name="gpusched-debug", daemon=True).start()

    def send(self, message: object) -> None:
        self._inbox.put(message)

    def keep(self, parts: Sequence[Buffer]) -> Blob:
        file, name = blobs.new_file(), BlobId(0, next(self._serial))
        self._files[name] = file
        for part in parts:
            blobs.write_all(file, part)
        info = os.fstat(file)
        return Blob(name, info.st_size, "", f"/proc/self/fd/{file}", info.st_ino)

    def read(self, blob: Blob) -> Buffer:
        return blob.view(writable=True)

    def fetch(self, blobs: Sequence[Blob], then: Callable[[dict[BlobId, Buffer]], None]) -> None:
        then({blob.id: self.read(blob) for blob in blobs})

    def free(self, blob: Blob, is_shared: bool = False) -> None:
        if (file := self._files.pop(blob.id, None)) is not None:
            os.close(file)
        for runner in list(self._runners.values()) if is_shared else ():
            runner.executor.forget(blob.id)

    def close(self) -> None:
        self.send(Disconnected(Failure(Cause.CANCELLED, "The pool has ended.")))

    def waiter(self) -> Waiter:
        return _WorkingWaiter(self._run_next, self._waiters)

    def nesting(self) -> int:
        return self._depth.tasks

    # On the scheduler's thread.

    def _serve(self) -> None:
        ending = Disconnected(Failure(Cause.SETUP, "The pool could not start."))
        try:
            ending = self._schedule(self._bind())
        except GpuSchedError as error:
            self._receive(Refusal(error))
        except BaseException as error:
            ending = Disconnected(Failure(Cause.CRASH, f"The pool has failed: {error!r}"))
            raise
        finally:
            with self._lock:
                self._has_ended = True
                for runner in self._runners.values():
                    runner.answers.close()
                self._runners.clear()
            while not self._inbox.empty():
                if isinstance(message := self._inbox.get(), ThreadWaiter):
                    message.wake()
            self._receive(ending)

    def _bind(self) -> Cluster:
        """This host with one worker. It notes all the GPUs that the settings allow."""
        from ..hosts.binding.bind import bind
        from ..hosts.survey import survey

        found = survey()
        pes = [replace(found, pe=pe) for pe in range(max(len(found.gpus), 1) + 1)]
        (host,) = bind([pes], replace(self._settings, gpu_policy="any"))[0].hosts
        self._devices = [device for device in host.devices if device.gpu]
        first = host.devices[0]
        return Cluster((replace(host, devices=(first,), worker_pes=(first.pe,)),))

    def _schedule(self, cluster: Cluster) -> Disconnected:
        from ..scheduler.engine import Engine

        engine = Engine(cluster, self._settings, time.monotonic())
        run_id, started = new_run_id(), time.time()
        say("debug is set: tasks run one at a time, in this process.")
        self._receive(Welcome(cluster, self._settings, run_id, 1))
        while not isinstance(message := self._inbox.get(), Disconnected):
            if isinstance(message, ThreadWaiter):
                message.wake()
            elif isinstance(message, AskStatus):
                about = {"run": run_id, "started": started, "time": time.time(), "state": "running"}
                self._receive(Status(message.request, about | engine.status(time.monotonic())))
            else:
                self._handle(engine, [self._one_at_a_time(message)])
        return message

    def _one_at_a_time(self, event: object) -> object:
        if isinstance(event, m.JobOpened):
            if event.spec.nesting:
                self._nested_jobs.add(event.job)
            spec = replace(event.spec, chunksize=1, ncores=1, prefetch=False, isolate=True)
            return event._replace(spec=spec)
        if isinstance(event, m.TasksSubmitted):
            is_nested = event.job in self._nested_jobs
            return event._replace(request=_NEXT_TO_NOTHING if is_nested else Resources())
        return event

    def _handle(self, engine: "Engine", events: list[object]) -> None:
        while events:
            out = engine.handle(events, time.monotonic())
            for message in (*out.for_callers, *out.answers):
                self._receive(message)
            with self._lock:
                events = [event for _, order in out.for_workers for event in self._execute(order)]
        self._wake_all()

    def _execute(self, command: m.RunnerCommand) -> Iterator[object]:
        if isinstance(command, m.StartRunner):
            gpus = [device.gpu for device in self._devices if device.gpu]
            ids, uuids = [gpu.index for gpu in gpus], [gpu.uuid for gpu in gpus]
            base = context.Context(command.spec.place.host, 0, ids, uuids)
            self._runners[command.runner] = self._new_runner(command.runner, base)
        elif (runner := self._runners.get(command.runner)) is None:
            return
        elif isinstance(command, m.LoadJob):
            runner.to_load, runner.job = command, command.job
            runner.nesting = cast(Program, command.program).nesting
        elif isinstance(command, m.RunTasks):
            (runner.task,) = cast(list[tuple[int, int, Payload]], command.tasks)
        elif isinstance(command, m.AnswerReport):
            runner.answers.put(cast(CallbackAnswer, command.answer))
        elif isinstance(command, m.RecallTasks):
            yield m.TasksReturned(runner.id, [])
        elif isinstance(command, m.EvictTasks):
            if runner.task and runner.task[0] in command.indices:
                index, runner.task = runner.task[0], None
                yield m.TasksReturned(runner.id, [index])
        elif isinstance(command, m.StopRunner):
            runner.must_exit, runner.task = True, None
            if not runner.is_running:
                yield m.RunnerExited(self._runners.pop(runner.id).id)

    def _new_runner(self, runner: int, base: context.Context) -> _Runner:
        def call_later(seconds: float, function: Callable[[], None]) -> None:
            threading.Timer(seconds, function).start()

        relay = ReportBatcher(
            runner, 0, self.send, lambda *sent: self._receive(FromTask(*sent)), call_later
        )
        executor, answers = Executor(base), Answers()
        executor.reporter = Reporter(lambda report: answers.ask(report, relay.report))
        return _Runner(runner, executor, relay, answers)

    def _wake_all(self) -> None:
        for waiter in tuple(self._waiters):
            waiter.wake()

    # On a thread that waits.

    def _run_next(self) -> bool:
        """False if there is no task that this thread could run now."""
        if not self._turn.acquire(blocking=False):
            return False
        try:
            self._catch_up()
            with self._lock:
                depth = self._depth.tasks
                due = [r for r in self._runners.values() if r.task and r.nesting >= depth]
                if not due:
                    return False
                runner = min(due, key=lambda runner: (-runner.nesting, runner.job))
                task, runner.task, runner.is_running = runner.task, None, True
            assert task is not None
            self._run(runner, task)
        finally:
            self._turn.release()
        self._wake_all()  # Another thread may be waiting for its turn.
        return True

    def _catch_up(self) -> None:
        """Until the core has seen all that was sent, so that no cancelled task starts."""
        seen = ThreadWaiter()
        with self._lock:
            if self._has_ended:
                return
            self._inbox.put(seen)
        seen.sleep(None)

    def _run(self, runner: _Runner, task: tuple[int, int, Payload]) -> None:
        outcome: bytes | Packed | Failure
        outcome = stopped = Failure(Cause.CANCELLED, "the task was interrupted")
        load, runner.to_load, start = runner.to_load, None, time.time()
        try:
            with self._as_task():
                trouble = load and runner.executor.load(load.job, cast(Program, load.program))
                outcome = trouble or runner.executor.run(*task)
            if isinstance(outcome, Failure) and (stop := _stop_behind(outcome)):
                outcome = stopped
                raise stop
        finally:
            runner.relay.flush()
            with self._lock:
                runner.is_running, end = False, time.time()
                if isinstance(outcome, Failure):
                    self.send(m.TaskFailed(runner.id, task[0], outcome, start, end))
                else:
                    value = b"".join(parts_of(outcome))
                    self.send(m.TasksFinished(runner.id, [task[0]], [value], [start], [end]))
                # An interrupt may have left the initializer half done.
                runner.to_load = runner.to_load or (load if outcome is stopped else None)
                if runner.must_exit:
                    self._runners.pop(runner.id, None)
                    self.send(m.RunnerExited(runner.id))
            self._catch_up()  # The wait may be over, and should then start no further task.

    @contextlib.contextmanager
    def _as_task(self) -> Iterator[None]:
        names = tuple(device.cuda_names[device.gpu.uuid] for device in self._devices if device.gpu)
        variables = environment.binding(names)
        outer, before = context.current, {k: v for k, v in os.environ.items() if k in variables}
        self._depth.tasks += 1
        os.environ.update(variables)
        try:
            yield
        finally:
            context.current = outer
            self._depth.tasks -= 1
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(before)


class _WorkingWaiter(ThreadWaiter):
    """It runs a task instead of sleeping."""

    def __init__(self, run_next: Callable[[], bool], waiters: set[Waiter]) -> None:
        super().__init__()
        self._run_next = run_next
        self._waiters = waiters

    def __enter__(self) -> Waiter:
        self._waiters.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._waiters.discard(self)

    def sleep(self, seconds: float | None) -> None:
        if not self._run_next():
            super().sleep(seconds)


def _stop_behind(failure: Failure) -> type[BaseException] | None:
    """A failure's message is the exception's type and text, after what was being done."""
    names = failure.message.split(": ")
    return _STOPS.get(names[failure.cause is Cause.SETUP and len(names) > 1])
