from collections import Counter

from charm_gpusched.values.transfer.copy_tree import CopyTree


def test_the_owner_sends_one_copy_and_nobody_more_than_two_in_a_shallow_tree():
    tree, depths, served = CopyTree(), {None: 0}, Counter()
    for pe in range(1, 1024):
        source = tree.source_for(pe, True, ())
        depths[pe] = depths[source] + 1
        served[source] += 1
    assert served[None] == 1 and max(served.values()) == 2 and max(depths.values()) == 10


def test_a_pe_that_is_lost_or_cannot_pass_it_on_is_no_source():
    tree = CopyTree()
    assert tree.source_for(1, False, ()) is None
    assert tree.source_for(2, True, ()) is None
    assert tree.source_for(3, True, ()) == 2
    assert tree.source_for(4, True, {2}) == 3


def test_a_pe_that_asks_again_is_not_sent_to_those_below_it():
    tree = CopyTree()
    assert [tree.source_for(pe, True, ()) for pe in (1, 2, 3, 1)] == [None, 1, 1, None]
