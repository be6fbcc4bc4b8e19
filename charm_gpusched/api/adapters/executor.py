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
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from ...base.errors import ConfigError, SerializationError
from ...base.settings import checks
from ...scheduler.resources import Request
from ...values.serialize import pack
from .. import debugging
from ..calls import notebook
from ..calls.applying import R, Recipients
from ..calls.call import Call
from ..calls.futures import TaskFuture
from ..calls.options import check_keywords
from ..calls.work import Work
from .capacity import tasks_at_once
from .standard_futures import new_future
from .submissions import Backlog, Item, Pace, Submission, SubmissionBatch, set_outcome

T = TypeVar("T")

_LARGEST_COPY = 1 << 20
_IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, type(None)})
_MOST_AT_ONCE = 1000
_MANY = 20
_PAUSES = 0.001, 0.002, 0.004, 0.008, 0.016
"""Together they are shorter than the quick tasks that are handed over ahead."""


class Submitter(Protocol):
    """What an executor needs of its pool."""

    def _work(self, fn: Any, style: Any, options: Mapping[str, Any]) -> Work: ...

    def _start_task(self, work: Work, request: Request, item: object) -> TaskFuture[Any]: ...

    def _apply(
        self, work: Work, request: Request, items: list[Any], recipients: Recipients[R]
    ) -> list[R]: ...


class PoolExecutor(concurrent.futures.Executor):
    """Its thread lives while it has work. That is no daemon, so the program waits for it."""

    def __init__(
        self, pool: Submitter, max_workers: int | None, options: Mapping[str, Any]
    ) -> None:
        check_keywords(options)
        self._pool: Submitter | None = pool
        self._most_out = checks.optional(checks.positive_count)(max_workers, "max_workers")
        self._options = options
        self._lock = threading.RLock()
        self._backlogs: dict[Request, Backlog] = {}
        self._out: set[Submission] = set()
        self._ended: queue.SimpleQueue[Submission | None] = queue.SimpleQueue()
        """None only wakes the thread."""
        self._pace = Pace()
        self._thread: threading.Thread | None = None
        self._is_shut_down = False

    def submit(
        self, fn: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = new_future()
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
        submission = Submission(future, work, item, notebook.bar_for(work, 1))
        with self._lock:
            self._open_pool()
            backlog = self._backlogs.get(request) or self._new_backlog(work, request)
            if backlog.held or self._room(backlog, ahead=0) <= 0:
                submission.item = _copy_unless_large(item)
                future.add_done_callback(self._drop_if_cancelled)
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
        checks.positive_count(chunksize, "chunksize")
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

    def _new_backlog(self, work: Work, request: Request) -> Backlog:
        backlog = Backlog(request, tasks_at_once(work.client.welcome.cluster, request))
        self._backlogs[request] = backlog
        return backlog

    def _room(self, backlog: Backlog, ahead: int) -> int:
        """With one task to spare, a worker need not wait for the caller."""
        room = backlog.tasks_at_once + 1 + ahead - backlog.out
        return min(room, self._most_out - len(self._out)) if self._most_out else room

    def _start(self, backlog: Backlog, submission: Submission) -> None:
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
            while backlog.held and (room := self._room(backlog, self._pace.ahead(backlog))) > 0:
                self._hand_over(backlog, backlog.take_alike(min(room, _MOST_AT_ONCE)))

    def _hand_over(self, backlog: Backlog, alike: list[Submission]) -> None:
        """One that cannot be submitted fails alone."""
        unsent = [submission for submission in alike if submission.begin()]
        while unsent:
            try:
                self._apply(backlog, unsent)
            except KeyboardInterrupt as error:
                for submission in unsent:
                    submission.fail(error)
                raise
            except BaseException as error:
                if not unsent:
                    raise
                unsent.pop(0).fail(error)

    def _apply(self, backlog: Backlog, unsent: list[Submission]) -> None:
        """It takes those that are sent out of the list."""
        work, items = unsent[0].work, [submission.item for submission in unsent]

        def as_tasks_of(call: Call) -> list[Submission]:
            batch = SubmissionBatch(backlog, call, work.code, time.monotonic(), self._ended.put)
            for index, submission in enumerate(unsent, call.submitted):
                submission.batch, submission.index = batch, index
            return unsent

        assert self._pool is not None
        try:
            self._pool._apply(work, backlog.request, items, as_tasks_of)
        finally:
            sent = unsent[: len(unsent) - len(items)]
            del unsent[: len(sent)]
            for submission in sent:
                submission.item = None
            backlog.out += len(sent)
            self._out.update(sent)

    def _drop_if_cancelled(self, future: concurrent.futures.Future[Any]) -> None:
        """`concurrent.futures.wait` sees a cancellation only once the executor has."""
        if future.cancelled():
            with self._lock:
                for backlog in self._backlogs.values():
                    if submission := backlog.held.pop(future, None):
                        submission.begin()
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
                submission.cancel_task()

    def _run(self) -> None:
        while self._has_work():
            self._let_gather()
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
                submission.finish()

    def _let_gather(self) -> None:
        """While a loop submits quick tasks, small batches of them would only slow it down."""
        held_before = None
        for pause in _PAUSES:
            with self._lock:
                held = sum(len(backlog.held) for backlog in self._backlogs.values())
                if len(self._out) < _MANY or held == held_before or held >= self._pace.total():
                    return
            held_before = held
            time.sleep(pause)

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
        set_outcome(future, task._result())


def _copy_unless_large(item: Item) -> Item:
    """Large arguments are left alone: a thousand copies of one array would not fit in memory."""
    if _IMMUTABLE.issuperset(map(type, (*item[0], *item[1].values()))):
        return item
    with contextlib.suppress(Exception):  # If it cannot be pickled, its future will say so.
        if getattr(pack(item), "size", 0) <= _LARGEST_COPY:
            return copy.deepcopy(item)
    return item
