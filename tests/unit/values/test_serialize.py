import collections
import datetime
import errno
import fractions
import logging
import os

import numpy as np
import pytest

from charm_gpusched import SerializationError
from charm_gpusched.values import blobs
from charm_gpusched.values.serialize import pack, parts_of, unpack


def round_trip(value, **options):
    return unpack(b"".join(parts_of(pack(value, **options))))


class FileTrouble(OSError):
    def __init__(self, path):
        super().__init__(errno.ENOENT, "gone", path)


class KeywordOnly(Exception):
    __slots__ = ("code",)

    def __init__(self, *, code):
        super().__init__()
        self.code = code


def test_exceptions_with_constructors_of_their_own():
    trouble = round_trip(FileTrouble("/x"))
    assert (type(trouble), trouble.errno, trouble.filename) == (FileTrouble, errno.ENOENT, "/x")
    assert round_trip(KeywordOnly(code=4)).code == 4
    assert round_trip(SystemExit(3)).code == 3


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        (np.ndarray, [2, "u1", bytearray(b"ab")]),
        (collections.Counter, ["aab"]),
        (collections.defaultdict, [int, {"a": 1}]),
        (collections.deque, ["ab"]),
        (datetime.date, [2020, 1, 2]),
        (fractions.Fraction, [1, 2]),
    ],
)
def test_a_subclass_keeps_the_attributes_that_its_base_would_not_pickle(base, arguments):
    class Measured(base):
        unit = "m"

    value = Measured(*arguments)
    value.unit, value.whole = "km", value
    copy = round_trip(value, to_cpu=True)
    assert np.all(copy == value) and copy is not value
    assert type(copy) is Measured and copy.unit == "km" and copy.whole is copy


def test_a_subclass_that_chooses_its_pickle_or_is_looked_up_gets_no_attributes(monkeypatch):
    class Choosy(collections.Counter):
        def __reduce__(self):
            return type(self), ()

    class OwnLogger(logging.Logger):
        pass

    choosy = Choosy()
    choosy.cache = 1
    assert not vars(round_trip(choosy))
    monkeypatch.setitem(logging.root.manager.loggerDict, "own", logger := OwnLogger("own"))
    logger.addHandler(logging.StreamHandler())  # Its lock cannot be pickled.
    assert round_trip(logger) is logger


def test_a_large_array_is_neither_copied_when_packed_nor_when_unpacked():
    array = np.arange(100_000).astype("datetime64[s]")
    packed = pack({"times": array})
    assert np.shares_memory(np.frombuffer(packed.parts[-1], "u1"), array)
    file = blobs.file_holding(packed.parts)
    view = blobs.map_file(file, packed.size, writable=False)
    os.close(file)
    times = unpack(view)["times"]
    assert np.shares_memory(times, np.frombuffer(view, "u1")) and times.flags.aligned
    del view
    assert np.array_equal(times, array) and not times.flags.writeable


def test_what_is_beyond_the_limit_is_refused_before_it_is_copied():
    with pytest.raises(SerializationError, match="the limit for one value is 64GiB"):
        pack(np.broadcast_to(0.0, 2**34))
