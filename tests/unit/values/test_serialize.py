import errno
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
