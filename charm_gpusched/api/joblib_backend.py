"""Offers the pool as the joblib backend "charm_gpusched"."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from joblib.parallel import ParallelBackendBase

from ..base.errors import ConfigError
from ..runs.trials.summaries import named_arguments
from ..scheduler.resources import PlacementGroup
from . import default
from .calls.futures import TaskFuture
from .calls.options import check_keywords, name_of
from .calls.results import FailedResult
from .executor import refuse_inside_task
from .pool import BasePool

_FOR_OTHER_BACKENDS = frozenset(
    {"context", "idle_worker_timeout", "max_nbytes", "mmap_mode", "prefer", "require"}
    | {"temp_folder", "verbose"}
)
"""The keywords that `Parallel` passes to every backend, or that only tune loky."""

_NAMING_A_FIT = "parameters", "split_progress"
"""Of the keywords that scikit-learn's searches pass to each fit, the few that tell it apart."""


class _RunBatch:
    """Runs one of joblib's batches, under the name of the user's function.

    Stored checkpoints depend on the names of this class, its methods and its attribute.
    """

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, batch: Callable[[], list[Any]]) -> list[Any]:
        return batch()


class JoblibBackend(ParallelBackendBase):  # type: ignore[misc]
    """Takes `pool` and the options of a call, from `parallel_config` or from `Parallel`."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, nesting_level: int | None = None, **keywords: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        self._keywords = keywords
        self._use(keywords)
        self._out: set[TaskFuture[Any]] = set()
        self._due: deque[Callable[[], None]] = deque()
        """Under `debug`, joblib's callbacks. They submit, so they run on the caller's thread."""

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Return 1 only if that was asked for, as joblib then runs everything in the caller."""
        return 1 if n_jobs == 1 else max(2, self._workers(n_jobs))

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **keywords: Any) -> int:
        own = {name: value for name, value in keywords.items() if name not in _FOR_OTHER_BACKENDS}
        self._use(self._keywords | ({"initargs": ()} if "initializer" in own else {}) | own)
        if n_jobs not in (None, -1):
            self._options["ncores"] = self._workers(n_jobs)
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
            task._set_callbacks(lambda _: finish(), lambda _: finish())
        return task

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, out: object) -> object:
        """Return a batch's results. Those are a list, so an exception here is a failure."""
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

    def _use(self, keywords: dict[str, Any]) -> None:
        options = dict(keywords)
        if not isinstance(pool := options.pop("pool", None) or default.pool, BasePool):
            raise ConfigError(f"pool={pool!r:.80} cannot be: give a charm_gpusched.Pool.")
        check_keywords(options)
        self._pool, self._options = pool, options

    def _workers(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        workers = self._pool._client().tasks_at_once(self._options.get("resources"))
        return max(1, workers + 1 + (n_jobs or -1))

    def _start(self, batch: Any) -> TaskFuture[Any]:
        """Submit a batch as one task, with the name and the resources of its first call."""
        function, args, _ = batch.items[0]
        work = self._pool._work(_RunBatch(name_of(function)), "apply", self._options)
        refuse_inside_task(work, "The joblib backend")
        request = work.options.request_for(function, args)
        if isinstance(request, PlacementGroup):
            raise ConfigError("joblib expects one result a call: use pool.map for a group.")
        work = dataclasses.replace(work, wrapped_call=_as_one_call(batch.items))
        return self._pool._submitter.submit(work, work.checked(request), ((batch,), {}))


def _as_one_call(calls: list[tuple[Any, Any, Any]]) -> tuple[Any, Any]:
    """Return a batch's function and input. Several calls become one, with an argument for each."""
    if len(calls) == 1:
        function, args, keywords = calls[0]
        if all(name in keywords for name in _NAMING_A_FIT):
            args, keywords = args[:1], {name: keywords[name] for name in _NAMING_A_FIT}
        return function, (args, keywords)
    each = (named_arguments((args, keywords), "apply", f) for f, args, keywords in calls)
    return None, (tuple(each), {})
