"""Teaches Charm4py's own `charm.pool`, `charm.iwait` and `charm.waitQD` about this pool."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from charm4py import charm
from charm4py.pool import Pool as StockPool
from charm4py.threads import LocalFuture

from ..api import calls, mapping, options
from ..api.futures import Future, as_completed
from ..api.waiting import lending_resources
from . import runtime, services
from .node import Node


def install() -> None:
    services.install()
    replacements: dict[str, Any] = {"map": _map, "map_async": _map_async, "Task": _task}
    replacements |= {"submit": _submit, "submit_async": _submit_async}
    for name, replacement in replacements.items():
        setattr(StockPool, name, _by_scheduler(getattr(StockPool, name), replacement))
    charm.iwait = _iwait
    charm.waitQD = _wait_for_quiescence


def _by_scheduler(stock: Callable[..., Any], per_host: Any) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(self: object, *args: Any, scheduler: str | None = None, **keywords: Any) -> Any:
        if scheduler is None:
            return stock(self, *args, **keywords)
        return per_host(*args, scheduler=scheduler, **keywords)

    return method


def _map(
    func: Any, iterable: Iterable[Any], chunksize: int | None = None, ncores: int = -1, **given: Any
) -> list[Any]:
    given |= {"chunksize": chunksize, "ncores": ncores}
    return list(_start(func, iterable, given, blocking=True).get())


def _map_async(
    func: Any,
    iterable: Iterable[Any],
    chunksize: int | None = None,
    ncores: int = -1,
    multi_future: bool = False,
    **given: Any,
) -> Any:
    given |= {"chunksize": chunksize, "ncores": ncores}
    return _start(func, iterable, given, multi_future=multi_future)


def _submit(iterable: Iterable[Any], *args: Any, **given: Any) -> list[Any]:
    return _map(None, iterable, *args, **given)


def _submit_async(iterable: Iterable[Any], *args: Any, **given: Any) -> Any:
    return _map_async(None, iterable, *args, **given)


def submit() -> None:
    """Names a job whose items each bring their own function."""


def _start(
    func: Any,
    iterable: Iterable[Any],
    given: dict[str, Any],
    blocking: bool = False,
    multi_future: bool = False,
) -> Any:
    items = list(iterable)
    if func is None:
        work = calls.prepare(submit, "pair", given, [function for function, _ in items])
    else:
        work = calls.prepare(func, "item", given)
    if multi_future:
        return mapping.start_tasks(calls.client(), work, items)
    return mapping.start_map(calls.client(), work, items, blocking)


def _task(
    func: Any, args: Iterable[Any], ret: bool = False, awaitable: bool = False, **given: Any
) -> Future[Any] | None:
    client = calls.client()
    if ret or awaitable:
        return calls.apply_async(func, args, {}, given)
    if client.is_connected or runtime.in_coroutine():
        calls.apply_async(func, args, {}, given)
        return None
    # A plain entry method cannot wait for the pool to start, so a coroutine does that for it.
    options.check_keywords(given)
    copied = copy.deepcopy(args)

    def submit_once_started() -> None:
        calls.apply_async(func, copied, {}, given)
        client.note_busy(-1)

    client.note_busy(1)
    client.node.runtime.spawn(submit_once_started)
    return None


def _iwait(objs: Iterable[Any]) -> Iterator[Any]:
    """As Charm4py's, but the loop's body may use the pool, and the pool's futures may be waited."""
    waited = list(objs)
    ours = [obj for obj in waited if isinstance(obj, Future)]
    if len(ours) == len(waited):
        yield from as_completed(ours)
        return
    # Among Charm4py's futures and channels, each of ours is stood in for by one of those futures.
    stand_ins = {charm.Future(): future for future in ours}
    for stand_in, future in stand_ins.items():
        future._when_ended(lambda _, ended=stand_in: ended.send())  # type: ignore[misc]
    pending = 0
    for obj in [*(obj for obj in waited if not isinstance(obj, Future)), *stand_ins]:
        if obj.ready():
            yield stand_ins.get(obj, obj)
        else:
            obj.waitReady(LocalFuture())
            pending += 1
    for _ in range(pending):
        with lending_resources() if ours else contextlib.nullcontext():
            ready = runtime.next_ready()
        yield stand_ins.get(ready, ready)


def _wait_for_quiescence() -> None:
    """Detection alone would be right too, but it keeps every PE spinning while tasks run."""
    if Node.here and Node.here.is_awake:
        client = calls.client()
        client.fell_idle.wait_until(lambda: client.is_idle)
    type(charm).waitQD(charm)
