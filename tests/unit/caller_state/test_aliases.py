"""Globals that share an object travel together, however large one of them is."""

import types

import numpy as np
import pytest

from charm_gpusched.caller_state.globals.groups import PickledValues, groups_of
from charm_gpusched.caller_state.globals.probing import lacks
from charm_gpusched.caller_state.globals.slots import Reference, Slot
from charm_gpusched.values.origins import Origin

MAKERS = [list, dict, set, bytearray, types.SimpleNamespace, lambda: [[1]], lambda: np.zeros(3)]


def groups(**values):
    slots = {name: Slot(Origin("__main__"), name) for name in values}
    found = groups_of([Reference(slots[name], True, value) for name, value in values.items()])
    return sorted("".join(each.name.name for each in group.references) for group in found)


def vocabulary():
    return {f"word {number}": number for number in range(20_000)}


@pytest.mark.parametrize("make", MAKERS)
def test_a_large_pickle_is_asked_for_an_object_without_a_list_of_all(make):
    inside = make()
    large = PickledValues([vocabulary() | {"inside": inside}])
    assert lacks(large.pickler, large.stream_size, [make(), make()])
    assert not lacks(large.pickler, large.stream_size, [make(), make(), inside])


def test_a_large_global_goes_with_only_those_that_share_its_objects():
    shared = []
    assert groups(a=vocabulary(), b=[shared], c=[shared]) == ["a", "bc"]
    assert groups(a=vocabulary() | {"x": shared}, b=[shared], c=[]) == ["ab", "c"]


def test_a_chain_of_aliases_makes_one_group():
    w, x, y, z = [], [], [], []
    assert groups(a=w, b=[w, x], c=[x, y], d=[y, z], e=[w, z], f=[x]) == ["abcdef"]
