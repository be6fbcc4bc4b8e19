"""Gets a call's results into its checkpoint, on a thread, so that no task waits for that."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..base.background import Background
from ..base.errors import CheckpointError
from ..base.notices import say
from ..base.text import printable
from ..values.serialize import pack, parts_of, unpack
from .changes.inputs import joint_trailer
from .store import Checkpoint


class _Unsaved(NamedTuple):
    """A batch of results that waits to be written."""

    indices: Sequence[int]
    results: Sequence[Any]
    then: Callable[[], None]


class Saver:
    """Saves one call's results. All that arrive during one write go into the next together."""

    def __init__(self, checkpoint: Checkpoint, writer: Background, job: int) -> None:
        self._checkpoint = checkpoint
        self._writer = writer
        self._job = job
        self._keys: dict[int, str] = {}
        self._unsaved: deque[_Unsaved] = deque()

    def claim(self, keys: dict[int, str]) -> None:
        """Claim items, given by index and key, before they are sent. This waits for the disk."""
        self._checkpoint.claim(list(keys.values()))
        self._keys.update(keys)

    def save(
        self, indices: Sequence[int], results: Sequence[Any], then: Callable[[], None]
    ) -> None:
        """Queue the results. Call `then` once a kill cannot lose them, or saving has failed."""
        self._unsaved.append(_Unsaved(indices, results, then))
        self._writer.submit(self._write)

    def close(self, then: Callable[[], None]) -> None:
        """Close the checkpoint after the writes that are queued, and call `then`."""

        def close() -> None:
            with self._errors_as_notices():
                self._checkpoint.close()
            then()

        self._writer.submit(close)

    def _write(self) -> None:
        if batches := [self._unsaved.popleft() for _ in range(len(self._unsaved))]:
            with self._errors_as_notices():
                self._checkpoint.save(self._records(batches))
            for batch in batches:
                batch.then()

    def _records(self, batches: list[_Unsaved]) -> Iterator[tuple[str, Any]]:
        for indices, results, _ in batches:
            for key, result in zip(map(self._keys.pop, indices), results, strict=True):
                value = _as_one_value(result) if type(result) is list else result
                if value is not None:
                    yield key, value

    @contextlib.contextmanager
    def _errors_as_notices(self) -> Iterator[None]:
        """Report errors and go on: a full disk must not cost the results that are still coming."""
        try:
            yield
        except CheckpointError as error:
            say(f"{error} This run goes on.")
        except Exception as error:
            say(
                printable(f"Results of job {self._job} are not saved: {error!r}. This run goes on.")
            )


def _as_one_value(by_rank: list[Any]) -> bytes | None:
    """Pack the results of a group's members as the one list that the caller gets."""
    try:
        return b"".join([*parts_of(pack(list(map(unpack, by_rank)))), joint_trailer(by_rank)])
    except Exception:
        return None  # It will fail the task when the caller unpacks it.
