"""Implements the setting `debug`: a connection whose tasks run one at a time in the caller.

The real scheduler decides, on a thread of its own. A task runs on a thread that waits for the pool,
because the terminal, the debugger and Ctrl-C belong to that thread.
"""

import bdb
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count

from ..base.errors import GpuSchedError
from ..base.loop import Loop
from ..base.model.attempts import Cause, Failure
from ..base.model.cluster import Cluster
from ..base.notices import say
from ..base.processes import environment
from ..base.processes.forks import refuse_forked_child
from ..base.settings.fields import Settings
from ..caller_state import random_streams
from ..hosts.binding.bind import bind
from ..hosts.survey import survey
from ..runs.records.record import new_run_id
from ..runs.trials import context
from ..scheduler import messages as m
from ..scheduler.engine import Engine
from ..scheduler.resources import Resources
from ..values import blobs
from ..values.blobs import Blob, BlobId, Buffer
from ..values.serialize import Payload, blobs_in
from ..worker.execution import TaskExecutor
from ..worker.in_process import InProcessRunner, ReadyTask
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

_NEXT_TO_NOTHING = Resources(gpus=0, cpus=1e-6)
"""What the tasks of a task are charged, as that task holds the only worker."""
_INTERRUPTS = KeyboardInterrupt, bdb.BdbQuit
"""Ctrl-C and the debugger's `quit` are meant for the caller, and are no failure of the task."""


class _TaskDepth(threading.local):
    tasks = 0
    """How many tasks the thread is inside of."""


class DebugConnection(Connection):
    """Is the scheduler and the only worker in one. To its runners it is their `RunnerOwner`."""

    runs_script = False
    is_in_process = is_debug = True

    def __init__(self, settings: Settings, receive: Receiver) -> None:
        self.loop = Loop()
        self._settings = settings
        self._receive = receive
        self._pid = os.getpid()
        self._events: deque[object] = deque()
        self._files: dict[BlobId, int] = {}
        self._serial = count()
        self._nested_jobs: set[int] = set()
        self._runners: dict[int, _DebugRunner] = {}
        self._turn = threading.RLock()
        """Held by the thread that runs a task."""
        self._depth = _TaskDepth()
        self._waiters: set[Waiter] = set()
        self._has_ended = False
        threading.Thread(target=self._serve, name="gpusched-debug", daemon=True).start()

    def send(self, message: object) -> None:
        self.loop.call_soon(lambda: self.tell_scheduler(message))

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
        refuse_forked_child(self._pid)
        return _WorkingWaiter(self._run_next_task, self._waiters)

    def nesting(self) -> int:
        return self._depth.tasks

    # What the runners need.

    def tell_scheduler(self, event: object) -> None:
        if isinstance(event, m.RunnerExited):
            del self._runners[event.runner]
        self._events.append(event)

    def tell_caller(self, job: int, content: object) -> None:
        self._receive(FromTask(job, content))

    def localize(
        self,
        payloads: list[Payload],
        then: Callable[[list[Payload]], None],
        is_private: bool = False,
    ) -> None:
        then(payloads)

    def wake_waiters(self) -> None:
        for waiter in tuple(self._waiters):
            waiter.wake()

    @contextlib.contextmanager
    def inside_task(self) -> Iterator[None]:
        """Count the thread as one task deeper, and let CUDA see the pool's GPUs, for the block."""
        variables = environment.binding(self._cuda_names)
        outer, before = context.current, {k: v for k, v in os.environ.items() if k in variables}
        restore_streams = random_streams.saved_states()
        self._depth.tasks += 1
        os.environ.update(variables)
        try:
            yield
        finally:
            context.current = outer
            restore_streams()
            self._depth.tasks -= 1
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(before)

    # On the scheduler's thread.

    def _serve(self) -> None:
        ending = Disconnected(Failure(Cause.SETUP, "The pool could not start."))
        try:
            ending = self._schedule(self._bind_to_host())
        except GpuSchedError as error:
            self._receive(Refusal(error))
        except BaseException as error:
            ending = Disconnected(Failure(Cause.CRASH, f"The pool has failed: {error!r}"))
            raise
        finally:
            self._has_ended = True
            while self._runners:
                self._runners.popitem()[1].abandon()
            self.loop.close()
            self._receive(ending)

    def _bind_to_host(self) -> Cluster:
        """Return a cluster of this host and one worker, whose tasks get all the allowed GPUs."""
        found = survey()
        pes = [replace(found, pe=pe) for pe in range(max(len(found.gpus), 1) + 1)]
        cluster, _ = bind([pes], replace(self._settings, gpu_policy="any"))
        (host,) = cluster.hosts
        gpus = [device.gpu for device in host.devices if device.gpu]
        self._cuda_names = tuple(d.cuda_names[d.gpu.uuid] for d in host.devices if d.gpu)
        ids, uuids = [gpu.index for gpu in gpus], [gpu.uuid for gpu in gpus]
        self._base_context = context.Context(host.name, 0, ids, uuids)
        first = host.devices[0]
        return Cluster((replace(host, devices=(first,), worker_pes=(first.pe,)),))

    def _schedule(self, cluster: Cluster) -> Disconnected:
        """Run the scheduler until the connection is closed, and return the message of that."""
        engine = Engine(cluster, self._settings, time.monotonic())
        run_id, started = new_run_id(), time.time()
        say("debug is set: tasks run one at a time, in this process.")
        self._receive(Welcome(cluster, self._settings, run_id, 1))
        while True:
            while not self._events:
                self.loop.turn(1)  # Not for ever, as Ctrl-C may have cut a wake-up short.
            match event := self._events.popleft():
                case Disconnected():
                    return event
                case _ if callable(event):
                    event()
                case AskStatus():
                    about = {"run": run_id, "started": started, "time": time.time()}
                    status = about | {"state": "running"} | engine.status(time.monotonic())
                    self._receive(Status(event.request, status))
                case _:
                    self._carry_out(engine.handle([self._one_at_a_time(event)], time.monotonic()))

    def _one_at_a_time(self, event: object) -> object:
        """Return the event with such options and resources that no two tasks run together."""
        if isinstance(event, m.JobOpened):
            if event.spec.nesting:
                self._nested_jobs.add(event.job)
            spec = replace(event.spec, chunksize=1, ncores=1, prefetch=False, isolate=True)
            return event._replace(spec=spec)
        if isinstance(event, m.TasksSubmitted):
            is_nested = event.job in self._nested_jobs
            return event._replace(request=_NEXT_TO_NOTHING if is_nested else Resources())
        return event

    def _carry_out(self, commands: m.Commands) -> None:
        for message in (*commands.for_callers, *commands.answers):
            self._receive(message)
        for blob in blobs_in(commands.unwanted):
            self.free(blob)
        for _, command in commands.for_workers:
            if isinstance(command, m.StartRunner):
                executor = TaskExecutor(self._base_context, interrupts=_INTERRUPTS)
                self._runners[command.runner] = _DebugRunner(self, command.runner, executor)
            elif runner := self._runners.get(command.runner):
                runner.execute(command)

    # On a thread that waits for the pool.

    def _run_next_task(self) -> bool:
        """Run one task, and return False if there is none that this thread could run now."""
        if not self._turn.acquire(blocking=False):
            return False
        try:
            self._catch_up()  # So that no cancelled task starts.
            if ready := self._ready_runners():
                min(ready, key=lambda runner: (-runner.nesting, runner.job)).run_task()
                self._catch_up()  # The wait may be over, and should then start no further task.
        finally:
            self._turn.release()
            if not self._depth.tasks and self._ready_runners():
                self.wake_waiters()  # Another thread may be waiting for its turn.
        return bool(ready)

    def _ready_runners(self) -> "list[_DebugRunner]":
        """Return the runners whose tasks this thread may run. Inside a task, only deeper ones."""
        depth, runners = self._depth.tasks, list(self._runners.values())
        return [runner for runner in runners if runner.has_ready_task and runner.nesting >= depth]

    def _catch_up(self) -> None:
        """Wait until the scheduler has dealt with all that has been sent to it."""
        pending = threading.Lock()  # Ctrl-C could leave the inner lock of an Event locked.
        pending.acquire()
        self.send(pending.release)
        while not self._has_ended and not pending.acquire(timeout=0.05):
            pass


class _DebugRunner(InProcessRunner):
    """Leaves its task for a thread that waits for the pool."""

    _owner: DebugConnection

    def _on_task_ready(self) -> None:
        self._owner.wake_waiters()

    def _task_scope(self, task: ReadyTask) -> contextlib.AbstractContextManager[None]:
        return self._owner.inside_task()


class _WorkingWaiter(ThreadWaiter):
    """Runs a task instead of sleeping, if one is ready."""

    def __init__(self, run_next_task: Callable[[], bool], waiters: set[Waiter]) -> None:
        super().__init__()
        self._run_next_task = run_next_task
        self._waiters = waiters

    def __enter__(self) -> Waiter:
        self._waiters.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._waiters.discard(self)

    def sleep(self, seconds: float | None) -> None:
        if not self._run_next_task():
            super().sleep(seconds)
