"""`pool.executor()`: the pool behind the interface of `concurrent.futures`.

A standard future can be cancelled only until it starts, and the pool does not say when a task
does. So the executor hands over only enough tasks to keep the pool full, and calls those running.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import queue
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice, takewhile
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from ..core import values
from ..core.errors import ConfigError, SerializationError
from ..core.messages import Control
from ..core.resources import Request
from ..runner.serialize import pack
from . import debugging, notebook
from .applying import R, Recipients
from .call import Call
from .capacity import tasks_at_once
from .futures import TaskFuture
from .options import check_keywords
from .results import Arrived, FailedResult
from .work import Work

T = TypeVar("T")
Item = tuple[tuple[Any, ...], dict[str, Any]]

_LARGEST_COPY = 1 << 20
_IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, type(None)})
_QUICK_SECONDS = 0.2
_AHEAD_SECONDS = 0.05
"""Quick tasks are handed over this far ahead, so that the pool can batch them."""


class Submitter(Protocol):
    """What an executor needs of its pool."""

    def _work(self, fn: Any, style: Any, options: Mapping[str, Any]) -> Work: ...

    def _start_task(self, work: Work, request: Request, item: object) -> TaskFuture[Any]: ...

    def _apply(
        self, work: Work, request: Request, items: list[Any], recipients: Recipients[R]
    ) -> list[R]: ...


@dataclass(eq=False, slots=True)
class _Submission:
    future: concurrent.futures.Future[Any]
    work: Work
    item: Item | None
    bar: notebook.Bar | None
    batch: _Batch = field(init=False)
    index: int = -1
    """In its batch's call, once it has been handed over."""
    result: Arrived = b""

    def was_sent(self) -> bool:
        return self.index >= 0 and self.index < self.batch.call.submitted

    def _settle(self, result: Arrived, _: object) -> None:
        self.result = result
        if self.bar:
            self.bar.count([result])
            self.bar.end_call()
        self.batch.on_ended(self)


@dataclass(eq=False)
class _Backlog:
    """The submissions with one request. Each request has its own, so none waits for another."""

    request: Request
    tasks_at_once: int
    held: OrderedDict[concurrent.futures.Future[Any], _Submission] = field(
        default_factory=OrderedDict
    )
    out: int = 0


@dataclass(eq=False)
class _Batch:
    """What the submissions that were handed over together have in common."""

    backlog: _Backlog
    call: Call
    code: object
    handed_over: float
    on_ended: Callable[[_Submission], None]


class _Pace:
    """How many quick tasks of each function have just ended."""

    def __init__(self) -> None:
        self._ends: deque[tuple[float, object, int]] = deque()
        self._counts: Counter[object] = Counter()

    def note_ends(self, batch: _Batch, tasks: int) -> None:
        now = time.monotonic()
        if now - batch.handed_over < _QUICK_SECONDS:
            self._ends.append((now, batch.code, tasks))
            self._counts[batch.code] += tasks

    def of(self, code: object) -> int:
        since = time.monotonic() - _AHEAD_SECONDS
        while self._ends and self._ends[0][0] < since:
            _, earlier, tasks = self._ends.popleft()
            self._counts[earlier] -= tasks
        return self._counts[code]


class PoolExecutor(concurrent.futures.Executor):
    """Its thread lives while it has work. That is no daemon, so the program waits for it."""

    def __init__(
        self, pool: Submitter, max_workers: int | None, options: Mapping[str, Any]
    ) -> None:
        check_keywords(options)
        self._pool: Submitter | None = pool
        self._most_out = values.optional(values.positive_count)(max_workers, "max_workers")
        self._options = options
        self._lock = threading.RLock()
        self._backlogs: dict[Request, _Backlog] = {}
        self._out: set[_Submission] = set()
        self._ended: queue.SimpleQueue[_Submission | None] = queue.SimpleQueue()
        """None only wakes the thread."""
        self._pace = _Pace()
        self._thread: threading.Thread | None = None
        self._is_shut_down = False

    def submit(
        self, fn: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        try:
            work = self._open_pool()._work(fn, "apply", self._options)
        except SerializationError as error:
            future.set_exception(error)
            return future
        refuse_inside_task(work, "An executor")
        request, item = work.request_for(args), (args, kwargs)
        if debugging.is_on(work.client):
            _run_here(self._open_pool(), work, request, item, future)
            return future
        submission = _Submission(future, work, item, notebook.bar_for(work, 1))
        future.add_done_callback(self._drop_if_cancelled)
        with self._lock:
            self._open_pool()
            backlog = self._backlogs.get(request) or self._new_backlog(work, request)
            if backlog.held or self._room(backlog, ahead=0) <= 0:
                submission.item = _copy_unless_large(item)
                backlog.held[future] = submission  # One step, so Ctrl-C may come at any time.
            else:
                self._start(backlog, submission)
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """`chunksize` has no effect, as the pool batches short tasks by itself."""
        values.positive_count(chunksize, "chunksize")
        return super().map(fn, *iterables, timeout=timeout)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """The pool stays usable. An interrupt while this waits ends the executor's tasks."""
        with self._lock:
            self._is_shut_down, thread = True, self._thread
            if thread is None:
                self._pool = None
        if cancel_futures:
            self._cancel_held()
        if wait and thread and thread is not threading.current_thread():
            try:
                thread.join()
            except KeyboardInterrupt:
                self._abort()
                raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:  # It reaches no runner, as it would a child process.
            self._abort()
        self.shutdown()

    def _hand_over_all(self) -> None:
        """The pool is about to take no more."""
        with self._lock:
            for backlog in self._backlogs.values():
                backlog.tasks_at_once += len(backlog.held)
            self._most_out = None
            self._fill()

    def _open_pool(self) -> Submitter:
        if self._is_shut_down or (pool := self._pool) is None:
            raise RuntimeError("cannot schedule new futures after shutdown")
        return pool

    def _new_backlog(self, work: Work, request: Request) -> _Backlog:
        backlog = _Backlog(request, tasks_at_once(work.client.welcome.cluster, request))
        self._backlogs[request] = backlog
        return backlog

    def _room(self, backlog: _Backlog, ahead: int) -> int:
        """With one task to spare, a worker need not wait for the caller."""
        room = backlog.tasks_at_once + 1 + ahead - backlog.out
        return min(room, self._most_out - len(self._out)) if self._most_out else room

    def _start(self, backlog: _Backlog, submission: _Submission) -> None:
        with submission.work.client.connection.uninterrupted:
            try:
                self._hand_over(backlog, [submission])
            finally:
                if self._thread is None:
                    name = "gpusched-executor"
                    self._thread = threading.Thread(target=self._run, name=name, daemon=False)
                    self._thread.start()

    def _fill(self) -> None:
        for backlog in list(self._backlogs.values()):
            while alike := self._next_that_fit(backlog):
                for submission in alike:
                    del backlog.held[submission.future]
                self._hand_over(backlog, alike)

    def _next_that_fit(self, backlog: _Backlog) -> list[_Submission]:
        for work, alike in groupby(backlog.held.values(), attrgetter("work")):
            return list(islice(alike, max(0, self._room(backlog, self._pace.of(work.code)))))
        return []

    def _hand_over(self, backlog: _Backlog, alike: list[_Submission]) -> None:
        """They have the same `Work`."""
        unsent = []
        for submission in alike:
            if submission.future.set_running_or_notify_cancel():
                unsent.append(submission)
            else:
                _count_unsent(submission)
        interrupt = None
        while unsent:
            try:
                self._submit(backlog, unsent)
                sent, unsent = unsent, []
            except BaseException as error:
                sent = list(takewhile(_Submission.was_sent, unsent))
                _fail(unsent[len(sent) : len(sent) + 1], error)
                unsent = unsent[len(sent) + 1 :]
                interrupt = error if isinstance(error, KeyboardInterrupt) else interrupt
            for submission in sent:
                submission.item = None
            backlog.out += len(sent)
            self._out.update(sent)
        if interrupt:
            raise interrupt

    def _submit(self, backlog: _Backlog, alike: list[_Submission]) -> None:
        work = alike[0].work

        def as_tasks_of(call: Call) -> list[_Submission]:
            batch = _Batch(backlog, call, work.code, time.monotonic(), self._ended.put)
            for index, submission in enumerate(alike, call.submitted):
                submission.batch, submission.index = batch, index
            return alike

        assert self._pool is not None
        self._pool._apply(work, backlog.request, [each.item for each in alike], as_tasks_of)

    def _drop_if_cancelled(self, future: concurrent.futures.Future[Any]) -> None:
        """`concurrent.futures.wait` sees a cancellation only once the executor has."""
        if future.cancelled():
            with self._lock:
                for backlog in self._backlogs.values():
                    if submission := backlog.held.pop(future, None):
                        future.set_running_or_notify_cancel()
                        _count_unsent(submission)
            self._ended.put(None)

    def _cancel_held(self) -> None:
        with self._lock:
            held = [future for backlog in self._backlogs.values() for future in backlog.held]
        for future in held:
            future.cancel()

    def _abort(self) -> None:
        self._cancel_held()
        with self._lock:
            for submission in self._out:
                task = f"{submission.batch.call.id}.{submission.index}"
                submission.work.client.connection.send(Control(None, "cancel", task))

    def _run(self) -> None:
        while self._has_work():
            news = [self._ended.get()]
            news += [self._ended.get() for _ in range(self._ended.qsize())]
            ended = list(filter(None, news))
            with self._lock:
                self._out.difference_update(ended)
                for batch, tasks in Counter(map(attrgetter("batch"), ended)).items():
                    batch.backlog.out -= tasks
                    self._pace.note_ends(batch, tasks)
                self._fill()  # First, as the futures' callbacks may take long.
            for submission in ended:
                _settle(submission)

    def _has_work(self) -> bool:
        with self._lock:
            if self._out:  # Nothing is held back unless something is out.
                return True
            self._thread = None
            if self._is_shut_down:
                self._pool = None  # A Pool ends once nothing refers to it.
            return False


def refuse_inside_task(work: Work, what: str) -> None:
    if work.client.connection.nesting() and not debugging.is_on(work.client):
        raise ConfigError(
            f"{what} cannot be used inside a task, which would keep its GPU while it waits for "
            "others that need it. Use pool.map or pool.apply_async there."
        )


def _run_here(
    pool: Submitter,
    work: Work,
    request: Request,
    item: Item,
    future: concurrent.futures.Future[Any],
) -> None:
    """Under `debug`."""
    try:
        task = pool._start_task(work, request, item)
    except Exception as error:
        future.set_exception(error)
    else:
        task._run_if_debugging()
        _set_outcome(future, task._result())


def _settle(submission: _Submission) -> None:
    try:
        outcome = submission.batch.call.results.unpack(submission.index, submission.result)
        if isinstance(outcome, FailedResult) and submission.work.options.return_exceptions:
            outcome = outcome.error
        submission.result = b""
        _set_outcome(submission.future, outcome)
    except BaseException:
        return  # A callback that calls sys.exit must not end the thread that others depend on.


def _set_outcome(future: concurrent.futures.Future[Any], outcome: object) -> None:
    if isinstance(outcome, FailedResult):
        future.set_exception(outcome.error)
    else:
        future.set_result(outcome)


def _fail(unsent: list[_Submission], error: BaseException) -> None:
    for submission in unsent:
        _count_unsent(submission)
        submission.future.set_exception(error)


def _count_unsent(submission: _Submission) -> None:
    if submission.bar:
        submission.bar.end_call(1)


def _copy_unless_large(item: Item) -> Item:
    """Large arguments are left alone: a thousand copies of one array would not fit in memory."""
    if _IMMUTABLE.issuperset(map(type, (*item[0], *item[1].values()))):
        return item
    with contextlib.suppress(Exception):  # If it cannot be pickled, its future will say so.
        if getattr(pack(item), "size", 0) <= _LARGEST_COPY:
            return copy.deepcopy(item)
    return item
