"""The pool's calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from ..core.errors import ConfigError
from ..runner import script
from . import default

# Every runner imports this file too, and starts sooner without what it may not use.
if TYPE_CHECKING or not script.in_task_process():
    from . import mapping, sharing
    from .applying import Applier
    from .iterator import ResultIterator
    from .work import Work

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ..runner.execution import CallStyle
    from ..runner.serialize import Shared
    from .client import Client
    from .futures import Future, TaskFuture
    from .options import Keywords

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

    def map_async(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> Future[list[T]]:
        """`map` as a future. The items are copied now."""
        work = self._work(fn, "item", options, chunksize=chunksize, ncores=ncores)
        return mapping.start_map(work, items)

    def imap(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> Iterator[T]:
        """The results in input order, reading `items` only a bounded way ahead."""
        work = self._work(fn, "item", options, chunksize=chunksize, ncores=ncores)
        return ResultIterator(work, items, ordered=True)

    def imap_unordered(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> Iterator[T]:
        """The results as they come, reading `items` only a bounded way ahead."""
        work = self._work(fn, "item", options, chunksize=chunksize, ncores=ncores)
        return ResultIterator(work, items, ordered=False)

    def apply_async(
        self,
        fn: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        **options: Unpack[Keywords],
    ) -> TaskFuture[T]:
        """`fn(*args, **kwds)` as a future."""
        if isinstance(args, str | bytes | Mapping) or not isinstance(args, Iterable):
            raise ConfigError("args must be a tuple. For one argument write args=(value,).")
        work, args = self._work(fn, "apply", options), tuple(args)
        request = work.request_for(args)
        with self._applying:
            self._applier = self._applier or Applier()
            future = self._applier.apply(work, request, (args, dict(kwds or {})))
        work.client.connection.yield_to_loop()
        return future

    @property
    def size(self) -> int:
        """The number of workers."""
        return len(self._client().welcome.cluster.devices)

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
        """End one task, running or queued."""
        return self._client().control("cancel", task_id)

    def __reduce__(self) -> str:
        return "pool"

    def _work(self, fn: Any, style: CallStyle, options: Mapping[str, Any], **more: Any) -> Work:
        client = self._client()
        return Work.of(client, fn, style, {**self._defaults_for(options), **options, **more})

    def _defaults_for(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A call's own initializer does not get the arguments of the pool's."""
        dropped = "initargs" if "initializer" in options else None
        return {name: value for name, value in self._defaults.items() if name != dropped}

    def _close_jobs(self) -> None:
        with self._applying:
            if self._applier:
                self._applier.close()


pool = BasePool(default.client)
