"""The joblib backend "charm_gpusched". joblib is optional, so this file is imported on demand."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from joblib.parallel import ParallelBackendBase

from ...base.errors import ConfigError
from ...scheduler.resources import PlacementGroup, Request, Resources
from .. import debugging
from ..calls.futures import TaskFuture
from ..calls.options import check_keywords, name_of
from ..calls.results import FailedResult
from ..pool import BasePool
from ..pool import pool as default_pool
from .capacity import tasks_at_once
from .executor import refuse_inside_task


class _RunBatch:
    """Runs one of joblib's batches, under the name of the user's function."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, batch: Callable[[], list[Any]]) -> list[Any]:
        return batch()


class JoblibBackend(ParallelBackendBase):  # type: ignore[misc]
    """`parallel_config` passes on `pool` and the options of a call."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(
        self, pool: BasePool = default_pool, nesting_level: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        if not isinstance(pool := pool or default_pool, BasePool):
            raise ConfigError(f"pool={pool!r:.80} cannot be: give a charm_gpusched.Pool.")
        check_keywords(options)
        self._pool = pool
        self._options = options
        self._limit: dict[str, int] = {}
        self._out: set[TaskFuture[Any]] = set()
        self._due: deque[Callable[[], None]] = deque()
        """Under `debug`: joblib's callbacks. They submit, so they run on the caller's thread."""

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Never 1 unless that was asked for, as joblib then runs everything in the caller."""
        return 1 if n_jobs == 1 else max(2, self._workers(n_jobs))

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **_: Any) -> int:
        self._limit = {} if n_jobs in (None, -1) else {"ncores": self._workers(n_jobs)}
        return self.effective_n_jobs(n_jobs)

    def submit(self, func: Any, callback: Callable[[object], None]) -> TaskFuture[Any] | None:
        try:
            task = self._start(func)
        except Exception as error:  # This may be the callbacks' thread, where nobody would see it.
            callback(error)
            return None
        self._out.add(task)

        def finish() -> None:
            self._out.discard(task)
            outcome = task._result()
            callback(outcome.error if isinstance(outcome, FailedResult) else outcome)

        if task._run_if_debugging():
            self._due.append(finish)
        else:
            task._call_back(self._pool._callbacks, lambda _: finish(), lambda _: finish())
        return task

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, out: object) -> object:
        """A batch's results are a list."""
        if isinstance(out, BaseException):
            raise out
        return out

    @contextlib.contextmanager
    def retrieval_context(self) -> Iterator[None]:
        while self._due:
            self._due.popleft()()
        yield

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._due.clear()
        for task in list(self._out):
            task._send_cancel()

    def _workers(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        request = self._options.get("resources")
        request = request if isinstance(request, Request) else Resources()
        workers = tasks_at_once(self._pool._client().welcome.cluster, request)
        return max(1, workers + 1 + (n_jobs or -1))

    def _start(self, batch: Any) -> TaskFuture[Any]:
        """The batch's first call stands for all, with its name and its resources."""
        function, args, _ = batch.items[0]
        work = self._pool._work(_RunBatch(name_of(function)), "apply", self._options | self._limit)
        refuse_inside_task(work, "The joblib backend")
        request = work.options.request_for(function, args)
        if isinstance(request, PlacementGroup):
            raise ConfigError("joblib expects one result a call: use pool.map for a group.")
        if not debugging.is_on(work.client):
            work.client.refuse_if_impossible(request)
        return self._pool._start_task(work, request, ((batch,), {}))
