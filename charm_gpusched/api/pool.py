"""The methods that every pool has. `Pool` (plain/pool.py) and `pool` (default.py) build on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from ..base.errors import GpuSchedError
from ..base.program import script
from . import arguments

# A runner imports this file with the user's script, and starts sooner without what it cannot use.
if TYPE_CHECKING or not script.in_task_process():
    from . import notebook, sharing
    from .calls import submitting
    from .calls.iterator import ResultIterator
    from .calls.work import Work
    from .executor import PoolExecutor

if TYPE_CHECKING:
    import concurrent.futures

    from typing_extensions import Unpack

    from ..base.model.call_style import CallStyle
    from ..values.serialize import Shared
    from .calls.client import Client
    from .calls.futures import Callback, Future, TaskFuture
    from .calls.options import Keywords

T = TypeVar("T")


class BasePool:
    """Runs functions on every GPU of every host.

    Calls work from any coroutine or thread on any PE, and hold up only that one. docs/api.md lists
    their options. `chunksize=None` batches by itself; `ncores` caps the tasks running.
    """

    def __init__(self, client: Callable[[], Client], **defaults: Any) -> None:
        """`client` returns the pool's client, and `defaults` stand in for options not given."""
        self._defaults = {name: each for name, each in defaults.items() if each not in (None, ())}
        self._client = client
        if not script.in_task_process():
            self._submitter = submitting.TaskSubmitter()

    @arguments.with_multiprocessing_names
    def map(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> list[T]:
        """Return `[fn(item) for item in items]`."""
        work = self._work(fn, "item", options, chunksize=chunksize, ncores=ncores)
        return submitting.run_map(work, items)

    @arguments.with_multiprocessing_names
    def starmap(
        self,
        fn: Callable[..., T],
        items: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> list[T]:
        """Return `[fn(*item) for item in items]`."""
        work = self._work(fn, "star", options, chunksize=chunksize, ncores=ncores)
        return submitting.run_map(work, items)

    @arguments.with_multiprocessing_names
    def map_async(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        chunksize: int | None = None,
        ncores: int | Callback = -1,
        error_callback: Callback = None,
        *,
        callback: Callback = None,
        **options: Unpack[Keywords],
    ) -> Future[list[T]]:
        """Start a `map` and return its future. The items are copied now."""
        ncores, callback = arguments.ncores_and_callback(ncores, callback)
        arguments.check_callbacks(callback, error_callback)
        work = self._work(fn, "item", options, chunksize=chunksize, ncores=ncores)
        future = submitting.start_map(work, items)
        future._set_callbacks(callback, error_callback)
        return future

    @arguments.with_multiprocessing_names
    def starmap_async(
        self,
        fn: Callable[..., T],
        items: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        ncores: int | Callback = -1,
        error_callback: Callback = None,
        *,
        callback: Callback = None,
        **options: Unpack[Keywords],
    ) -> Future[list[T]]:
        """Start a `starmap` and return its future. The items are copied now."""
        ncores, callback = arguments.ncores_and_callback(ncores, callback)
        arguments.check_callbacks(callback, error_callback)
        work = self._work(fn, "star", options, chunksize=chunksize, ncores=ncores)
        future = submitting.start_map(work, items)
        future._set_callbacks(callback, error_callback)
        return future

    @arguments.with_multiprocessing_names
    def imap(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> ResultIterator[T]:
        """Yield the results in input order, reading `items` only a bounded way ahead."""
        work = self._work(fn, "item", options, chunksize=chunksize, ncores=ncores)
        return ResultIterator(work, items, ordered=True)

    @arguments.with_multiprocessing_names
    def imap_unordered(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> ResultIterator[T]:
        """Yield the results as they come, reading `items` only a bounded way ahead."""
        work = self._work(fn, "item", options, chunksize=chunksize, ncores=ncores)
        return ResultIterator(work, items, ordered=False)

    @arguments.with_multiprocessing_names
    def apply(
        self,
        fn: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        **options: Unpack[Keywords],
    ) -> T:
        """Return `fn(*args, **kwds)`."""
        item, work = arguments.call_item(args, kwds), self._work(fn, "apply", options)
        work.client.connection.waiter()  # Code that may not wait is refused before anything starts.
        future: TaskFuture[T] = self._submitter.submit(work, work.request_for(item[0]), item)
        return future._get_or_cancel()

    @arguments.with_multiprocessing_names
    def apply_async(
        self,
        fn: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        **options: Unpack[Keywords],
    ) -> TaskFuture[T]:
        """Start `fn(*args, **kwds)` and return its future."""
        item = arguments.call_item(args, kwds)
        arguments.check_callbacks(callback, error_callback)
        work = self._work(fn, "apply", options)
        future = self._submitter.submit(work, work.request_for(item[0]), item)
        future._set_callbacks(callback, error_callback)
        future._run_if_debugging()
        self._submitter.yield_to_loop(work)
        return future

    def executor(
        self, max_workers: int | None = None, **options: Unpack[Keywords]
    ) -> concurrent.futures.Executor:
        """Return this pool as a `concurrent.futures.Executor`, whose tasks get these options."""
        return PoolExecutor(self, max_workers, options)

    @property
    def size(self) -> int:
        """The number of workers, less those that are lost."""
        client = self._client()
        _ = client.welcome
        return client.workers.living

    def put(self, value: object) -> Shared:
        """Return a handle that arrives in tasks as the value, which each host then holds once.

        Each task gets its own copy, whose arrays take no memory until it writes to them. The value
        is freed when the handle is dropped.
        """
        client = self._client()
        return sharing.put(client, value)

    def status(self) -> dict[str, Any]:
        """Return what `charm-gpusched status --json` shows."""
        return self._client().status()

    def drain(self, gpu: str | int, graceful: bool = False) -> str:
        """Empty a GPU, or all of a host's, and keep it empty. `graceful` lets its tasks finish."""
        return self._client().control("drain", gpu, graceful)

    def resume(self, gpu: str | int) -> str:
        """Let a drained or quarantined GPU take tasks again."""
        return self._client().control("resume", gpu)

    def cancel(self, task_id: str) -> str:
        """End one task, running or queued, by its id or by words of its label."""
        return self._client().control("cancel", task_id)

    def __repr__(self) -> str:
        if script.in_task_process():
            return "<charm_gpusched pool>"
        client = self._running_client()
        status = self._status_if_running() if client and client.welcome.allocations else {}
        return f"<charm_gpusched pool: {notebook.with_slurm_jobs(self._summary(), status)}>"

    def _repr_html_(self) -> str:
        return notebook.pool_html(self._summary(), self._status_if_running())

    def __reduce__(self) -> str:
        raise TypeError("a Pool stays in the process that made it, and tasks cannot use it")

    def _work(
        self,
        fn: Any,
        style: CallStyle,
        options: Mapping[str, Any],
        is_shared: bool = False,
        **more: Any,
    ) -> Work:
        """Check a call's options and pickle its function. Every call begins here."""
        client, keywords = self._client(), {**self._defaults, **options, **more}
        if "initializer" in options and "initargs" not in options:
            keywords.pop("initargs", None)  # Those are for the pool's own initializer.
        return Work.of(client, fn, style, keywords, is_shared=is_shared)

    def _summary(self) -> str:
        if (client := self._running_client()) is None:
            return "not running"
        mode = ", under debug" if client.connection.is_debug else ""
        return notebook.describe_workers(client.workers.cluster) + mode

    def _status_if_running(self) -> dict[str, Any]:
        try:
            return client.status() if (client := self._running_client()) else {}
        except GpuSchedError:
            return {}

    def _running_client(self) -> Client | None:
        """Return the client if the pool is up, without starting the pool or waiting."""
        try:
            client = self._client()
            return client if client.is_connected and client.welcome else None
        except GpuSchedError:
            return None
