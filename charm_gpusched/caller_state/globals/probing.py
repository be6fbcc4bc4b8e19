"""Tells whether a pickle holds certain objects, without listing the millions that it may hold."""

import contextlib
import io
import pickle
import pickletools
from collections.abc import Collection
from typing import Any

_BYTES_FOR_EACH = 4096
"""Listing the objects in so many bytes of a pickle takes longer than looking for one."""


def lacks(pickler: pickle.Pickler, size: int, objects: Collection[object]) -> bool:
    """Return True if a pickler that has written `size` bytes has surely met none of the objects.

    For a small pickle it returns False at once, as a list of its objects then tells sooner.
    """
    if size < _BYTES_FOR_EACH * (len(objects) + 10):
        return False
    probe = _Probe()
    probe.memo = pickler.memo  # This copies the table in C, without making a Python object.
    return not any(map(probe.has_met, objects))


class _NotMetError(Exception):
    """The pickler has begun on an object's content, which it would not do for one that it knows."""


class _Probe(pickle.Pickler):
    def __init__(self) -> None:
        self._output = io.BytesIO()
        super().__init__(self._output, 5)

    def has_met(self, value: object) -> bool:
        """Return True if pickling the value writes a mere reference into the memo."""
        self._value, start = value, self._output.tell()
        with contextlib.suppress(_NotMetError):
            self.dump(value)
            self._output.seek(start)
            operations = pickletools.genops(self._output.read())
            return any(each.name.endswith("GET") for each, _, _ in operations)
        return False

    def persistent_id(self, value: object) -> None:
        if value is not self._value:
            raise _NotMetError

    def reducer_override(self, _: object) -> Any:
        raise _NotMetError
