"""A caller's end of its connection, which routes each message to the job or question it is for.

`Client.lock` guards the state of the client and of all its calls. Messages are received under it,
so it is never held while the user's code runs (pickling, a generator) or a file is touched.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

from ...base.background import Background
from ...base.errors import ConfigError, ControlError, GpuSchedError, UnschedulableError
from ...base.model.attempts import Failure
from ...base.notices import say
from ...caller_state.carrying import Carrier
from ...caller_state.mirror import FromRunner
from ...checkpoint.store import CheckpointStore
from ...hosts.cuda import gpus_in_use
from ...runs.records.record import StoredRun
from ...runs.records.results import set_own_run
from ...runs.trials.reports import Question
from ...scheduler import messages as m
from ...scheduler.resources import Request, Resources
from ...values.serialize import blobs_in
from ..connection import (
    AskStatus,
    Condition,
    Connection,
    Disconnected,
    FromTask,
    Receiver,
    Refusal,
    RunnersEnded,
    Status,
    Welcome,
    WorkersJoined,
    WorkersLost,
)
from .from_tasks import TaskMessages
from .on_report import ReportCallbacks, is_in_on_report
from .workers import KnownWorkers

JobMessage = m.DeliverResults | m.FailTask | m.AbortJob


class Client:
    """Holds what all calls of one pool share: the connection, the lock and the helper threads."""

    def __init__(
        self,
        connect: Callable[[Receiver], Connection],
        lock: contextlib.AbstractContextManager[object] | None = None,
    ) -> None:
        self.lock = lock or threading.RLock()
        self.writer = Background("gpusched-checkpoint")
        self.callbacks = Background("gpusched-callbacks")
        self._jobs: dict[int, Callable[[JobMessage], None]] = {}
        self._greeting: Welcome | Refusal | None = None
        self._replies: dict[object, Any] = {}
        self._busy = 0
        self._is_closing = False
        self.ending: Failure | None = None
        """The reason why the connection has ended, once it has."""
        self.has_ended = threading.Event()
        self.lazy_jobs: dict[int, Callable[[], None]] = {}
        """For each `imap` with unread items, the function that submits all of them."""
        self.gathering: dict[int, Callable[[], None]] = {}
        """For each job that gathers single tasks into one message, the function that sends it."""
        self.workers = KnownWorkers()
        self._said: set[str] = set()
        self._from_tasks = TaskMessages(
            self._send, self.say_once, lambda text, is_error: self.connection.show(text, is_error)
        )
        self.reports = ReportCallbacks(self._send)
        with self.lock:  # The greeting may come at once.
            self.connection = connect(self._receive)
            self.carrier = Carrier(self.connection, self.say_once)
            self._changed = Condition(self.connection)
            self.count_busy(1)

    @property
    def is_connected(self) -> bool:
        return self._greeting is not None

    @property
    def can_wait(self) -> bool:
        try:
            self.connection.waiter()
        except ConfigError:
            return False
        return True

    @property
    def welcome(self) -> Welcome:
        """The description of the pool. This waits for the start, and raises if that failed."""
        if self._greeting is None:
            self._changed.wait_for(lambda: self._greeting or self.ending)
        if isinstance(self._greeting, Refusal):
            raise self._greeting.error.with_traceback(None)
        self._require_connection()
        assert self._greeting is not None
        return self._greeting

    def open_job(self, spec: m.JobSpec, receive: Callable[[JobMessage], None]) -> int:
        """Open a job and return its id. `receive` gets its messages until `forget_job`."""
        self._require_connection()
        job = next(self._job_ids)
        self._jobs[job] = receive
        self.connection.send(m.JobOpened(job, spec))
        return job

    def forget_job(self, job: int) -> None:
        del self._jobs[job]
        self.lazy_jobs.pop(job, None)
        self.reports.forget(job)
        if self._is_closing:
            self.close_when_done()

    def close_when_done(self) -> None:
        """End the pool once every job is over, and every thread that a task has started."""
        with self.lock:
            self._is_closing = True
            if not self._jobs and self.connection.is_in_process:
                self.connection.close()
            elif not self._jobs:
                self.connection.send(m.Shutdown())

    def wait_until_disconnected(self) -> None:
        self._changed.wait_for(lambda: self.ending)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            with contextlib.suppress(OSError, ValueError):  # The program may have closed stderr.
                say(text)

    def free(self, value: object) -> None:
        for blob in blobs_in(value):
            self.connection.free(blob)

    def refuse_if_impossible(self, request: Request) -> None:
        if reason := self.workers.why_never(request):
            raise UnschedulableError(reason)

    def tasks_at_once(self, resources: object) -> int:
        """Return how many tasks with this value of the option `resources` an idle pool can run."""
        _, request = self.welcome, resources if isinstance(resources, Request) else Resources()
        return self.workers.tasks_at_once(request)

    def count_busy(self, change: int) -> None:
        """Count the jobs, questions and callbacks that are under way, up or down."""
        with self.lock:
            was_busy = self._busy > 0
            self._busy += change
            if was_busy != (self._busy > 0):
                self.connection.note_busy(not was_busy)
                self._changed.notify()

    def wait_until_idle(self) -> None:
        self._changed.wait_for(lambda: not self._busy)

    def status(self) -> dict[str, Any]:
        (answer,) = self._ask([AskStatus])
        return dict(answer.status)

    def control(self, verb: str, target: object, graceful: bool = False) -> str:
        """Drain, resume or cancel, and return the scheduler's message."""
        question = _control_request(verb, str(target), graceful)
        if is_in_on_report():  # The answer may depend on a task that waits for this very callback.
            self.connection.send(question(None))
            return f"Sent: {verb} {target}."
        (answer,) = self._ask([question])
        if not answer.ok:
            raise ControlError(answer.message)
        return str(answer.message)

    def ask_about_tasks(self, verb: str, task_ids: Sequence[str]) -> list[bool]:
        """Send one request for each task, and return which of them the scheduler has granted."""
        questions = [_control_request(verb, task_id) for task_id in task_ids]
        try:
            return [answer.ok for answer in self._ask(questions)]
        except GpuSchedError:
            if not self.ending:
                raise
            return [False] * len(task_ids)

    def finish_saving(self) -> None:
        """Wait until the results that have arrived are on disk. Call this before the exit."""
        self._from_tasks.wait()
        self.writer.wait()
        if isinstance(self._greeting, Welcome):
            self.checkpoints.close()

    def _send(self, message: object) -> None:
        self.connection.send(message)

    def _ask(self, questions: Sequence[Callable[[int], object]]) -> list[Any]:
        """Send messages, each made from a new request id, and wait for their answers."""
        _ = self.welcome, self.connection.waiter()  # Code that cannot wait may not ask.
        requests = [next(self._request_ids) for _ in questions]
        with self.lock:
            self.count_busy(len(requests))
            for send in list(self.gathering.values()):
                send()
            for question, request in zip(questions, requests, strict=True):
                self.connection.send(question(request))
        # Several are sent only if they are answered at once, and so in order.
        self._changed.wait_for(lambda: requests[-1] in self._replies or self.ending)
        if requests[-1] not in self._replies:
            self._require_connection()
        return [self._replies.pop(request) for request in requests]

    def _require_connection(self) -> None:
        if self.ending:
            kind = GpuSchedError if self._greeting else ConfigError
            raise kind(self.ending.message)

    def _receive(self, message: Any) -> None:
        """Take a message. Results wait behind their job's output, which must be shown first."""
        if isinstance(message, FromTask):
            if isinstance(message.content, FromRunner):
                self._from_tasks.take(message.job, message.content)
            elif isinstance(message.content, Question):
                self.reports.take(message.content)
        elif isinstance(message, m.AskCallersGpus):
            self._send(m.CallerOnGpus(gpus_in_use()))
        elif isinstance(message, JobMessage) and self._from_tasks.has_backlog(message.job):
            self._from_tasks.queue(message.job, lambda: self._accept(message))
        elif isinstance(message, Disconnected) and self._from_tasks.has_backlog(None):
            self._from_tasks.queue(0, lambda: self._accept(message))
        else:
            self._accept(message)

    def _accept(self, message: Any) -> None:
        with self.lock:
            if self.ending:
                return
            if isinstance(message, Disconnected):
                self._on_disconnected(message.failure)
            elif isinstance(message, JobMessage):
                if message.job in self._jobs:
                    self._jobs[message.job](message)
                elif isinstance(message, m.DeliverResults):
                    self.free(list(message.values))
            elif isinstance(message, RunnersEnded):
                self.connection.close()
            elif isinstance(message, WorkersJoined):
                self.workers.join(message.hosts)
            elif isinstance(message, WorkersLost):
                self.workers.lose(message.pes)
            elif isinstance(message, m.ControlAnswer) and message.pending:
                say(message.message)
            else:
                if isinstance(message, m.ControlAnswer | Status):
                    self._replies[message.request] = message
                else:
                    self._on_greeting(message)
                self._changed.notify()
                self.count_busy(-1)

    def _on_disconnected(self, failure: Failure) -> None:
        self.ending = failure
        for job, receive in list(self._jobs.items()):
            receive(m.AbortJob(job, failure))
        # A future may keep this client for long, and the carrier holds pickles of large globals.
        self.carrier = Carrier(self.connection, self.say_once)
        self._from_tasks.close()
        self._changed.notify()
        self.has_ended.set()

    def _on_greeting(self, greeting: Welcome | Refusal) -> None:
        if isinstance(greeting, Welcome):
            self._job_ids: Iterator[int] = count(greeting.first_job)
            self._request_ids: Iterator[int] = count(greeting.first_job)
            self.workers.start(greeting.cluster, greeting.allocations)
            trusted = greeting.settings.trusted_folders
            self.checkpoints = CheckpointStore(greeting.run_id, say, trusted)
            set_own_run(StoredRun(greeting.settings.state_dir, greeting.run_id))
        self._greeting = greeting


def _control_request(verb: str, target: str, graceful: bool = False) -> Callable[[Any], object]:
    return lambda request: m.ControlRequest(request, verb, target, graceful)
