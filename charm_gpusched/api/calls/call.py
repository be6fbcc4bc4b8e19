"""One job, from the caller's side: it sends the items, and fetches and saves the results."""

import sys
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from ...base.model.attempts import Cause, Failure
from ...checkpoint.saving import Saver
from ...scheduler import messages as m
from ...scheduler.resources import Request
from ...values.blobs import Blob, BlobId, Buffer
from ...values.serialize import INLINE_BYTES, blobs_in
from ...worker import failures
from .client import JobMessage
from .items import ItemPacker, PackedItem, Packing, record_columns
from .on_report import ReportHandler
from .results import Arrived, FailedResult, ResultDecoder, Unpacked, size_of
from .stream import ResultStream
from .work import Work, handles_in

_SLICE_SECONDS = 0.005
MOST_BYTES_PACKED = 256 << 20
_NEVER_SENT = Failure(Cause.CANCELLED, "it was cancelled before it started")


class Call:
    """Tracks one job for its caller: a map, or a series of like `apply` calls.

    Items enter by `add` and `send`, and each one's result leaves once, through `results`. One
    thread at a time may `add`, and any thread may do the rest. A call holds only pickles, so one
    that stays open keeps none of the user's objects alive.
    """

    def __init__(
        self,
        work: Work,
        results: ResultStream,
        total: int | None = None,
        prefetch: bool = True,
        packing: Packing | None = None,
    ) -> None:
        self.client = client = work.client
        self.results = results
        self.added = self.bytes_received = 0
        self.read_ahead = 4 * (client.workers.planned + 1)
        """The number of unfinished tasks that keeps the job's runners busy."""
        self.is_closed = False
        """True once it takes no more items."""
        self.abort_failure: FailedResult | None = None
        self._unsent: OrderedDict[int, PackedItem] = OrderedDict()
        self._sent: dict[int, PackedItem] = {}
        self._bytes_packed = 0
        self._in_transit = 0
        """The number of deliveries that are being fetched or saved."""
        self._is_busy = self._is_all_sent = False
        self._starts_below: int | None = None
        self._handles = handles_in(work.pickled.packed, work.carried)
        function, self._parcels, checkpoint = packing or Packing.of(work)
        self._checkpoint = checkpoint
        spec = work.job_spec(function, total, prefetch, checkpoint)
        with client.lock:
            self.id = client.open_job(spec, self._receive)
            self._saver = Saver(checkpoint, client.writer, self.id) if checkpoint else None
            if work.options.on_report is not None:
                client.reports.watch(self.id, self._report_handler)
            is_quiet, may_go_unseen = work.options.return_exceptions, work.style == "apply"
            run_id = None if client.connection.is_in_process else client.welcome.run_id
            self.decoder = ResultDecoder(
                self.id, spec.function_name, is_quiet, may_go_unseen, run_id
            )

    @property
    def unsent(self) -> int:
        return len(self._unsent)

    @property
    def unfinished(self) -> int:
        """The number of tasks that were sent, and have no result yet."""
        return len(self._sent)

    @property
    def has_room(self) -> bool:
        """False while so many large items are pickled that the next should wait for the workers."""
        are_few = self.unsent + self.unfinished < 2 * self.client.workers.planned
        return not self.is_closed and (self._bytes_packed < MOST_BYTES_PACKED or are_few)

    def pack_each(self, work: Work, tasks: Iterable[tuple[Any, Request]]) -> Iterator[PackedItem]:
        """Return the source for `add`, which pickles each item when it is read."""
        return ItemPacker(work, self._parcels, self._checkpoint).pack_each(tasks, self.added)

    def add(self, source: Iterator[PackedItem], most: int = sys.maxsize) -> bool:
        """Take up to `most` items, for a few milliseconds. Return False if there are no more.

        After an exception, close or cancel the call, so that all its copies are freed.
        """
        room = max(MOST_BYTES_PACKED - self._bytes_packed, INLINE_BYTES)
        items, deadline = [], time.monotonic() + _SLICE_SECONDS
        try:
            for item in source:
                items.append(item)
                room -= item.size
                if len(items) >= most or room <= 0 or time.monotonic() > deadline:
                    return not self.is_closed
            return False
        finally:
            self.enqueue(items)

    def send(self, most: int = sys.maxsize) -> None:
        """Send up to `most` of the added items. This runs none of the user's code."""
        with self.client.lock:
            items = [self._unsent.popitem(last=False)[1] for _ in range(min(most, self.unsent))]
            if items:
                self._send(items)
                self._update()

    def send_within(self, seconds: float) -> None:
        """Send the added items within this time, together with those that follow."""
        with self.client.lock:
            if self.id not in self.client.gathering:
                self.client.gathering[self.id] = self.send
                self.client.connection.call_later(seconds, self._on_gathered)
            if not self._is_busy:
                self._update()

    def close(self) -> None:
        with self.client.lock:
            self.is_closed = True
            self._update()

    def cancel(self) -> None:
        """Cancel all tasks. This takes no lock, so a finalizer may call it."""
        if not self.results.is_over:
            self.client.connection.send(m.JobCancelled(self.id))

    def is_unsent(self, index: int) -> bool:
        return index in self._unsent

    def drop_if_unsent(self, index: int) -> bool:
        """Cancel a task that the scheduler has not heard of. Return False if it has."""
        with self.client.lock:
            if item := self._unsent.pop(index, None):
                self._release([item])
                self.results.put([index], [self.decoder.task_failed(index, _NEVER_SENT)], None)
                self._update()
            return item is not None

    def throttle(self, below: int | None) -> None:
        """Let only tasks below this index start, or with None all. Call this under the lock."""
        if below != self._starts_below and not self.results.is_over:
            self._starts_below = below
            self.client.connection.send(m.JobThrottled(self.id, below))

    # Items, on their way out.

    def _on_gathered(self) -> None:
        with self.client.lock:
            self.client.gathering.pop(self.id)()

    def enqueue(self, items: list[PackedItem]) -> None:
        """Add items that are pickled already."""
        if saver := self._saver:  # This raises if another run is working on one of the items.
            saver.claim({item.index: item.checkpoint_key for item in items if item.checkpoint_key})
        with self.client.lock:
            if self.is_closed:  # The job was aborted while they were being pickled.
                self._parcels.free(items)
                return
            self.added += len(items)
            restored = {}
            for item in items:
                if type(item.payload) is Unpacked:
                    restored[item.index] = item.payload
                    self.bytes_received += item.payload.size
                else:
                    self._unsent[item.index] = item
                    self._bytes_packed += item.size
            if restored:
                record = record_columns([item for item in items if item.restored], self._checkpoint)
                self.client.connection.send(m.TasksRestored(self.id, len(restored), record))
                self.results.put(list(restored), list(restored.values()), None)
                self._update()

    def _send(self, items: list[PackedItem]) -> None:
        send = self.client.connection.send
        self._sent.update({item.index: item for item in items})
        runs = groupby(items, lambda i: (i.request, i.priority, isinstance(i.payload, Exception)))
        for (request, priority, is_unpicklable), run in runs:
            alike: list[Any] = list(run)
            if is_unpicklable:
                for item in alike:
                    failure = replace(failures.from_exception(item.payload), trial=item.label)
                    record = record_columns([item], self._checkpoint)
                    send(m.TaskRejected(self.id, item.index, failure, record))
            else:
                indices, payloads = [i.index for i in alike], [i.payload for i in alike]
                sizes, labels = [i.size for i in alike], [i.label for i in alike]
                about = sizes, labels, priority, record_columns(alike, self._checkpoint)
                send(m.TasksSubmitted(self.id, request, indices, payloads, *about))

    def _release(self, items: Sequence[PackedItem]) -> None:
        self._bytes_packed -= sum(item.size for item in items)
        self._parcels.free(items)

    def _report_handler(self, index: int) -> ReportHandler | None:
        item = self._sent.get(index)
        return item.report_handler if item else None

    # Results, on their way back.

    def _receive(self, message: JobMessage) -> None:
        if isinstance(message, m.DeliverResults):
            self.read_ahead = max(message.read_ahead, 2 * self.client.workers.planned)
            self._fetch(message)
        elif isinstance(message, m.FailTask):
            self._release([self._sent.pop(message.task)])
            failed = self.decoder.task_failed(message.task, message.failure)
            self.results.put([message.task], [failed], message.failure.place)
        else:
            self._abort(message.failure)
        self._update()

    def _abort(self, failure: Failure) -> None:
        indices = list(self._sent)
        self._release([*self._sent.values(), *self._unsent.values()])
        self._sent.clear()
        self._unsent.clear()  # These get no result, like the items that were never read.
        self.is_closed = self._is_all_sent = True
        self.abort_failure = self.abort_failure or self.decoder.job_failed(failure, len(indices))
        self.results.put(indices, [self.abort_failure] * len(indices), failure.place)

    def _fetch(self, delivery: m.DeliverResults) -> None:
        """Get the large results from their workers. The items are kept in case a worker is lost."""
        items, values = list(map(self._sent.pop, delivery.indices)), list(delivery.values)
        self.bytes_received += size_of(values)
        self._in_transit += 1
        blobs = list(blobs_in(values))

        def on_fetched(contents: dict[BlobId, Buffer]) -> None:
            with self.client.lock:
                self.client.free(blobs)
                if len(contents) == len(blobs):
                    self._save(delivery, items, _with_contents(values, contents))
                else:
                    self._run_again(delivery, items)

        if blobs:
            self.client.connection.fetch(blobs, on_fetched)
        else:
            self._save(delivery, items, values)

    def _save(self, delivery: m.DeliverResults, items: list[PackedItem], values: list[Any]) -> None:
        """Pass the results on, but only once they are in the checkpoint, if there is one."""
        self._release(items)
        if delivery.wants_receipt:
            self.client.connection.send(m.ResultsReceived(self.id, delivery.indices))
        if self._saver:
            self._saver.save(delivery.indices, values, partial(self._pass_on, delivery, values))
        else:
            self._pass_on(delivery, values)

    def _run_again(self, delivery: m.DeliverResults, items: list[PackedItem]) -> None:
        if self.abort_failure:
            self._release(items)
            self._pass_on(delivery, [self.abort_failure] * len(items))
            return
        self._sent.update(zip(delivery.indices, items, strict=True))
        self.bytes_received -= size_of(list(delivery.values))
        self._in_transit -= 1
        self.client.connection.send(m.ResultsLost(self.id, delivery.indices))

    def _pass_on(self, delivery: m.DeliverResults, results: Sequence[Arrived]) -> None:
        with self.client.lock:
            self.results.put(delivery.indices, results, delivery.place)
            self._in_transit -= 1
            self._update()

    def _update(self) -> None:
        """Close and end the job when that is due, and tell the reader of the progress."""
        if self.results.is_over:
            return
        if self.is_closed and not self._unsent and not self._is_all_sent:
            self._is_all_sent = True
            self.client.connection.send(m.JobClosed(self.id))
        if self._is_all_sent and not self._sent and not self._in_transit:
            self._end()
        is_gathering = self._unsent and self.id in self.client.gathering
        was_busy, self._is_busy = (
            self._is_busy,
            bool(self._sent or self._in_transit or is_gathering),
        )
        change = self._is_busy - was_busy
        self.results.notify()  # First, so that the caller does not seem idle if this sends more.
        if change:
            self.client.count_busy(change)

    def _end(self) -> None:
        if self._saver:
            self._in_transit += 1
            self._saver.close(self._on_checkpoint_closed)
            return
        self.client.forget_job(self.id)
        self._parcels.free_all()
        self._handles, self._checkpoint = [], None
        self.results.end(self.abort_failure or FailedResult(f"job {self.id}", _NEVER_SENT))

    def _on_checkpoint_closed(self) -> None:
        with self.client.lock:
            self._saver = None
            self._in_transit -= 1
            self._update()


def _with_contents(value: Any, contents: dict[BlobId, Buffer]) -> Any:
    """Replace each blob in a result, or in a list of results, by its bytes."""
    if type(value) is list:
        return [_with_contents(part, contents) for part in value]
    return contents[value.id] if isinstance(value, Blob) else value
