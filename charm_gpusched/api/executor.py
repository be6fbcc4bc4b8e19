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
from typing import Any, Protocol, TypeVar

from ..core import values
from ..core.errors import ConfigError, SerializationError
from ..core.resources import Request
from ..runner.serialize import pack
from . import debugging, notebook
from .capacity import tasks_at_once
from .futures import TaskFuture
from .options import check_keywords, code_of
from .results import FailedResult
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

    def _apply(self, work: Work, request: Request, item: object) -> TaskFuture[Any]: ...


@dataclass(eq=False, slots=True)
class _Submission:
    future: concurrent.futures.Future[Any]
    work: Work
    request: Request
    item: Item | None
    code: object
    bar: notebook.Bar | None
    task: TaskFuture[Any] | None = None
    handed_over: float = 0


@dataclass
class _Backlog:
    """The submissions with one request. Each request has its own, so none waits for another."""

    tasks_at_once: int
    held: OrderedDict[concurrent.futures.Future[Any], _Submission] = field(
        default_factory=OrderedDict
    )
    out: int = 0


class _Pace:
    """How many quick tasks of each function have just ended."""

    def __init__(self) -> None:
        self._ends: deque[tuple[float, object]] = deque()
        self._counts: Counter[object] = Counter()

    def note_end(self, submission: _Submission) -> None:
        now = time.monotonic()
        if now - submission.handed_over < _QUICK_SECONDS:
            self._ends.append((now, submission.code))
            self._counts[submission.code] += 1

    def of(self, code: object) -> int:
        since = time.monotonic() - _AHEAD_SECONDS
        while self._ends and self._ends[0][0] < since:
            self._counts[self._ends.popleft()[1]] -= 1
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
        request = work.request_for(args)
        bar = notebook.bar_for(work, 1)
        submission = _Submission(future, work, request, (args, kwargs), code_of(fn), bar)
        with self._lock, work.client.connection.uninterrupted:
            self._open_pool()
            try:
                self._take(submission)
            finally:
                if self._thread is None:
                    name = "gpusched-executor"
                    self._thread = threading.Thread(target=self._run, name=name, daemon=False)
                    self._thread.start()
        if submission.task:
            submission.task._run_if_debugging()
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

    def _take(self, submission: _Submission) -> None:
        request, client = submission.request, submission.work.client
        if (backlog := self._backlogs.get(request)) is None:
            backlog = _Backlog(tasks_at_once(client.welcome.cluster, request))
            self._backlogs[request] = backlog
        has_room = not backlog.held and self._has_room(backlog, submission)
        if has_room or debugging.is_on(client):
            self._hand_over(backlog, submission)
        else:
            submission.item = submission.item and _copy_unless_large(submission.item)
            backlog.held[submission.future] = submission
            submission.future.add_done_callback(self._drop_if_cancelled)

    def _has_room(self, backlog: _Backlog, submission: _Submission) -> bool:
        """With one task to spare, a worker need not wait for the caller."""
        if self._most_out and len(self._out) >= self._most_out:
            return False
        return backlog.out <= backlog.tasks_at_once + self._pace.of(submission.code)

    def _fill(self) -> None:
        for backlog in list(self._backlogs.values()):
            held = backlog.held
            while held and self._has_room(backlog, next(iter(held.values()))):
                self._hand_over(backlog, held.popitem(last=False)[1])

    def _hand_over(self, backlog: _Backlog, submission: _Submission) -> None:
        assert self._pool is not None
        item, submission.item = submission.item, None
        if not submission.future.set_running_or_notify_cancel():
            _count_unsent(submission)
            return
        try:
            task = self._pool._apply(submission.work, submission.request, item)
        except BaseException as error:
            _count_unsent(submission)
            submission.future.set_exception(error)
            if isinstance(error, KeyboardInterrupt):
                raise
            return
        submission.task, submission.handed_over = task, time.monotonic()
        backlog.out += 1
        self._out.add(submission)
        task._show_in(submission.bar)
        task._when_ended(lambda: self._ended.put(submission))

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
                assert submission.task is not None
                submission.task._send_cancel()

    def _run(self) -> None:
        while self._has_work():
            ended = [self._ended.get()]
            ended += [self._ended.get() for _ in range(self._ended.qsize())]
            with self._lock:
                for submission in filter(None, ended):
                    self._out.remove(submission)
                    self._backlogs[submission.request].out -= 1
                    self._pace.note_end(submission)
                self._fill()  # First, as the futures' callbacks may take long.
            for submission in filter(None, ended):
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


def _settle(submission: _Submission) -> None:
    assert submission.task is not None
    # A callback that calls sys.exit must not end the thread that the other futures depend on.
    with contextlib.suppress(BaseException):
        outcome = submission.task._result()
        if isinstance(outcome, FailedResult):
            submission.future.set_exception(outcome.error)
        else:
            submission.future.set_result(outcome)


def _count_unsent(submission: _Submission) -> None:
    if submission.bar:
        submission.bar.end_call(1)


def _copy_unless_large(item: Item) -> Item:
    """Large arguments are left alone: a thousand copies of one array would not fit in memory."""
    if {*map(type, item[0]), *map(type, item[1].values())} <= _IMMUTABLE:
        return item
    with contextlib.suppress(Exception):  # If it cannot be pickled, its future will say so.
        if getattr(pack(item), "size", 0) <= _LARGEST_COPY:
            return copy.deepcopy(item)
    return item
