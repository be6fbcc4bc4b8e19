"""Offers the pool as a `concurrent.futures.Executor`, through `pool.executor()`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from ..base.errors import ConfigError, SerializationError
from ..base.processes.forks import refuse_forked_child
from ..base.settings import checks
from ..scheduler.resources import Request
from .calls.client import Client
from .calls.futures import TaskFuture
from .calls.on_report import is_in_on_report
from .calls.options import check_keywords
from .calls.results import FailedResult
from .calls.submitting import TaskLimit, TaskSubmitter
from .calls.work import Work
from .connection import Condition

T = TypeVar("T")

MOST_BYTES_QUEUED = 1 << 30
_WORTH_COUNTING = 1 << 10
"""Smaller arguments take less memory than their future does."""


class _PoolOfExecutor(Protocol):
    """What an executor needs of its pool."""

    _client: Callable[[], Client]
    _submitter: TaskSubmitter

    def _work(
        self, fn: Any, style: Any, options: Mapping[str, Any], is_shared: bool = False
    ) -> Work: ...


class ExecutorFuture(concurrent.futures.Future[T]):
    """A standard future for a task. Only the scheduler knows if that has started, so it asks."""

    def __init__(self, task: TaskFuture[T]) -> None:
        super().__init__()
        self._task = task
        self._is_unwanted = False
        self._pid = os.getpid()

    def running(self) -> bool:
        task = self._task
        if task._has_ended or task._call.is_unsent(task._index):
            return False
        (is_queued,) = task._client.ask_about_tasks("check_queued", [task.task_id])
        return not is_queued and not task._has_ended

    def cancel(self) -> bool:
        ExecutorFuture._cancel_queued([self])
        return self.cancelled()

    def result(self, timeout: float | None = None) -> T:
        self._refuse_endless_wait()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._refuse_endless_wait()
        return super().exception(timeout)

    def _refuse_endless_wait(self) -> None:
        if os.getpid() != self._pid and not self.done():
            refuse_forked_child(self._pid)

    @staticmethod
    def _cancel_queued(futures: Sequence[ExecutorFuture[Any]]) -> None:
        """Cancel those whose tasks have not started, with one round trip for all."""
        sent = []
        for future in reversed(futures):  # Last first, so that none starts in a freed place.
            if not future._task._has_ended:
                future._is_unwanted = True
                if future._task._call.drop_if_unsent(future._task._index):
                    concurrent.futures.Future.cancel(future)
                else:
                    sent.append(future)
        if sent:
            ids = [future._task.task_id for future in sent]
            answers = sent[0]._task._client.ask_about_tasks("withdraw", ids)
            for future, is_withdrawn in zip(sent, answers, strict=True):
                if is_withdrawn:
                    concurrent.futures.Future.cancel(future)

    def _finish(self) -> None:
        """Take the ended task's outcome. This unpickles it and runs the user's callbacks."""
        try:
            if self._is_unwanted and self._task._was_cancelled:
                try:
                    super().cancel()
                finally:
                    self.set_running_or_notify_cancel()  # This wakes `concurrent.futures.wait`.
            elif isinstance(result := self._task._result(), FailedResult):
                self.set_exception(result.error)
            else:
                self.set_result(result)
        except BaseException as error:  # A sys.exit must not end the thread that others need.
            with contextlib.suppress(BaseException):  # If a callback has raised, it is done.
                self.set_exception(error)


class _ArgumentBudget:
    """Bounds the memory of a loop that submits one large array many times, each time as a copy."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._changed = Condition(client.connection)
        self._bytes = self._tasks = 0

    def wait_for_room(self, request: Request) -> None:
        if self._bytes > MOST_BYTES_QUEUED and self._client.can_wait and not is_in_on_report():
            needed = 2 * self._client.tasks_at_once(request)  # So that no worker waits.
            self._changed.wait_for(lambda: self._bytes <= MOST_BYTES_QUEUED or self._tasks < needed)

    def add(self, task: TaskFuture[Any]) -> None:
        if task._item_size > _WORTH_COUNTING:
            with self._client.lock:
                self._count(1, task._item_size)
                task._when_ended(functools.partial(self._count, -1, -task._item_size))

    def _count(self, tasks: int, size: int) -> None:
        self._tasks += tasks
        self._bytes += size
        self._changed.notify()


class PoolExecutor(concurrent.futures.Executor):
    """Submits each task as `apply_async` does, and finishes the futures on a thread.

    The thread lives while there are tasks. It is no daemon, so the program's exit waits for them.
    """

    def __init__(
        self, pool: _PoolOfExecutor, max_workers: int | None, options: Mapping[str, Any]
    ) -> None:
        check_keywords(options)
        self._pool: _PoolOfExecutor | None = pool
        """None after shutdown, because a `Pool` ends once nothing refers to it."""
        self._options = options
        self._most = checks.optional(checks.positive_count)(max_workers, "max_workers")
        self._limit = TaskLimit(self._most) if self._most else None
        self._budget: _ArgumentBudget | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._unfinished: dict[ExecutorFuture[Any], None] = {}
        self._ended: queue.SimpleQueue[ExecutorFuture[Any]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    @property
    def _max_workers(self) -> int:
        """The number of tasks that can run at once. Dask and others read this standard name."""
        fitting = self._open_pool()._client().tasks_at_once(self._options.get("resources"))
        return min(fitting, self._most or fitting)

    def submit(
        self, fn: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        try:
            work = self._work(fn)
        except SerializationError as error:
            failed: concurrent.futures.Future[T] = concurrent.futures.Future()
            failed.set_exception(error)
            return failed
        return self._submit(work, args, kwargs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """Like the standard `map`. The pool batches by itself, so `chunksize` has no effect."""
        checks.positive_count(chunksize, "chunksize")
        deadline = None if timeout is None else time.monotonic() + timeout
        work = self._work(fn, is_shared=True)
        work.state.expect_late_items()
        futures = deque(self._submit(work, args, {}) for args in zip(*iterables, strict=False))
        return _results_in_order(futures, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. The pool stays usable. Ctrl-C during the wait kills the tasks."""
        if os.getpid() != self._pid:
            return  # The tasks belong to the parent of this forked child.
        with self._lock:
            self._pool, thread, unfinished = None, self._thread, list(self._unfinished)
        try:
            if cancel_futures:
                ExecutorFuture._cancel_queued(unfinished)
            if wait and thread and thread is not threading.current_thread():
                thread.join()
        except KeyboardInterrupt:
            self._kill_all()
            raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Ctrl-C reaches no runner by itself, as it would reach a child process.
        if kind is KeyboardInterrupt and os.getpid() == self._pid:
            self._kill_all()
        self.shutdown()

    def _open_pool(self) -> _PoolOfExecutor:
        if (pool := self._pool) is None:
            raise RuntimeError("cannot schedule new futures after shutdown")
        return pool

    def _work(self, fn: Callable[..., Any], is_shared: bool = False) -> Work:
        work = self._open_pool()._work(fn, "apply", self._options, is_shared)
        refuse_inside_task(work, "An executor")
        return work

    def _submit(
        self, work: Work, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> ExecutorFuture[Any]:
        request, connection = work.request_for(args), work.client.connection
        budget = self._budget = self._budget or _ArgumentBudget(work.client)
        budget.wait_for_room(request)
        with self._lock, connection.uninterrupted:
            task = self._open_pool()._submitter.submit(work, request, (args, kwargs), self._limit)
            future = ExecutorFuture(task)
            budget.add(task)
            if not connection.is_debug:
                self._finish_when_ended(future)
        if task._run_if_debugging():
            future._finish()
        return future

    def _finish_when_ended(self, future: ExecutorFuture[Any]) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="gpusched-executor", daemon=False)
            thread.start()
            self._thread = thread
        self._unfinished[future] = None
        future._task._when_ended(functools.partial(self._ended.put, future))

    def _run(self) -> None:
        while True:
            future = self._ended.get()
            future._finish()
            with self._lock:
                del self._unfinished[future], future
                if not self._unfinished:
                    self._thread = None
                    return

    def _kill_all(self) -> None:
        with self._lock:
            unfinished = list(self._unfinished)
        for future in reversed(unfinished):
            future._is_unwanted = True
            future._task._send_cancel()


def _results_in_order(futures: deque[ExecutorFuture[T]], deadline: float | None) -> Iterator[T]:
    """Yield each result. If the reader stops early, cancel the tasks that have not started."""
    try:
        while futures:
            task = futures[0]._task
            task.wait(None if deadline is None else deadline - time.monotonic())
            if not task.ready():
                raise concurrent.futures.TimeoutError
            futures.popleft()
            yield task.get()
    finally:
        if left := [future for future in futures if not future._task._has_ended]:
            # The garbage collector may run this on any thread, even one that must not wait.
            cancel = functools.partial(ExecutorFuture._cancel_queued, left)
            left[0]._task._client.callbacks.submit(cancel)


def refuse_inside_task(work: Work, what: str) -> None:
    if work.client.connection.nesting() and not work.client.connection.is_debug:
        raise ConfigError(
            f"{what} cannot be used inside a task, which would keep its GPU while it waits for "
            "others that need it. Use pool.map or pool.apply_async there."
        )
