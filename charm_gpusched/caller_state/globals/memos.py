"""Tells which objects a pickler has met. A copy of its memo costs more than the pickling did."""

import contextlib
import gc
import io
import pickle
import pickletools
import sys
from collections.abc import Mapping, Set
from typing import Any

_BYTES_FOR_EACH = 4096
"""Listing the objects in so many bytes of a memo takes longer than looking for one."""

_sample = pickle.Pickler(io.BytesIO())
_sample.dump(__name__)
_IS_VISIBLE = __name__ in gc.get_referents(_sample)
"""True if the garbage collector can list a memo, as it cannot in Python 3.10 or 3.11.2."""


def all_met(pickler: pickle.Pickler) -> list[Any]:
    """Return the objects in a pickler's memo, maybe with the pickler's own attributes."""
    if _IS_VISIBLE:
        return gc.get_referents(pickler)
    return [each for _, each in pickler.memo.copy().values()]


def met_among(pickler: pickle.Pickler, objects: Mapping[int, object]) -> Set[int]:
    """Return the ids of those of the objects that a pickler has met."""
    if not objects:
        return set()
    if sys.getsizeof(pickler) < _BYTES_FOR_EACH * (len(objects) + 10):
        return objects.keys() & map(id, all_met(pickler))
    probe = _Probe()
    probe.memo = pickler.memo  # This copies the table in C, without making a Python object.
    return {key for key, each in objects.items() if probe.has_met(each)}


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
