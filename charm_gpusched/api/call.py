"""One job, from the caller's side: packs and submits its items, and unpacks what comes back."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..chares.inline import InlineRunner
from ..chares.node import say
from ..chares.storage import Local
from ..core import messages as m
from ..core.errors import CheckpointError, SerializationError
from ..core.resources import Request
from ..runner import failures
from ..runner.blobs import Blob, BlobId, Buffer
from ..runner.serialize import Payload, pack, parts_of, unpack
from ..store.checkpoint import Checkpoint
from .client import Client
from .raising import Failed, Reporter
from .work import Work

_SLICE_SECONDS = 0.005
_MOST_BYTES_OUT = 256 << 20

Sink = Callable[[Sequence[int], Sequence[Any], m.Place | None], None]
"""Takes the indices of tasks that have ended, their results or `Failed`, and where they ran."""


class _Hold(NamedTuple):
    """What must stay alive while a task is out."""

    payload: Payload
    handles: object
    size: int
    key: str | None


class Call:
    def __init__(
        self,
        client: Client,
        work: Work,
        sink: Sink,
        checkpoint: Checkpoint | None,
        total: int | None = None,
        caller_computes: bool = True,
    ) -> None:
        self.id = client.new_job_id()
        self.submitted = 0
        self._workers = sum(len(host.devices) for host in client.welcome.cluster.hosts)
        self.appetite = 4 * (self._workers + 1)
        self.is_closed = False
        """Whether it takes no more items."""
        self.abortion: Failed | None = None
        self.on_over: Callable[[], None] = lambda: None
        self.bytes_out = self.bytes_back = 0
        self._client = client
        self._work = work  # Keeps its handles from pool.put alive.
        self._sink = sink
        self._checkpoint = checkpoint
        self._out: dict[int, _Hold | None] = {}
        self._arriving: set[int] = set()
        """Tasks that have ended well, but whose results are still being fetched."""
        self._is_busy = False
        self._reporter = Reporter(self.id, work)
        parent = InlineRunner.current()
        self._program = work.program(client.storage.parcel, parent.nesting + 1 if parent else 0)
        client.send(m.JobOpened(self.id, work.job_spec(self._program, total, caller_computes)))
        client.calls[self.id] = self

    @property
    def unfinished(self) -> int:
        return len(self._out)

    @property
    def is_over(self) -> bool:
        return self.is_closed and not self._out

    @property
    def has_room(self) -> bool:
        """Large items are packed as the workers get to them, not all at once."""
        return self.bytes_out < _MOST_BYTES_OUT or len(self._out) < 2 * self._workers

    def submit(self, items: Iterator[tuple[Any, Request]], most: int, lazily: bool = True) -> bool:
        """Take up to `most` items, for a few milliseconds at most. False when there are no more."""
        deadline = time.monotonic() + _SLICE_SECONDS
        runs: list[tuple[Request, list[int], list[Payload], list[int]]] = []
        restored: dict[int, Any] = {}
        try:
            for item, request in items:
                if self.is_closed:  # Aborted while the source was waiting.
                    break
                index = self.submitted
                self.submitted += 1
                if prepared := self._prepare(index, item, restored):
                    if not runs or (runs[-1][0] is not request and runs[-1][0] != request):
                        runs.append((request, [], [], []))
                    _, indices, payloads, sizes = runs[-1]
                    indices.append(index)
                    payloads.append(prepared[0])
                    sizes.append(prepared[1])
                most -= 1
                if (
                    most <= 0
                    or time.monotonic() > deadline
                    or (self.bytes_out and lazily and not self.has_room)
                ):
                    return True
            return False
        finally:
            for run in runs:
                self._client.send(m.Submitted(self.id, *run))
            if restored:
                self._client.send(m.Restored(self.id, len(restored)))
                self._sink(list(restored), list(restored.values()), None)
            self._note_progress()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._client.send(m.JobClosed(self.id))
            self._note_progress()

    def cancel(self) -> None:
        if not self.is_over:
            self._client.send(m.JobCancelled(self.id))

    def receive(self, outcome: m.Deliver | m.Fail | m.Abort) -> None:
        if isinstance(outcome, m.Deliver):
            self.appetite = outcome.appetite
            self._on_results(outcome)
        elif isinstance(outcome, m.Fail):
            failed = self._reporter.failed(outcome.task, outcome.failure)
            self._end([outcome.task], [failed], outcome.failure.place)
        else:
            self._on_abort(outcome.failure)

    def _prepare(
        self, index: int, item: Any, restored: dict[int, Any]
    ) -> tuple[Payload, int] | None:
        """The item's payload and size, unless the checkpoint answers it or it cannot travel."""
        try:
            packed = pack(item)
        except Exception as cause:
            error = SerializationError(
                f"item {index} ({type(item).__name__}) cannot be pickled: {cause}"
            )
            self._out[index] = None
            self._client.send(m.Rejected(self.id, index, failures.from_exception(error)))
            return None
        if self._checkpoint is None and isinstance(packed, bytes):
            self._out[index] = None
            return packed, len(packed)
        key = directory = None
        if self._checkpoint:
            key = self._checkpoint.key(item)
            directory = self._checkpoint.task_directory(key)
            if self._restore(index, self._checkpoint.load(key), restored):
                return None
        size = len(packed) if isinstance(packed, bytes) else packed.size
        payload = self._client.storage.parcel(packed, directory)
        self._out[index] = _Hold(payload, getattr(packed, "shared", None), size, key)
        self.bytes_out += size
        return payload, size

    def _restore(self, index: int, saved: bytes | None, restored: dict[int, Any]) -> bool:
        if saved is None:
            return False
        try:
            restored[index] = unpack(saved)
        except Exception as error:
            say(f"The saved result of item {index} cannot be loaded ({error!r}), so it runs again.")
            return False
        self.bytes_back += len(saved)
        return True

    def _on_results(self, delivery: m.Deliver) -> None:
        values: Sequence[Any] = delivery.values
        if self._checkpoint is None and (results := _unpack_plain(values)):
            self.bytes_back += sum(map(len, values))
            self._end(delivery.indices, results, delivery.place)
            return
        parts = (p for v in values if type(v) is not bytes for p in (v if type(v) is list else [v]))
        remote = [part for part in parts if isinstance(part, Blob)]
        self._arriving.update(delivery.indices if remote else ())

        def on_local(found: dict[BlobId, Local]) -> None:
            self._arriving.difference_update(delivery.indices if remote else ())
            records: list[tuple[str, Any]] = []
            results = [
                self._load(i, v, found, records)
                for i, v in zip(delivery.indices, values, strict=True)
            ]
            if records:
                self._with_checkpoint(lambda checkpoint: checkpoint.save(records))
            self._client.storage.free(remote)
            self._end(delivery.indices, results, delivery.place)

        self._client.storage.localize_all(remote, on_local, shared=False)

    def _load(
        self, index: int, value: Any, found: dict[BlobId, Local], records: list[tuple[str, Any]]
    ) -> Any:
        try:
            if isinstance(value, list):
                result = [unpack(self._bytes_of(part, found)) for part in value]
                data = b"".join(parts_of(pack(result))) if self._checkpoint else b""
            else:
                result = unpack(data := self._bytes_of(value, found))  # type: ignore[assignment]
        except Exception as cause:
            error = SerializationError(f"the result of item {index} cannot be unpickled: {cause}")
            error.__cause__ = cause
            return self._reporter.failed(index, failures.from_exception(error))
        if self._checkpoint and (hold := self._out[index]) and hold.key:
            records.append((hold.key, data))
        return result

    def _bytes_of(self, value: bytes | Blob, found: dict[BlobId, Local]) -> Buffer:
        local = value if isinstance(value, bytes) else found[value.id]
        data = local if isinstance(local, bytes) else local.view(writable=True)
        self.bytes_back += len(data)
        return data

    def _on_abort(self, failure: m.Failure) -> None:
        self.is_closed = True
        indices = [index for index in self._out if index not in self._arriving]
        self.abortion = self._reporter.aborted(failure, len(indices))
        self._end(indices, [self.abortion] * len(indices), failure.place)

    def _end(self, indices: Sequence[int], results: Sequence[Any], place: m.Place | None) -> None:
        for index in indices:
            if hold := self._out.pop(index):
                self.bytes_out -= hold.size
                self._client.storage.free(hold.payload)
        self._sink(indices, results, place)
        self._note_progress()

    def _note_progress(self) -> None:
        if self._is_busy != bool(self._out):
            self._is_busy = not self._is_busy
            self._client.note_busy(1 if self._is_busy else -1)
        if self.is_over and self.id in self._client.calls:
            del self._client.calls[self.id]
            self._client.storage.free([self._program.function, self._program.setup])
            self._with_checkpoint(Checkpoint.close)
            self.on_over()
            del self._work, self.on_over  # They hold results, and handles from pool.put.

    def _with_checkpoint(self, action: Callable[[Checkpoint], None]) -> None:
        """A full disk must not cost the results that are still coming."""
        try:
            if self._checkpoint:
                action(self._checkpoint)
        except CheckpointError as error:
            say(f"{error} This run goes on.")


def _unpack_plain(values: Sequence[Any]) -> list[Any] | None:
    """The quick way for a batch of small results. None if any of them needs the long one."""
    try:
        return list(map(unpack, values)) if set(map(type, values)) == {bytes} else None
    except Exception:
        return None
