"""The pool's calls."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from ..base.background import Background
from ..base.errors import GpuSchedError
from ..base.program import script
from . import arguments, default

# Every runner imports this file too, and starts sooner without what it may not use.
if TYPE_CHECKING or not script.in_task_process():
    from . import sharing
    from .adapters.executor import PoolExecutor
    from .calls import mapping, notebook
    from .calls.applying import Applier
    from .calls.futures import TaskFuture
    from .calls.iterator import ResultIterator
    from .calls.repeats import Repeats

if TYPE_CHECKING:
    import concurrent.futures

    from typing_extensions import Unpack

    from ..base.model.call_style import CallStyle
    from ..scheduler.resources import Request
    from ..values.serialize import Shared
    from .calls.applying import R, Recipients
    from .calls.call import Call
    from .calls.client import Client
    from .calls.futures import Callback, Future
    from .calls.options import Keywords
    from .calls.work import Work

T = TypeVar("T")


class BasePool:
    """Runs functions on every GPU of every host.

    Calls work from any coroutine or thread on any PE, and hold up only that one. docs/api.md lists
    their options. `chunksize=None` batches by itself; `ncores` caps the tasks running.
    """

    def __init__(self, client: Callable[[], Client], **defaults: Any) -> None:
        """`client` gives the same one each time; `defaults` stand in for options not given."""
        self._defaults = defaults
        self._client = client
        self._applier: Applier | None = None
        self._applying = threading.RLock()
        self._repeats: Repeats | None = None
        self._callbacks = Background("gpusched-callbacks")
        self._executors: weakref.WeakSet[PoolExecutor] = weakref.WeakSet()

    @arguments.with_multiprocessing_names
    def map(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> list[T]:
        """`[fn(item) for item in items]`."""
        work = self._work(fn, "item", options, chunksize=chunksize, ncores=ncores)
        return mapping.run_map(work, items)

    @arguments.with_multiprocessing_names
    def starmap(
        self,
        fn: Callable[..., T],
        items: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> list[T]:
        """`[fn(*item) for item in items]`."""
        work = self._work(fn, "star", options, chunksize=chunksize, ncores=ncores)
        return mapping.run_map(work, map(tuple, items))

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
        """`map` as a future. The items are copied now."""
        ncores, callback = arguments.ncores_and_callback(ncores, callback)
        arguments.check_callbacks(callback, error_callback)
        work = self._work(fn, "item", options, chunksize=chunksize, ncores=ncores)
        future = mapping.start_map(work, items)
        future._call_back(self._callbacks, callback, error_callback)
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
        """`starmap` as a future. The items are copied now."""
        ncores, callback = arguments.ncores_and_callback(ncores, callback)
        arguments.check_callbacks(callback, error_callback)
        work = self._work(fn, "star", options, chunksize=chunksize, ncores=ncores)
        future = mapping.start_map(work, map(tuple, items))
        future._call_back(self._callbacks, callback, error_callback)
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
        """The results in input order, reading `items` only a bounded way ahead."""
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
        """The results as they come, reading `items` only a bounded way ahead."""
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
        """`fn(*args, **kwds)`."""
        item = arguments.call_item(args, kwds)
        work = self._work(fn, "apply", options)
        work.client.connection.waiter()  # Code that may not wait is refused before anything starts.
        request = work.request_for(item[0])
        future: TaskFuture[T] | None = None
        try:
            with work.client.connection.uninterrupted:
                future = self._start_task(work, request, item)
        except KeyboardInterrupt:
            if future:
                future._send_cancel()
            raise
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
        """`fn(*args, **kwds)` as a future."""
        item = arguments.call_item(args, kwds)
        arguments.check_callbacks(callback, error_callback)
        work = self._work(fn, "apply", options)
        future = self._start_task(work, work.request_for(item[0]), item)
        future._call_back(self._callbacks, callback, error_callback)
        future._run_if_debugging()
        work.client.connection.yield_to_loop()
        return future

    def executor(
        self, max_workers: int | None = None, **options: Unpack[Keywords]
    ) -> concurrent.futures.Executor:
        """This pool as a `concurrent.futures.Executor`. Each of its tasks gets these options."""
        executor = PoolExecutor(self, max_workers, options)
        self._executors.add(executor)
        return executor

    @property
    def size(self) -> int:
        """The number of workers, less those that are lost."""
        client = self._client()
        return sum(device.pe not in client.lost_pes for device in client.welcome.cluster.devices)

    def put(self, value: object) -> Shared:
        """A handle that arrives in tasks as the value, which each host then holds once.

        Arrays arrive read-only. The memory is freed when the handle is dropped.
        """
        client = self._client()
        return sharing.put(client, value)

    def status(self) -> dict[str, Any]:
        """What `charm-gpusched status --json` shows."""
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
        return f"<charm_gpusched pool: {notebook.summary(self._running_client())}>"

    def _repr_html_(self) -> str:
        return notebook.pool_html(self._running_client())

    def __reduce__(self) -> str:
        return "pool"

    def _work(self, fn: Any, style: CallStyle, options: Mapping[str, Any], **more: Any) -> Work:
        client, keywords = self._client(), {**self._defaults, **options, **more}
        if "initializer" in options and "initargs" not in options:
            keywords.pop("initargs", None)  # Those are for the pool's own initializer.
        self._repeats = self._repeats or Repeats()
        return self._repeats.work(client, fn, style, keywords)

    def _start_task(self, work: Work, request: Request, item: object) -> TaskFuture[Any]:
        def new_future(call: Call) -> list[TaskFuture[Any]]:
            is_returned = work.options.return_exceptions
            return [TaskFuture(work.client, call.results, call.submitted, is_returned)]

        (future,) = self._apply(work, request, [item], new_future)
        future._show_in(notebook.bar_for(work, 1))
        return future

    def _apply(
        self, work: Work, request: Request, items: list[Any], recipients: Recipients[R]
    ) -> list[R]:
        with self._applying, work.client.connection.uninterrupted:
            self._applier = self._applier or Applier()
            return self._applier.apply(work, request, items, recipients)

    def _running_client(self) -> Client | None:
        """None unless the pool is up. It neither starts the pool nor waits."""
        try:
            client = default.latest if self._client is default.client else self._client()
            return client if client and client.is_connected and client.welcome else None
        except GpuSchedError:
            return None

    def _wait_for_callbacks(self) -> None:
        """Those of the calls that have ended."""
        self._callbacks.wait()

    def _empty_executors(self) -> None:
        """Before the pool closes: submit what they hold back. Not under `_applying`."""
        for executor in list(self._executors):
            executor._hand_over_all()


pool = BasePool(default.client)
