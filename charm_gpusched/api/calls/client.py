"""A caller's end of its connection: the one owner of all that it has asked for and not yet got.

`lock` guards that state, in every call too. It is held only for bookkeeping, never while the user's
code runs (pickling, a generator) or a file is touched, because messages are received under it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from ...base.background import Background
from ...base.errors import ConfigError, ControlError, GpuSchedError, UnschedulableError
from ...base.model.attempts import Failure
from ...base.notices import say
from ...caller_state.carrying import Carried, Carrier
from ...caller_state.mirror import FromRunner
from ...checkpoint.store import CheckpointStore
from ...runs.trials.reports import Question
from ...scheduler import messages as m
from ...scheduler.placement.fitting import why_never
from ...scheduler.resources import Request
from ...scheduler.state.ledger import Ledger
from ...values.blobs import Blob
from ...values.serialize import INLINE_BYTES, Packed, Parcel, Payload, blobs_in
from ..connection import (
    AskStatus,
    Connection,
    Disconnected,
    FromTask,
    Receiver,
    Refusal,
    Status,
    Welcome,
    WorkersLost,
)
from .from_tasks import TaskMessages
from .on_report import ReportCallbacks, is_in_callback
from .waiting import Condition

Outcome = m.DeliverResults | m.FailTask | m.AbortJob


class Client:
    def __init__(
        self,
        connect: Callable[[Receiver], Connection],
        lock: contextlib.AbstractContextManager[object] | None = None,
    ) -> None:
        self.lock = lock or threading.RLock()
        self.writer = Background("gpusched-checkpoint")
        self._jobs: dict[int, Callable[[Outcome], None]] = {}
        self._greeting: Welcome | Refusal | None = None
        self._replies: dict[object, Any] = {}
        self._busy = 0
        self._is_closing = False
        self.ending: Failure | None = None
        """Why the connection has ended, once it has."""
        self.unread: dict[int, Callable[[], None]] = {}
        """For each job whose items are read as it goes: what submits all the rest."""
        self.lost_pes: set[int] = set()
        self._why_never = functools.lru_cache(1024)(self._check_request)
        self._said: set[str] = set()
        self._from_tasks = TaskMessages(lambda event: self.connection.send(event), self.say_once)
        self.reports = ReportCallbacks(lambda event: self.connection.send(event))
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
        """Waits for the pool to start, and raises if it could not."""
        if self._greeting is None:
            self._changed.wait_for(lambda: self._greeting or self.ending)
        if isinstance(self._greeting, Refusal):
            raise self._greeting.error.with_traceback(None)
        self._require_connection()
        assert self._greeting is not None
        return self._greeting

    def open_job(self, spec: m.JobSpec, receive: Callable[[Outcome], None]) -> int:
        """`receive` is called under the lock, until `forget_job`."""
        self._require_connection()
        job = next(self._job_ids)
        self._jobs[job] = receive
        self.connection.send(m.JobOpened(job, spec))
        return job

    def forget_job(self, job: int) -> None:
        del self._jobs[job]
        self.unread.pop(job, None)
        self.reports.forget(job)
        if self._is_closing and not self._jobs:
            self.connection.close()

    def close_when_done(self) -> None:
        """End the pool once every job is over."""
        with self.lock:
            self._is_closing = True
            if not self._jobs:
                self.connection.close()

    def wait_until_disconnected(self) -> None:
        self._changed.wait_for(lambda: self.ending)

    def parcel(
        self, packed: bytes | Packed, directory: str | None = None, carried: Carried | None = None
    ) -> Payload:
        """The travelling form of a packed value, which is to be given to `free`."""
        snapshot, handles = (carried.snapshot, carried.handles) if carried else (None, ())
        body: bytes | Blob
        if isinstance(packed, bytes):
            if not directory and not snapshot:
                return packed
            body = packed
        else:
            is_large = packed.size > INLINE_BYTES
            body = self.connection.keep(packed.parts) if is_large else b"".join(packed.parts)
            handles = [*handles, *packed.shared]
        shared = {handle.blob.id: handle.blob for handle in handles}
        return Parcel(body, tuple(shared.items()), directory, snapshot=snapshot)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            with contextlib.suppress(OSError, ValueError):  # The program may have closed stderr.
                say(text)

    def free(self, value: object) -> None:
        for blob in blobs_in(value):
            self.connection.free(blob)

    def refuse_if_impossible(self, request: Request) -> None:
        if reason := self._why_never(request):
            raise UnschedulableError(reason)

    def count_busy(self, change: int) -> None:
        """One more, or one fewer, of the things for which the scheduler owes an answer."""
        with self.lock:
            was_busy = self._busy > 0
            self._busy += change
            if was_busy != (self._busy > 0):
                self.connection.note_busy(not was_busy)
                self._changed.notify()

    def flush_unless_backlogged(self, tasks: int = 0) -> None:
        """After a call. With many calls or tasks out, the next ones can wait to travel together."""
        if max(tasks, self._busy) <= 2 * self.workers:
            self.connection.flush()

    def wait_until_idle(self) -> None:
        self._changed.wait_for(lambda: not self._busy)

    def status(self) -> dict[str, Any]:
        return dict(self._ask(AskStatus).status)

    def control(self, verb: str, target: object, graceful: bool = False) -> str:
        if is_in_callback():  # It may take a task that waits for this very callback to finish.
            self.connection.send(m.ControlRequest(None, verb, str(target), graceful))
            return f"Sent: {verb} {target}."
        answer = self._ask(lambda request: m.ControlRequest(request, verb, str(target), graceful))
        if not answer.ok:
            raise ControlError(answer.message)
        return str(answer.message)

    def finish_saving(self) -> None:
        """Before the program ends: get the results that have arrived onto the disk."""
        self._from_tasks.wait()
        self.writer.wait()
        if isinstance(self._greeting, Welcome):
            self.checkpoints.close()

    def _ask(self, question: Callable[[int], object]) -> Any:
        _ = self.welcome, self.connection.waiter()  # What cannot wait for the answer may not ask.
        request = next(self._request_ids)
        with self.lock:
            self.count_busy(1)
            self.connection.send(question(request))
        self._changed.wait_for(lambda: request in self._replies or self.ending)
        if request not in self._replies:
            self._require_connection()
        return self._replies.pop(request)

    def _require_connection(self) -> None:
        if self.ending:
            kind = GpuSchedError if self._greeting else ConfigError
            raise kind(self.ending.message)

    def _check_request(self, request: Request) -> str | None:
        with self.lock:  # The search books and unbooks as it goes.
            return why_never(self._ledger, request)

    def _receive(self, message: Any) -> None:
        """Results wait behind what their job has logged, so that a call returns after that."""
        if isinstance(message, FromTask):
            if isinstance(message.content, FromRunner):
                self._from_tasks.take(message.job, message.content)
            elif isinstance(message.content, Question):
                self.reports.take(message.content)
        elif isinstance(message, Outcome) and self._from_tasks.has_backlog(message.job):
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
                self.ending = message.failure
                for job, receive in list(self._jobs.items()):
                    receive(m.AbortJob(job, message.failure))
                self._changed.notify()
            elif isinstance(message, Outcome):
                if message.job in self._jobs:
                    self._jobs[message.job](message)
                elif isinstance(message, m.DeliverResults):
                    self.free(list(message.values))
            elif isinstance(message, WorkersLost):
                self.lost_pes.update(message.pes)
            elif isinstance(message, m.ControlAnswer) and message.pending:
                say(message.message)
            else:
                if isinstance(message, m.ControlAnswer | Status):
                    self._replies[message.request] = message
                else:
                    self._on_greeting(message)
                self._changed.notify()
                self.count_busy(-1)

    def _on_greeting(self, greeting: Welcome | Refusal) -> None:
        if isinstance(greeting, Welcome):
            self._job_ids: Iterator[int] = count(greeting.first_job)
            self._request_ids: Iterator[int] = count(greeting.first_job)
            self._ledger = Ledger(greeting.cluster, at_best=True)
            self.workers = len(greeting.cluster.devices)
            trusted = greeting.settings.trusted_folders
            self.checkpoints = CheckpointStore(greeting.run_id, say, trusted)
        self._greeting = greeting
