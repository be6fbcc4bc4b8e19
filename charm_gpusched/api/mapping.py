"""`map` and `imap`: one call over many items."""

import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, repeat
from typing import Any

from ..core.errors import TaskCancelledError
from ..core.messages import Place
from ..core.resources import Request
from .call import Call, Sink
from .client import Client
from .futures import Future, TaskFuture
from .options import declaration
from .raising import Failed, with_results
from .waiting import Signal
from .work import Work

_SLICE = 2000
_MOST_RESULTS_HELD = 10_000
_MOST_BYTES_HELD = 1 << 30
"""How far an ordered `imap` runs ahead of one slow task."""


def with_requests(
    client: Client, work: Work, items: Iterable[Any]
) -> Iterator[tuple[Any, Request]]:
    """Each item with what it asks for. Raises where that can never be had."""
    options = work.options

    def request_for(item: Any) -> Request:
        request = options.request_for(*(item if work.style == "pair" else (work.function, item)))
        client.refuse_if_impossible(request)
        return request

    if work.style == "pair" or callable(options.resources or declaration(work.function)):
        return ((item, request_for(item)) for item in items)
    return zip(items, repeat(request_for(None)))


def _submit_all(
    client: Client, work: Work, items: Iterable[Any], sink: Sink, room: Signal | None
) -> Call:
    """With `room`, a signal of results, it waits as it goes; without, it packs everything now."""
    tasks = list(with_requests(client, work, items))
    checkpoint = work.open_checkpoint(client.checkpoints)
    call = Call(client, work, sink, checkpoint, len(tasks), caller_computes=room is None)
    source = iter(tasks)
    slices = chain([call.appetite], repeat(_SLICE))  # A small one first gets the GPUs going.
    try:
        while not call.is_closed and call.submit(source, next(slices), lazily=room is not None):
            client.node.breathe()
            if room:
                room.wait_until(lambda: call.has_room or call.is_closed)
    except BaseException:
        call.cancel()
        raise
    else:
        call.close()
    finally:
        client.node.flush()
    if call.abortion:
        rest = range(call.submitted, len(tasks))
        sink(rest, [call.abortion] * len(rest), None)
    return call


def start_map(
    client: Client, work: Work, items: Iterable[Any], blocking: bool
) -> Future[list[Any]]:
    results: dict[int, Any] = {}
    room = Signal(client.node)

    def sink(indices: Sequence[int], values: Sequence[Any], _: Place | None) -> None:
        results.update(zip(indices, values, strict=True))
        room.notify()

    call = _submit_all(client, work, items, sink, room if blocking else None)
    future: Future[list[Any]] = Future(client.node, call.cancel)
    return_exceptions = work.options.return_exceptions

    def settle() -> None:
        was_cancelled = call.abortion is not None and _is_cancellation(call.abortion)
        future._settle(_gathered(results, call.abortion, return_exceptions), was_cancelled)

    if call.is_over:
        settle()
    else:
        call.on_over = settle
    return future


def start_tasks(client: Client, work: Work, items: Sequence[Any]) -> list[TaskFuture[Any]]:
    """One call, with a future for each item."""
    futures: list[TaskFuture[Any]] = []
    early: list[tuple[int, Any, Place | None]] = []
    return_exceptions = work.options.return_exceptions

    def sink(indices: Sequence[int], values: Sequence[Any], place: Place | None) -> None:
        for index, value in zip(indices, values, strict=True):
            if futures:
                futures[index]._settle_task(value, place, return_exceptions)
            else:
                early.append((index, value, place))

    call = _submit_all(client, work, items, sink, None)
    futures += (
        TaskFuture(client.node, f"{call.id}.{i}", client.cancel_quietly) for i in range(len(items))
    )
    for index, value, place in early:
        sink([index], [value], place)
    return futures


def _is_cancellation(failed: Failed) -> bool:
    return isinstance(failed.error, TaskCancelledError)


def _gathered(results: dict[int, Any], abortion: Failed | None, return_exceptions: bool) -> Any:
    """The list of results, or the failure to raise instead."""
    ordered = [results[index] for index in range(len(results))]
    failures = [result for result in ordered if type(result) is Failed]
    # A job that cannot be loaded has no results to put failures among.
    fatal = abortion if abortion and not _is_cancellation(abortion) else None
    if not failures:
        return ordered
    if return_exceptions and not fatal:
        return [result.error if type(result) is Failed else result for result in ordered]
    first = fatal or min(failures, key=_is_cancellation)
    return Failed(with_results(first, dict(enumerate(ordered))))


class ResultIterator:
    """Reads its items as it is read. After a task's exception it can be read further.

    Dropping it, or `close()`, cancels the tasks that are still out.
    """

    def __init__(self, client: Client, work: Work, items: Iterable[Any], ordered: bool) -> None:
        self._node = node = client.node
        self._ordered = ordered
        self._return_exceptions = work.options.return_exceptions
        self._source = with_requests(client, work, items)
        self._source_error: Exception | None = None
        self._yielded = 0
        self._is_closed = False
        self._ended: OrderedDict[int, Any] = OrderedDict()
        self._changed = changed = Signal(node)
        ended = self._ended

        def sink(indices: Sequence[int], values: Sequence[Any], _: Place | None) -> None:
            ended.update(zip(indices, values, strict=True))
            changed.notify()

        total = len(items) if isinstance(items, Sized) else None
        self._call = Call(client, work, sink, work.open_checkpoint(client.checkpoints), total)
        weakref.finalize(self, node.loop.call_soon, self._call.cancel).atexit = False
        self._feed(self._call.appetite)

    def __iter__(self) -> "ResultIterator":
        return self

    def __next__(self) -> Any:
        call = self._call
        if self._is_closed:
            raise StopIteration
        if self._has_next():
            room = call.appetite - call.unfinished - len(self._ended)
            if 4 * room >= call.appetite or not call.unfinished:
                self._feed(room)
            self._node.breathe()
        while not self._has_next():
            if call.is_over:
                return self._finish()
            if room := self._room_while_waiting():
                self._feed(room)
            else:
                self._changed.wait_until(
                    lambda: self._has_next() or call.is_over or self._room_while_waiting()
                )
        result = self._ended.pop(self._yielded) if self._ordered else self._ended.popitem(False)[1]
        self._yielded += 1
        return self._report(result) if type(result) is Failed else result

    def close(self) -> None:
        self._is_closed = True
        self._call.cancel()
        self._node.flush()

    def _has_next(self) -> bool:
        return self._yielded in self._ended if self._ordered else bool(self._ended)

    def _room_while_waiting(self) -> int:
        call, held = self._call, len(self._ended)
        average = call.bytes_back / max(1, call.submitted - call.unfinished)
        if call.is_closed or held >= _MOST_RESULTS_HELD or held * average > _MOST_BYTES_HELD:
            return 0
        return max(0, call.appetite - call.unfinished) if call.has_room else 0

    def _feed(self, most: int) -> None:
        call = self._call
        if call.is_closed or most <= 0 or not call.has_room:
            return
        try:
            if not call.submit(self._source, most):
                call.close()
        except Exception as error:
            self._source_error = error  # Raised after the results of the items before it.
            call.close()
        self._node.breathe()

    def _report(self, failed: Failed) -> Any:
        if self._return_exceptions and (
            failed is not self._call.abortion or _is_cancellation(failed)
        ):
            return failed.error
        if failed is self._call.abortion:
            self._call.abortion = None
            if _is_cancellation(failed):  # The failure that caused it may be of a later item.
                later = [result for result in self._ended.values() if type(result) is Failed]
                failed = min([failed, *later], key=_is_cancellation)
        if isinstance(failed.error, StopIteration):  # It would end the caller's loop in silence.
            raise RuntimeError("a task raised StopIteration") from failed.error
        raise with_results(failed, self._ended)

    def _finish(self) -> Any:
        error, self._source_error = self._source_error, None
        if error:
            raise error
        abortion, self._call.abortion = self._call.abortion, None
        if abortion:  # Items were left unread, which must not look like their end.
            raise with_results(abortion, {})
        raise StopIteration
