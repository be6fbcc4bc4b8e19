"""Adds `scheduler="per_host"` to `charm.pool`, and lets Charm4py's waits cover this pool."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from charm4py import charm

from ..api import default
from ..api.calls import options, submitting
from ..api.calls.futures import Future, as_completed
from ..api.calls.items import is_in_memory
from ..api.calls.work import Work
from ..api.default import pool
from .internals import coroutines, hooks
from .pe import Pe


def extend_calls() -> None:
    replacements: dict[str, Any] = {"map": _map, "map_async": _map_async, "Task": _task}
    # These two take pairs of a function and its argument, and so no function of their own.
    replacements["submit"] = functools.partial(_map, None)
    replacements["submit_async"] = functools.partial(_map_async, None)
    for name, replacement in replacements.items():
        hooks.wrap_stock_pool(name, functools.partial(_choose_scheduler, replacement))


def extend_waits(pe: Pe) -> None:
    charm.iwait = functools.partial(_iwait, pe)
    hooks.wrap("waitQD", functools.partial(_wait_for_quiescence, pe))


def _choose_scheduler(ours: Any, stock: Any, stock_pool: object, *args: Any, **given: Any) -> Any:
    if given.get("scheduler") is not None:
        return ours(*args, **given)
    given.pop("scheduler", None)
    return stock(stock_pool, *args, **given)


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


def submit() -> None:
    """Name a job whose items each bring their own function. Checkpoints store this name."""


def _prepare(
    func: Any, iterable: Iterable[Any], given: dict[str, Any]
) -> tuple[Work, Iterable[Any]]:
    if func is not None:
        return Work.of(default.client(), func, "item", given), iterable
    known = pairs = iterable
    if not is_in_memory(iterable):  # Each of its pairs must be pickled before the next is drawn.
        known = list(islice(rest := iter(iterable), 1))
        pairs = chain(known, rest)
    return Work.of(default.client(), submit, "pair", given, [each for each, _ in known]), pairs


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
    """Replace `charm.iwait`, so that it takes the pool's futures and its loop may use the pool."""
    waited = list(objs)
    ours = [obj for obj in waited if isinstance(obj, Future)]
    if len(ours) == len(waited):
        yield from as_completed(ours)
        return
    # To wait for both kinds at once, a future of Charm4py's stands in for each of ours.
    stand_ins = {charm.Future(): future for future in ours}
    for stand_in, future in stand_ins.items():
        future._when_ended(functools.partial(pe.runtime.call_on_main, stand_in.send))
    pending = 0
    for obj in [*(obj for obj in waited if not isinstance(obj, Future)), *stand_ins]:
        if obj.ready():
            yield stand_ins.get(obj, obj)
        else:
            coroutines.notify_when_ready(obj)
            pending += 1
    for _ in range(pending):
        # A task lends its GPU for as long as a waiter is entered.
        with default.client().connection.waiter() if ours else contextlib.nullcontext():
            ready = coroutines.next_ready()
        yield stand_ins.get(ready, ready)


def _wait_for_quiescence(pe: Pe, stock_wait: Callable[[], None]) -> None:
    """Wait for the pool first, as detection alone would keep every PE spinning while tasks run."""
    if pe.is_awake:
        default.client().wait_until_idle()
    stock_wait()
