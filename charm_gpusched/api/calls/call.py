"""One job, from the caller's side: it packs and submits items, and fetches and saves results."""

import math
import pickle
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, Protocol, cast

from ...base.model.attempts import Place
from ...checkpoint.saving import Saver
from ...runs.trials.labels import NUMBERS
from ...scheduler import messages as m
from ...scheduler.resources import Request
from ...values.blobs import Blob, BlobId, Buffer
from ...values.serialize import Packed, blobs_in
from ...worker import failures
from ...worker.execution import Program
from .client import Outcome
from .items import Held, Item, ItemBatch, ItemPacker
from .on_report import Watcher
from .options import Options
from .results import Arrived, FailedResult, Results, Unpacked, size_of
from .work import Work

_SLICE_SECONDS = 0.005
_MOST_BYTES_OUT = 256 << 20
_SHORT_NUMBER_BYTES = 64


class Consumer(Protocol):
    """Where a call's results go. It is called under the client's lock, on any thread."""

    def on_results(
        self, indices: Sequence[int], results: Sequence[Arrived], place: Place | None
    ) -> None: ...

    def on_progress(self) -> None:
        """The call has fewer unfinished tasks, wants more, or is over."""


class Call:
    """One thread at a time may `pack` or `submit`. All else is safe from any."""

    def __init__(
        self,
        work: Work,
        consumer: Consumer,
        total: int | None = None,
        prefetch: bool = True,
        occurrences: dict[bytes, int] | None = None,
    ) -> None:
        self._client = client = work.client
        self.packed = self.submitted = 0
        self.read_ahead = 4 * (client.workers + 1)
        """How many unfinished tasks keep its runners busy."""
        self.bytes_back = 0
        self.is_closed = False
        """Whether it sends no more items."""
        self.is_over = False
        """Whether the consumer has had every result."""
        self.abort_failure: FailedResult | None = None
        self.options = work.options
        """Of the items that are packed next, whose `label` and `on_report` may be their own."""
        self._work = work  # Keeps its handles from pool.put alive.
        self._consumer = consumer
        checkpoint = work.open_checkpoint(occurrences)
        self._unsent = ItemBatch()
        self._is_closing = False
        self._out: dict[int, Held | None] = {}
        self._bytes_out = 0
        self._in_transit = 0
        """Batches of results that are being fetched or saved."""
        self._is_busy = False
        self._starts_below: int | None = None
        self._packer: ItemPacker | None = ItemPacker(work, checkpoint)
        if checkpoint and checkpoint.warning:
            client.say_once(checkpoint.warning)
        spec = work.job_spec(total, prefetch, checkpoint)
        self._program = cast(Program, spec.program)
        with client.lock:
            self.id = client.open_job(spec, self._receive)
            self._saver = Saver(checkpoint, client.writer, self.id) if checkpoint else None
            if work.options.on_report is not None:
                client.reports.watch(self.id, self._watcher_of)
            is_quiet, may_go_unseen = work.options.return_exceptions, work.style == "apply"
            run = None if client.connection.is_in_process else client.welcome.run_id
            self.results = Results(self.id, spec.function, is_quiet, may_go_unseen, run)

    @property
    def unfinished(self) -> int:
        return len(self._out)

    @property
    def has_room(self) -> bool:
        """Large items are packed as the workers get to them, not all at once."""
        is_few = len(self._out) + len(self._unsent.items) < 2 * self._client.workers
        return not self._is_closing and (self._bytes_out < _MOST_BYTES_OUT or is_few)

    def submit(
        self,
        source: Iterator[tuple[Any, Request]],
        most: int,
        lazily: bool = True,
        function: bytes | Packed | None = None,
    ) -> bool:
        """`pack`, and send at once."""
        try:
            return self.pack(source, most, lazily, function)
        finally:
            self.send(self.packed)

    def pack(
        self,
        source: Iterator[tuple[Any, Request]],
        most: int,
        lazily: bool = True,
        function: bytes | Packed | None = None,
    ) -> bool:
        """Take up to `most` items, for a few milliseconds at most. False when there are no more.

        With `function`, these items are for that one instead of the job's.
        """
        room = _MOST_BYTES_OUT - self._bytes_out if lazily else math.inf
        packer = self._packer
        if packer is None:
            return False
        packer.begin(self.options, function)
        takes_numbers, has_checkpoint = packer.takes_numbers, self._saver is not None
        batch, size, index, end = ItemBatch(), 0, self.packed, self.packed + most
        items, requests, labels = batch.items, batch.requests, batch.labels
        now, deadline = time.monotonic, time.monotonic() + _SLICE_SECONDS
        item: Item
        try:
            for value, request in source:
                if self.is_closed:  # Aborted while the source was waiting.
                    break
                if (
                    takes_numbers
                    and type(value) in NUMBERS
                    and len(number := pickle.dumps(value, 5)) <= _SHORT_NUMBER_BYTES
                ):
                    item = packer.with_folder(value, number, index) if has_checkpoint else number
                    label = value
                else:
                    item = packer.prepare(value, index)
                    label = packer.label(value, item)
                if type(item) is not bytes:
                    size += getattr(item, "size", 0)
                items.append(item)
                requests.append(request)
                labels.append(label)
                index += 1
                if index >= end or now() > deadline or size >= room:
                    return True
            return False
        finally:
            # An interrupt may have left an item in only some of the columns.
            self._queue(batch.take(index - self.packed), size, packer.keys)

    def send(self, most: int) -> None:
        """Of what is packed. That runs none of the user's code, so any thread may."""
        with self._client.lock:
            if self._unsent.items:
                self._send(self._unsent.take(most))
                self._close_if_all_is_sent()
                self._note_progress()

    def close(self) -> None:
        """No more items will be packed."""
        with self._client.lock:
            if not self._is_closing:
                self._is_closing = True
                self._close_if_all_is_sent()
                self._note_progress()

    def cancel(self) -> None:
        """It takes no lock, as a finalizer may call it."""
        if not self.is_over:
            self._client.connection.send(m.JobCancelled(self.id))

    def throttle(self, below: int | None) -> None:
        """Under the lock. Submitted tasks from this index on are to wait; with None, none are."""
        if below != self._starts_below and not self.is_over:
            self._starts_below = below
            self._client.connection.send(m.JobThrottled(self.id, below))

    # Items, on their way out.

    def _queue(self, batch: ItemBatch, size: int, keys: dict[int, str]) -> None:
        """If another run has one of the items, none of them is sent."""
        try:
            if saver := self._saver:
                saver.claim(keys)
        except BaseException:
            self._client.free(batch.payloads_to_free())
            raise
        with self._client.lock:
            self._unsent.extend(batch)
            self.packed += len(batch.items)
            self._bytes_out += size
            if self.is_closed:
                self._drop_unsent()

    def _watcher_of(self, index: int) -> Watcher | None:
        held = self._out.get(index)
        return held and held.watcher

    def _close_if_all_is_sent(self) -> None:
        if self._is_closing and not self._unsent.items and not self.is_closed:
            self.is_closed = True
            self._client.connection.send(m.JobClosed(self.id))

    def _drop_unsent(self) -> None:
        """After an abort they are left out, like the items that were never read."""
        self._client.free(self._unsent.payloads_to_free())
        self._unsent = ItemBatch()

    def _send(self, batch: ItemBatch) -> None:
        send, end = self._client.connection.send, 0
        kinds = map(type, batch.items)
        for (kind, request), group in groupby(zip(kinds, batch.requests, strict=True)):
            start, end = end, end + len(list(group))
            alike: list[Any] = batch.items[start:end]
            labels: list[Any] = batch.labels[start:end]
            indices = range(self.submitted, self.submitted + len(alike))
            self.submitted = indices.stop
            if kind is bytes:
                self._out.update(dict.fromkeys(indices))
                send(
                    m.TasksSubmitted(
                        self.id, request, indices, alike, list(map(len, alike)), labels
                    )
                )
            elif kind is Held:
                self._out.update(zip(indices, alike, strict=True))
                payloads, sizes = [held.payload for held in alike], [held.size for held in alike]
                send(m.TasksSubmitted(self.id, request, indices, payloads, sizes, labels))
            elif kind is Unpacked:
                send(m.TasksRestored(self.id, len(indices)))
                self._bytes_out -= size_of(alike)
                self.bytes_back += size_of(alike)
                self._consumer.on_results(indices, alike, None)
            else:
                self._out.update(dict.fromkeys(indices))
                for index, error, label in zip(indices, alike, labels, strict=True):
                    failure = replace(failures.from_exception(error), trial=label)
                    send(m.TaskRejected(self.id, index, failure))

    # Results, on their way back.

    def _receive(self, outcome: Outcome) -> None:
        if isinstance(outcome, m.DeliverResults):
            self.read_ahead = outcome.read_ahead
            self._on_delivery(outcome)
        elif isinstance(outcome, m.FailTask):
            self._release([outcome.task])
            failed = self.results.failed(outcome.task, outcome.failure)
            self._consumer.on_results([outcome.task], [failed], outcome.failure.place)
        else:
            indices = list(self._out)
            self._release(indices)
            self.is_closed = self._is_closing = True
            self._drop_unsent()
            self.abort_failure = self.abort_failure or self.results.aborted(
                outcome.failure, len(indices)
            )
            self._consumer.on_results(
                indices, [self.abort_failure] * len(indices), outcome.failure.place
            )
        self._note_progress()

    def _release(self, indices: Sequence[int]) -> None:
        self._free_items(list(map(self._out.pop, indices)))

    def _free_items(self, items: list[Held | None]) -> None:
        for held in filter(None, items):
            self._bytes_out -= held.size
            self._client.free(held.payload)

    def _on_delivery(self, delivery: m.DeliverResults) -> None:
        values: Sequence[Any] = delivery.values
        if set(map(type, values)) <= {bytes}:
            self._release(delivery.indices)
            self.bytes_back += sum(map(len, values))
            if self._saver:
                self._in_transit += 1
                self._pass_on(delivery, values)
            else:
                self._consumer.on_results(delivery.indices, values, delivery.place)
            return
        items = list(map(self._out.pop, delivery.indices))
        self.bytes_back += size_of(list(values))
        self._in_transit += 1
        blobs = list(blobs_in(list(values)))

        def on_fetched(contents: dict[BlobId, Buffer]) -> None:
            with self._client.lock:
                self._client.free(blobs)
                if len(contents) == len(blobs):
                    self._accept(delivery, items, [_with_contents(v, contents) for v in values])
                else:
                    self._run_again(delivery, items)

        self._client.connection.fetch(blobs, on_fetched) if blobs else on_fetched({})

    def _accept(
        self, delivery: m.DeliverResults, items: list[Held | None], results: list[Any]
    ) -> None:
        self._free_items(items)
        if delivery.wants_receipt:
            self._client.connection.send(m.ResultsReceived(self.id, delivery.indices))
        self._pass_on(delivery, results)

    def _pass_on(self, delivery: m.DeliverResults, results: Sequence[Any]) -> None:
        """The caller sees a result only once a kill cannot lose it."""
        if self._saver:
            self._saver.save(delivery.indices, results, partial(self._arrive, delivery, results))
        else:
            self._arrive(delivery, results)

    def _run_again(self, delivery: m.DeliverResults, items: list[Held | None]) -> None:
        """The worker that kept these results is lost, which is why the items were kept so long."""
        if self.abort_failure:
            self._free_items(items)
            self._arrive(delivery, [self.abort_failure] * len(items))
            return
        self._out.update(zip(delivery.indices, items, strict=True))
        self.bytes_back -= size_of(list(delivery.values))
        self._in_transit -= 1
        self._client.connection.send(m.ResultsLost(self.id, delivery.indices))

    def _arrive(self, delivery: m.DeliverResults, results: Sequence[Arrived]) -> None:
        with self._client.lock:
            self._in_transit -= 1
            self._consumer.on_results(delivery.indices, results, delivery.place)
            self._note_progress()

    def _note_progress(self) -> None:
        if self.is_over:
            return
        if self.is_closed and not self._out and not self._in_transit:
            if self._saver is None:
                self._end()
            else:
                self._in_transit += 1
                self._saver.close(self._on_checkpoint_closed)
        was_busy, self._is_busy = self._is_busy, bool(self._out or self._in_transit)
        change, consumer = self._is_busy - was_busy, self._consumer
        if self.is_over:
            del self._work, self._consumer  # They hold results, and handles from pool.put.
            self._packer, self.options = None, Options()
        consumer.on_progress()
        if change:
            self._client.count_busy(change)

    def _on_checkpoint_closed(self) -> None:
        with self._client.lock:
            self._saver = None
            self._in_transit -= 1
            self._note_progress()

    def _end(self) -> None:
        self.is_over = True
        self._client.forget_job(self.id)
        self._client.free([self._program.function, self._program.setup])


def _with_contents(value: Any, contents: dict[BlobId, Buffer]) -> Any:
    if type(value) is list:
        return [_with_contents(part, contents) for part in value]
    return contents[value.id] if isinstance(value, Blob) else value
