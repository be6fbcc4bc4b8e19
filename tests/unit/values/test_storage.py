"""Blobs between PEs that are objects in this process, whose messages a test delivers."""

import os
import resource
from types import SimpleNamespace

import pytest

from charm_gpusched.values import blobs
from charm_gpusched.values.huge_pages import HUGE_PAGE
from charm_gpusched.values.transfer.through_charm import AskPiece
from support.storages import Storages, content

DATA = os.urandom(6 * 2**20 + 5)  # Several pieces.


@pytest.fixture
def network():
    """PEs 0 and 1 on one host, and 2 to 4 on another. Only Charm++ joins them."""
    with Storages([2, 3], address=None) as storages:
        yield storages


def test_the_same_host_maps_it_without_a_message(network):
    blob = network.pes[0].keep([DATA[:5], DATA[5:]])
    assert content(network.ask(1, blob)) == DATA and not network.routers[1]._outgoing


@pytest.mark.parametrize("newest_first", [False, True])
def test_another_host_gets_one_copy_that_goes_with_the_original(network, newest_first):
    blob = network.pes[0].keep([DATA])
    asked = [network.ask(pe, blob) for pe in (3, 4, 3)]
    network.deliver(newest_first=newest_first)
    assert list(map(content, asked)) == [DATA] * 3
    assert len({copy.inode for (copy,) in asked} - {blob.inode}) == 1
    network.free(blob)
    network.deliver()
    assert not network.holders()


@pytest.mark.parametrize("batches_before", range(20))
def test_the_agent_may_be_lost_at_any_moment(network, batches_before):
    blob = network.pes[0].keep([DATA])
    asked = [network.ask(pe, blob) for pe in (3, 4)]
    network.deliver(batches_before)
    network.lose(2)
    network.deliver()
    assert list(map(content, asked)) == [DATA] * 2
    network.free(blob)
    network.deliver()
    assert network.holders() in ([], [2])


def test_nobody_waits_for_a_lost_owner(network):
    blob = network.pes[3].keep([DATA])
    early = network.ask(0, blob)
    network.deliver(3)
    network.lose(3)
    assert early == network.ask(0, blob) == [b""] and network.holders() == [3]


@pytest.mark.parametrize("batches_before", range(8))
def test_freeing_at_any_moment_gives_all_or_nothing_and_leaks_nothing(network, batches_before):
    blob, seen = network.pes[0].keep([DATA]), []

    def read(local):
        try:
            seen.append(content([local]))
        except FileNotFoundError:
            seen.append(b"")

    network.pes[3].localize(blob, read)
    network.deliver(batches_before)
    network.free(blob)
    network.deliver()
    assert seen in ([DATA], [b""]) and not network.holders()


def test_without_memory_files_it_travels_as_bytes(network, monkeypatch):
    monkeypatch.setattr(blobs, "file_holding", lambda _: None)
    blob = network.pes[0].keep([DATA])
    asked = [network.ask(pe, blob) for pe in (1, 3)]
    network.deliver()
    assert asked == [[DATA], [DATA]]
    network.free(blob)
    network.deliver()
    assert not network.holders()


def test_a_memory_file_that_cannot_grow_goes_on_in_plain_memory(network, monkeypatch):
    blob, write_all = network.pes[0].keep([DATA]), blobs.write_all

    def write_until_full(descriptor, data):
        is_full = os.lseek(descriptor, 0, os.SEEK_CUR)
        write_all(descriptor, data[:1000] if is_full else data)
        if is_full:
            raise OSError("no space")

    monkeypatch.setattr(blobs, "write_all", write_until_full)
    answers = network.ask(2, blob)
    network.deliver()
    assert answers == [DATA]


def test_two_jobs_never_give_a_blob_the_same_id(network):
    with Storages([1]) as other:
        assert network.pes[0].keep([b"x"]).id != other.pes[0].keep([b"x"]).id


def test_messages_are_handled_in_the_order_of_their_sending(network):
    seen = []
    network.routers[1].on({AskPiece: lambda ask: seen.append(ask.offset)})
    for number in range(5):
        network.routers[0].send(1, AskPiece(None, number))
        network.loops[0].turn(0)
    network.deliver(newest_first=True)
    assert seen == [0, 1, 2, 3, 4]


def test_a_modest_private_value_takes_no_mapping(network):
    blob = network.pes[0].keep([DATA[:66_000]])
    assert type(blob.view(writable=True).obj) is bytearray
    assert type(blob.view(writable=False).obj) is not bytearray


def test_beyond_the_budget_of_mappings_a_blob_is_copied(network, monkeypatch):
    blob = network.pes[0].keep([DATA])
    monkeypatch.setattr(blobs, "_MOST_MAPPINGS", len(blobs._mapped) + 1)
    views = [blob.view(writable=True) for _ in range(2)]
    assert [type(view.obj) is bytearray for view in views] == [False, True] and views == [DATA] * 2


@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_neither_huge_pages_nor_a_write_to_a_view_change_what_others_read(network, extra):
    data = DATA[: 2 * HUGE_PAGE + extra]
    blob = network.pes[0].keep([data[:100], data[100:]])
    blob.view(writable=True)[:3] = b"own"
    network.pes[0].read(blob)[3:6] = b"own"
    asked = [network.ask(pe, blob) for pe in (1, 3)]
    network.deliver()
    assert list(map(content, asked)) == [data] * 2


def test_a_pe_without_a_free_descriptor_reads_its_own_blob(network):
    blob, limits = network.pes[0].keep([DATA]), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        view = network.pes[0].read(blob)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert view == DATA


def test_memory_files_need_no_function_that_glibc_2_17_lacks(network, monkeypatch):
    names = "mmap", "munmap", "syscall"
    old_libc = SimpleNamespace(**{name: getattr(blobs._libc, name) for name in names})
    monkeypatch.setattr(blobs, "_libc", old_libc)
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert network.pes[0].keep([DATA]).view(writable=False) == DATA
    with open(blobs.new_file()) as file:
        assert not os.get_inheritable(file.fileno())


@pytest.mark.parametrize(("pe", "holders"), [(1, [0, 1]), (3, [0, 3])])
def test_an_item_for_one_worker_passes_its_agent_by_and_is_not_copied_on_its_host(
    network, pe, holders
):
    blob = network.pes[0].keep([DATA])
    answers = network.ask(pe, blob._replace(path=None), for_whole_host=False)
    network.deliver()
    assert content(answers) == DATA and network.holders() == holders
    assert (answers[0].inode == blob.inode) == (pe == 1)
