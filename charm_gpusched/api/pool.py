"""The pool. Every runner imports this file too, and is spared the machinery behind it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from ..runner import script

if TYPE_CHECKING or not script.in_task_process():
    from . import calls
else:
    calls = script.OnlyInPes("The pool")

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ..runner.serialize import Shared
    from .futures import Future, TaskFuture
    from .options import Keywords

T = TypeVar("T")


class Pool:
    """Runs functions on every GPU of every host.

    Calls work from any coroutine on any PE, and suspend only that coroutine. All take the options
    that docs/api.md lists. `chunksize=None` batches by itself; `ncores` caps the tasks running.
    """

    def map(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> list[T]:
        """`[fn(item) for item in items]`."""
        return calls.map_async(fn, items, "item", _all(options, chunksize, ncores), True).get()

    def starmap(
        self,
        fn: Callable[..., T],
        items: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> list[T]:
        """`[fn(*item) for item in items]`."""
        return calls.map_async(fn, items, "star", _all(options, chunksize, ncores), True).get()

    def map_async(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> Future[list[T]]:
        """`map` as a future. The items are copied now."""
        return calls.map_async(fn, items, "item", _all(options, chunksize, ncores), False)

    def imap(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> Iterator[T]:
        """The results in input order, reading `items` only a bounded way ahead."""
        return calls.imap(fn, items, _all(options, chunksize, ncores), ordered=True)

    def imap_unordered(
        self,
        fn: Callable[[Any], T],
        items: Iterable[Any],
        chunksize: int | None = None,
        ncores: int = -1,
        **options: Unpack[Keywords],
    ) -> Iterator[T]:
        """The results as they come, reading `items` only a bounded way ahead."""
        return calls.imap(fn, items, _all(options, chunksize, ncores), ordered=False)

    def apply_async(
        self,
        fn: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        **options: Unpack[Keywords],
    ) -> TaskFuture[T]:
        """`fn(*args, **kwds)` as a future."""
        return calls.apply_async(fn, args, kwds or {}, options)

    @property
    def size(self) -> int:
        """The number of workers."""
        return len(calls.connected().welcome.cluster.devices)

    def put(self, value: object) -> Shared:
        """A handle that arrives in tasks as the value, which each host then holds once.

        Arrays arrive read-only. The memory is freed when the handle is dropped.
        """
        return calls.put(calls.connected(), value)

    def status(self) -> dict[str, Any]:
        """What `charm-gpusched status --json` shows."""
        return calls.connected().status()

    def drain(self, gpu: str | int, graceful: bool = False) -> str:
        """Empty a GPU, or all of a host's, and keep it empty. `graceful` lets its tasks finish."""
        return calls.connected().control("drain", gpu, graceful)

    def resume(self, gpu: str | int) -> str:
        """Let a drained or quarantined GPU take tasks again."""
        return calls.connected().control("resume", gpu)

    def cancel(self, task_id: str) -> str:
        """End one task, running or queued."""
        return calls.connected().control("cancel", task_id)

    def __reduce__(self) -> str:
        return "pool"


pool = Pool()


def _all(options: Mapping[str, Any], chunksize: int | None, ncores: int) -> dict[str, Any]:
    return {**options, "chunksize": chunksize, "ncores": ncores}
