"""Globals that share an object travel together, and each is read only once for a call."""

import itertools
import types
import zlib

import numpy as np
import pytest

from charm_gpusched.caller_state.carrying import CallState, Carrier, pickle_alone
from charm_gpusched.caller_state.globals import memos
from charm_gpusched.caller_state.globals.groups import PickledValues, groups_of
from charm_gpusched.caller_state.globals.slots import Reference, Slot
from charm_gpusched.values.blobs import Blob, BlobId
from charm_gpusched.values.origins import Origin
from charm_gpusched.values.serialize import Shared

MAKERS = [list, dict, set, bytearray, types.SimpleNamespace, lambda: [[1]], lambda: np.zeros(3)]


@pytest.fixture(autouse=True, params=["as this Python can", "as Python 3.10 does"])
def listing(request, monkeypatch):
    if "3.10" in request.param:
        monkeypatch.setattr(memos, "_IS_VISIBLE", False)


def groups(**values):
    slots = {name: Slot(Origin("__main__"), name) for name in values}
    found = groups_of([Reference(slots[name], True, value) for name, value in values.items()])
    return sorted("".join(each.name.name for each in group.references) for group in found)


def vocabulary():
    return {f"word {number}": number for number in range(20_000)}


@pytest.mark.parametrize("make", MAKERS)
def test_a_large_pickle_is_asked_for_an_object_without_a_list_of_all(make, monkeypatch):
    inside = make()
    large = PickledValues([vocabulary() | {"inside": inside}])
    monkeypatch.delattr(memos, "all_met")
    objects = {id(each): each for each in (make(), inside, make())}
    assert memos.met_among(large.pickler, objects) == {id(inside)}


@pytest.mark.parametrize("make", MAKERS)
def test_a_large_global_goes_with_only_those_that_share_its_objects(make):
    shared = make()
    assert groups(a=vocabulary() | {"x": make()}, b=[shared], c=[shared]) == ["a", "bc"]
    assert groups(a=vocabulary() | {"x": shared}, b=[shared], c=[make()]) == ["ab", "c"]


def test_a_chain_of_aliases_makes_one_group():
    w, x, y, z = [], [], [], []
    assert groups(a=w, b=[w, x], c=[x, y], d=[y, z], e=[w, z], f=[x]) == ["abcdef"]


class Counted:
    picklings = 0

    def __reduce__(self):
        Counted.picklings += 1
        return int, ()


class Caller:
    """Takes snapshots as a pool does, and counts the work that large values cause."""

    is_in_process = False

    def __init__(self, monkeypatch):
        self.carrier, self.names, self.summed = Carrier(self, print), itertools.count(), 0
        monkeypatch.setattr(zlib, "crc32", self.crc32)

    def crc32(self, data, stock=zlib.crc32):
        self.summed += len(data)
        return stock(data)

    def share(self, parts):
        return Shared(Blob(BlobId(0, next(self.names)), sum(map(len, parts)), "a", "", 0))

    def call(self, function, item=None):
        """Return how often a `Counted` was pickled, and how many megabytes were summed."""
        Counted.picklings = self.summed = 0
        state = CallState(self.carrier, None)
        state.carry(alone := pickle_alone(function, True))
        state.link(function, alone, function, is_function=True)
        state.extend(alone := pickle_alone(item, True))
        state.link(item, alone, None)
        return Counted.picklings, round(self.summed / 1e6)


FIRST = SECOND = HOLDER = SMALL = None


def read_all():
    return SMALL, FIRST, read_others()


def read_others():
    return HOLDER, SECOND


def read_holder():
    return SMALL, HOLDER


@pytest.mark.parametrize("make", [lambda: {"data": np.random.rand(250_000)}, vocabulary])
@pytest.mark.parametrize("is_aliased", [False, True])
def test_unchanged_large_globals_are_read_once_whatever_changes_beside_them(
    monkeypatch, make, is_aliased
):
    first, second, small = make() | {"_": Counted()}, make() | {"_": Counted()}, [0]
    values = {"FIRST": first, "SECOND": second, "SMALL": small, "HOLDER": [is_aliased and first]}
    for name, value in values.items():
        monkeypatch.setitem(globals(), name, value)
    caller = Caller(monkeypatch)
    for call in [read_all], [read_holder], [read_holder, read_all], [read_all]:
        caller.call(*call)
    once = 2, 4 if "data" in first else 1
    for small[0] in 0, 1, 2:
        assert caller.call(read_all) == once
        assert caller.call(read_all, small) == once
        assert caller.call(read_holder, read_all) == once
        caller.call(read_holder)
    for second["rate"] in 1, 2:
        assert caller.call(read_all) == once
