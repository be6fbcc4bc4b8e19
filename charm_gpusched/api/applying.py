"""`apply_async`. Calls of one function with the same options join one job.

So the function is shipped once, short tasks are batched, and a thousand of them together get the
same share of the GPUs as one map.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.messages import Place
from ..store.checkpoint import Checkpoint
from .call import Call
from .client import Client
from .futures import TaskFuture
from .work import Work, fingerprint

_STREAMS_KEPT = 8


class _Stream:
    def __init__(self, client: Client, work: Work, checkpoint: Checkpoint | None) -> None:
        self.futures: dict[int, TaskFuture[Any]] = {}
        self._return_exceptions = work.options.return_exceptions
        # An open job keeps its function alive, which must not pin large or shared data.
        self._is_heavy = not all(
            isinstance(p, bytes | None) for p in (work.packed, work.packed_setup)
        )
        self.call = Call(client, work, self._sink, checkpoint)

    def _sink(self, indices: Sequence[int], values: Sequence[Any], place: Place | None) -> None:
        for index, value in zip(indices, values, strict=True):
            self.futures.pop(index)._settle_task(value, place, self._return_exceptions)
        if self._is_heavy and indices and not self.futures:
            self.call.close()


class Applier:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._streams: dict[object, _Stream] = {}
        self._occurrences: dict[object, dict[bytes, int]] = {}
        """How often each item has come, for checkpoints. It outlives the streams."""

    def apply(self, work: Work, args: tuple[Any, ...], kwds: Mapping[str, Any]) -> TaskFuture[Any]:
        client = self._client
        request = work.options.request_for(work.function, args)
        client.refuse_if_impossible(request)
        stream = self._stream_for(work)
        call, index = stream.call, stream.call.submitted
        future: TaskFuture[Any] = TaskFuture(
            client.node, f"{call.id}.{index}", client.cancel_quietly
        )
        stream.futures[index] = future
        call.submit(iter([((args, dict(kwds)), request)]), 1)
        client.node.breathe()
        return future

    def _stream_for(self, work: Work) -> _Stream:
        options = replace(work.options, resources=None, initializer=None, initargs=())
        key = fingerprint(work.packed), work.setup_key, repr(options)
        stream = self._streams.pop(key, None)
        if stream is None or stream.call.is_closed:
            occurrences = self._occurrences.setdefault(key, {}) if options.checkpoint else None
            checkpoint = work.open_checkpoint(self._client.checkpoints, occurrences)
            stream = _Stream(self._client, work, checkpoint)
        self._streams[key] = stream
        if len(self._streams) > _STREAMS_KEPT:
            self._streams.pop(next(iter(self._streams))).call.close()
        return stream


@functools.cache
def applier_of(client: Client) -> Applier:
    return Applier(client)
