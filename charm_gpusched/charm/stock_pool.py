"""Teaches `charm.pool`, `charm.iwait` and `charm.waitQD` about this pool."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from charm4py import charm
from charm4py.pool import Pool as StockPool
from charm4py.threads import LocalFuture

from ..api import default
from ..api.calls import options, submitting
from ..api.calls.futures import Future, as_completed
from ..api.calls.work import Work
from ..api.default import pool
from .internals import coroutines
from .pe import Pe


def extend_calls() -> None:
    replacements: dict[str, Any] = {"map": _map, "map_async": _map_async, "Task": _task}
    replacements |= {"submit": _submit, "submit_async": _submit_async}
    for name, replacement in replacements.items():
        setattr(StockPool, name, _by_scheduler(getattr(StockPool, name), replacement))


def extend_waits(pe: Pe) -> None:
    charm.iwait = functools.partial(_iwait, pe)
    charm.waitQD = functools.partial(_wait_for_quiescence, pe)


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
    work, items = _prepare(func, iterable, given | {"chunksize": chunksize, "ncores": ncores})
    return submitting.run_map(work, items)


def _map_async(
    func: Any,
    iterable: Iterable[Any],
    chunksize: int | None = None,
    ncores: int = -1,
    multi_future: bool = False,
    **given: Any,
) -> Any:
    work, items = _prepare(func, iterable, given | {"chunksize": chunksize, "ncores": ncores})
    return (submitting.start_tasks if multi_future else submitting.start_map)(work, items)


def _submit(iterable: Iterable[Any], *args: Any, **given: Any) -> list[Any]:
    return _map(None, iterable, *args, **given)


def _submit_async(iterable: Iterable[Any], *args: Any, **given: Any) -> Any:
    return _map_async(None, iterable, *args, **given)


def submit() -> None:
    """Names a job whose items each bring their own function."""


def _prepare(func: Any, iterable: Iterable[Any], given: dict[str, Any]) -> tuple[Work, list[Any]]:
    client, items = default.client(), list(iterable)
    if func is None:
        return Work.of(client, submit, "pair", given, [function for function, _ in items]), items
    return Work.of(client, func, "item", given), items


def _task(
    func: Any, args: Iterable[Any], ret: bool = False, awaitable: bool = False, **given: Any
) -> Future[Any] | None:
    client = default.client()
    if ret or awaitable:
        return pool.apply_async(func, args, **given)
    if client.is_connected or client.can_wait:
        pool.apply_async(func, args, **given)
        return None
    # A plain entry method cannot wait for the pool to start, so a coroutine does that for it.
    options.check_keywords(given)
    copied = copy.deepcopy(args)
    coroutines.spawn(lambda: pool.apply_async(func, copied, **given))
    return None


def _iwait(pe: Pe, objs: Iterable[Any]) -> Iterator[Any]:
    """As Charm4py's, but the loop's body may use the pool, and the pool's futures may be waited."""
    waited = list(objs)
    ours = [obj for obj in waited if isinstance(obj, Future)]
    if len(ours) == len(waited):
        yield from as_completed(ours)
        return
    # Among Charm4py's futures and channels, each of ours is stood in for by one of those futures.
    stand_ins = {charm.Future(): future for future in ours}
    for stand_in, future in stand_ins.items():
        future._when_ended(functools.partial(pe.runtime.call_on_main, stand_in.send))
    pending = 0
    for obj in [*(obj for obj in waited if not isinstance(obj, Future)), *stand_ins]:
        if obj.ready():
            yield stand_ins.get(obj, obj)
        else:
            obj.waitReady(LocalFuture())
            pending += 1
    for _ in range(pending):
        # A task lends its GPU for as long as a waiter is entered.
        with default.client().connection.waiter() if ours else contextlib.nullcontext():
            ready = coroutines.next_ready()
        yield stand_ins.get(ready, ready)


def _wait_for_quiescence(pe: Pe) -> None:
    """Detection alone would be right too, but it keeps every PE spinning while tasks run."""
    if pe.is_awake:
        default.client().wait_until_idle()
    type(charm).waitQD(charm)
