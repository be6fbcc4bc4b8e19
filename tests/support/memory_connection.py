"""A connection without a process: the real core, on a thread, whose workers run tasks in place."""

import os
import queue
import threading
import time
from collections import defaultdict, deque
from itertools import count

from charm_gpusched.api.connection import (
    AskStatus,
    Connection,
    Disconnected,
    Status,
    ThreadWaiter,
    Welcome,
)
from charm_gpusched.base.model.attempts import Cause, Failure
from charm_gpusched.base.settings.fields import Settings
from charm_gpusched.hosts.binding.bind import bind
from charm_gpusched.runs.trials.context import Context
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.engine import Engine
from charm_gpusched.values import blobs
from charm_gpusched.values.serialize import Packed, blobs_in
from charm_gpusched.worker.execution import TaskExecutor

from .simulation import surveys


class MemoryConnection(Connection):
    """`holds(job, index)` keeps a task running for as long as it is true."""

    runs_script = True
    is_in_process = True

    def __init__(self, receive, gpus=2, run_id="in-memory", other_hosts=None):
        self.sent, self.kept, self.ran = [], {}, []
        self.holds = lambda job, index: False
        self.held_fetches = None
        """Set it to a list, and fetches wait there as functions."""
        self.is_busy = False
        self._receive = receive
        self._serial = count()
        self._inbox, self._waiter = queue.SimpleQueue(), ThreadWaiter()
        self._executors, self._loads, self._tasks = {}, {}, defaultdict(deque)
        settings = Settings()
        cluster, _ = bind(surveys({"a": gpus, **(other_hosts or {})}), settings)
        self._engine = Engine(cluster, settings, time.monotonic())
        self._thread = threading.Thread(
            target=self._serve, args=[Welcome(cluster, settings, run_id, 1)], name="scheduler"
        )
        self._thread.start()

    def send(self, message):
        self.sent.append(message)
        self._inbox.put(message)
        self._waiter.wake()

    def keep(self, parts):
        file, name = blobs.file_holding(parts), blobs.BlobId(0, next(self._serial))
        self.kept[name], info = file, os.fstat(file)
        return blobs.Blob(name, info.st_size, "a", f"/proc/self/fd/{file}", info.st_ino)

    def read(self, blob):
        return blob.view(writable=True)

    def fetch(self, wanted, then):
        def fetch():
            then({blob.id: self.read(blob) for blob in wanted})

        fetch() if self.held_fetches is None else self.held_fetches.append(fetch)

    def free(self, blob, is_shared=False):
        os.close(self.kept.pop(blob.id))

    def note_busy(self, is_busy):
        assert is_busy != self.is_busy
        self.is_busy = is_busy

    def close(self):
        self._inbox.put(None)
        self._thread.join()

    def _serve(self, welcome):
        self._receive(welcome)
        while True:
            if not self._work() and self._inbox.empty():
                self._waiter.sleep(0.005)
            try:
                message = self._inbox.get_nowait()
            except queue.Empty:
                continue
            if message is None:
                self._receive(Disconnected(Failure(Cause.CRASH, "the test is over")))
                return
            if isinstance(message, AskStatus):
                self._receive(Status(message.request, self._engine.status(time.monotonic())))
            else:
                self._tell(message)

    def _tell(self, *events):
        out = self._engine.handle(events, time.monotonic())
        for message in out.for_callers + out.answers:
            self._receive(message)
        for blob in blobs_in(out.unwanted):
            self.free(blob)
        if answers := [event for _, command in out.for_workers for event in self._execute(command)]:
            self._tell(*answers)

    def _execute(self, command):
        runner, tasks = command.runner, self._tasks[command.runner]
        if isinstance(command, m.StartRunner):
            place = command.spec.place
            self._executors[runner] = TaskExecutor(Context("a", 1, list(place.gpu_ids), []))
        elif runner not in self._executors:
            return
        elif isinstance(command, m.LoadJob):
            self._loads[runner] = command.job, command.program
        elif isinstance(command, m.RunTasks):
            tasks += command.tasks
        elif isinstance(command, m.StopRunner) or (
            isinstance(command, m.EvictTasks) and tasks and tasks[0][0] in command.indices
        ):
            del self._executors[runner]
            yield m.RunnerExited(runner, tasks[0][0] if tasks else None)
        else:
            yield m.TasksReturned(runner, [tasks.pop()[0] for _ in range(len(tasks) - 1)][::-1])

    def _work(self):
        events = []
        for runner, executor in self._executors.items():
            tasks, (job, program) = self._tasks[runner], self._loads[runner]
            if tasks and not self.holds(job, tasks[0][0]):
                task = tasks.popleft()
                self.ran.append((job, task[0]))
                outcome = executor.load_function(job, program) or executor.run(*task)
                if isinstance(outcome, Failure):
                    events.append(m.TaskFailed(runner, task[0], outcome, 0, 100))
                else:
                    value = self.keep(outcome.parts) if isinstance(outcome, Packed) else outcome
                    events.append(m.TasksFinished(runner, [task[0]], [value], [0], [1]))
        self._tell(*events)
        return bool(events)
