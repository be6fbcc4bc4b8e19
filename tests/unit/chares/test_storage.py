"""Blobs between PEs that are objects in this process, whose messages a test delivers."""

import os
from collections import deque

import pytest

from charm_gpusched.chares.router import Router
from charm_gpusched.chares.storage import Fetch, Free, Storage
from charm_gpusched.core.cluster import Host
from charm_gpusched.runner import blobs
from charm_gpusched.runner.loop import Loop

DATA = os.urandom(6 * 2**20 + 5)  # More pieces than may be in flight.
HOSTS = Host("a", 0, (1,), (), (), 1, 1), Host("b", 2, (3, 4), (), (), 1, 1)


class Network:
    def __init__(self):
        self.loop, self.wire = Loop(), deque()
        self.routers = [
            Router(pe, self.loop, lambda b: self.wire.extend(b.items())) for pe in range(5)
        ]
        self.pes = [Storage(router) for router in self.routers]
        for pe, storage in enumerate(self.pes):
            storage.bind(HOSTS[pe >= 2])

    def ask(self, pe, blob, **options):
        answers = []
        self.pes[pe].localize(blob, answers.append, **options)
        return answers

    def deliver(self, batches=10**6, newest_first=False):
        self.loop.turn(0)
        while self.wire and batches:
            pe, data = self.wire.pop() if newest_first else self.wire.popleft()
            if pe not in self.routers[0].lost:
                self.routers[pe].receive(data)
            self.loop.turn(0)
            batches -= 1

    def lose(self, pe):
        for router, storage in zip(self.routers, self.pes, strict=True):
            if router.pe != pe:
                router.lost.add(pe)
                storage.note_losses()

    def free(self, blob):
        self.routers[0].send(0, Free(blob.id))

    def holders(self):
        return [pe for pe, storage in enumerate(self.pes) if storage._kept or storage._downloads]


@pytest.fixture
def network():
    network = Network()
    yield network
    network.loop.close()


def content(answers):
    (local,) = answers
    return local if isinstance(local, bytes) else bytes(local.view(writable=False))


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
        write_all(descriptor, data[:1000] if (is_full := os.fstat(descriptor).st_size) else data)
        if is_full:
            raise OSError("no space")

    monkeypatch.setattr(blobs, "write_all", write_until_full)
    answers = network.ask(2, blob)
    network.deliver()
    assert answers == [DATA]


def test_two_jobs_never_give_a_blob_the_same_id(network):
    other = Network()
    assert network.pes[0].keep([b"x"]).id != other.pes[0].keep([b"x"]).id
    other.loop.close()


def test_messages_are_handled_in_the_order_of_their_sending(network):
    seen = []
    network.routers[1].on({Fetch: lambda fetch: seen.append(fetch.offset)})
    for number in range(5):
        network.routers[0].send(1, Fetch(None, number))
        network.loop.turn(0)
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
