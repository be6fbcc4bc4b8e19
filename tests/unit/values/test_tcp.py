"""Blobs over real TCP on loopback, between five hosts of one PE each. Only tests move the time."""

import os
import random
import signal
import socket
import time
from collections import Counter

import pytest

from charm_gpusched.base.processes import descriptors
from charm_gpusched.values.transfer import downloads, tcp_server
from charm_gpusched.values.transfer.storage import Storage
from charm_gpusched.values.transfer.tcp_wire import FRAME, KEY_BYTES, REQUEST
from support.storages import Storages, content, open_memory_files

DATA = os.urandom(5 * 2**20 + 5)
OTHERS = 1, 2, 3, 4
STALL = 5


@pytest.fixture
def network(monkeypatch):
    """With small pieces, so that a transfer takes many turns, and a test can step in."""
    monkeypatch.setattr(downloads, "_TCP_PIECE_BYTES", 100_000)
    files = open_memory_files()
    with Storages([1] * 5) as storages:
        yield storages
        storages.stopped.clear()
    assert open_memory_files() <= files


@pytest.fixture
def sent(network, monkeypatch):
    """Bytes by route: a PE's number for its server, or "Charm++"."""
    counts, send_file, on_piece = Counter(), tcp_server._send_file, downloads.Downloads._on_piece

    def counting_send(to, *rest):
        (pe,) = [pe for pe in range(5) if address_of(network, pe) == to.getsockname()]
        count = send_file(to, *rest)
        counts[pe] += count
        return count

    def count_piece(storage):
        def handle(piece):
            counts["Charm++"] += len(piece.data)
            on_piece(storage._downloads, piece)

        return handle

    monkeypatch.setattr(tcp_server, "_send_file", counting_send)
    for router, storage in zip(network.routers, network.pes, strict=True):
        router.on({downloads.Piece: count_piece(storage)})
    return counts


def address_of(network, pe):
    server = network.pes[pe]._server
    return server and server.source.address


def run_until(network, condition, ticking=False):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        network.deliver(1)
        network.tick(ticking)


def finish(network, *asked, ticking=False):
    run_until(network, lambda: all(asked), ticking)
    return list(map(content, asked))


def received(network, pe, blob):
    part = network.pes[pe]._downloads.file_of(blob.id)
    return part.length if part else 0


def is_closed(connection):
    try:
        return connection.recv(1, socket.MSG_DONTWAIT) == b""
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


@pytest.fixture
def stranger(monkeypatch):
    """A listener that never answers, whose address every PE gives out as its own."""
    own_source = Storage._own_source
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        monkeypatch.setattr(
            Storage, "_own_source", lambda self: own_source(self)._replace(address=address)
        )
        yield listener


def test_the_owner_sends_one_copy_which_is_passed_on_while_it_arrives(network, sent):
    blob = network.pes[0].keep([DATA])
    assert not any(address_of(network, pe) for pe in range(5))
    asked = [network.ask(pe, blob) for pe in OTHERS]
    run_until(network, lambda: received(network, 4, blob))
    assert not any(asked)
    assert finish(network, *asked) == [DATA] * 4
    assert sent == {0: len(DATA), 1: 2 * len(DATA), 2: len(DATA)}
    network.free(blob)
    network.deliver()
    assert not network.holders()


def test_items_share_one_connection_and_after_the_first_need_no_message(network, sent):
    def fetch(count):
        parts = [DATA[number : number + 200_000] for number in range(count)]
        blobs = [network.pes[0].keep([part]) for part in parts]
        asked = [network.ask(1, blob, for_whole_host=False) for blob in blobs]
        assert finish(network, *asked) == parts
        return blobs

    blobs = fetch(1)
    batches = network.routers[0].received[1]
    blobs += fetch(50)
    assert network.routers[0].received[1] == batches and len(network.pes[0]._server._clients) == 1
    assert not address_of(network, 1)
    for blob in blobs:
        network.free(blob)
    network.deliver()
    assert not network.holders()
    network.tick(61)
    run_until(network, lambda: not network.pes[0]._server._clients)
    fetch(1)
    assert "Charm++" not in sent


def test_a_small_blob_does_not_wait_for_a_large_one(network):
    large, small = [network.ask(1, network.pes[0].keep([part])) for part in (DATA, DATA[:70_000])]
    assert finish(network, small) == [DATA[:70_000]] and not large
    assert finish(network, large) == [DATA]


@pytest.mark.parametrize("fate", ["lost", "stopped", "without its copy"])
def test_those_below_a_failed_host_go_on_from_the_owner(network, sent, fate):
    blob = network.pes[0].keep([DATA])
    asked = [network.ask(pe, blob) for pe in OTHERS]
    run_until(network, lambda: received(network, 4, blob))
    if fate == "lost":
        network.lose(1)
    elif fate == "stopped":
        network.stopped.add(1)
    else:
        network.pes[1]._downloads.abandon(blob.id)
    assert finish(network, *asked[1:], ticking=fate == "stopped") == [DATA] * 3
    assert not network.complaints and (fate == "stopped" or "Charm++" not in sent)
    network.pes[1]._downloads.abandon(blob.id)


def test_nobody_waits_for_an_owner_that_is_lost_in_a_transfer(network):
    blob = network.pes[4].keep([DATA])
    asked = [network.ask(pe, blob) for pe in (0, 1, 2)]
    run_until(network, lambda: received(network, 2, blob))
    network.lose(4)
    assert asked == [[b""]] * 3 and network.holders() == [4]


def test_a_silent_port_costs_one_wait(network, sent, stranger):
    answers = network.ask(1, network.pes[0].keep([DATA]))
    network.deliver()
    network.tick(STALL - 1)
    network.deliver()
    assert not answers
    network.tick()
    assert finish(network, answers) == [DATA]
    for owner, ticks in (0, 0), (0, 100), (2, 0):
        network.tick(ticks)
        assert finish(network, network.ask(1, network.pes[owner].keep([DATA]))) == [DATA]
    assert sent == {"Charm++": 4 * len(DATA)}


def test_a_refused_connection_costs_no_wait_and_is_reported_once(network, stranger):
    stranger.shutdown(socket.SHUT_RDWR)
    for _ in range(2):
        assert finish(network, network.ask(1, network.pes[0].keep([DATA]))) == [DATA]
    assert network.complaints == [("host0", stranger.getsockname())]


def test_nothing_is_taken_from_another_program_on_that_port(network, stranger):
    answers = network.ask(1, network.pes[0].keep([DATA]))
    network.deliver()
    with stranger.accept()[0] as connection:
        connection.sendall(FRAME.pack(bytes(KEY_BYTES), 1000) + bytes(1000))
        assert finish(network, answers) == [DATA]


def test_an_owner_that_was_only_busy_is_used_again(network, sent):
    blob = network.pes[0].keep([DATA])
    answers = network.ask(1, blob)
    run_until(network, lambda: received(network, 1, blob))
    network.stopped.add(0)
    while network.tick() or not network.wire:
        network.turn()
    network.stopped.clear()
    assert finish(network, answers) == [DATA]
    network.deliver()
    sent.clear()
    assert finish(network, network.ask(1, network.pes[0].keep([DATA]))) == [DATA]
    assert "Charm++" not in sent and not network.complaints


def test_a_connection_that_breaks_is_made_again(network, sent):
    blob = network.pes[0].keep([DATA])
    answers, server = network.ask(1, blob), lambda: network.pes[0]._server
    run_until(network, lambda: received(network, 1, blob))
    server()._close(*server()._clients)
    assert finish(network, answers) == [DATA] and "Charm++" not in sent


def test_a_client_without_the_key_gets_nothing(network):
    blob, source = network.pes[0].keep([DATA]), network.pes[0]._own_source()
    with socket.create_connection(source.address) as connection:
        connection.sendall(REQUEST.pack(source.server_key, 1, *blob.id, 0, 1000))
        run_until(network, lambda: is_closed(connection))
    assert not network.pes[0]._kept[blob.id].copied_by


def test_connections_beyond_the_budget_of_descriptors_go_through_charm(network, sent, monkeypatch):
    monkeypatch.setattr(descriptors, "most_connections", lambda: 2)
    asked = [network.ask(pe, network.pes[0].keep([DATA]), for_whole_host=False) for pe in OTHERS]
    assert finish(network, *asked) == [DATA] * 4
    assert sent == {0: 2 * len(DATA), "Charm++": 2 * len(DATA)}


def test_sending_to_a_closed_connection_raises_no_signal(tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    signals = []
    handler = signal.signal(signal.SIGPIPE, lambda *_: signals.append(1))
    ours, theirs = socket.socketpair()
    theirs.close()
    try:
        with ours, open(tmp_path / "file") as file, pytest.raises(BrokenPipeError):
            tcp_server._send_file(ours, file.fileno(), 0, 4)
    finally:
        signal.signal(signal.SIGPIPE, handler)
    assert not signals and not signal.pthread_sigmask(signal.SIG_BLOCK, [])


@pytest.mark.parametrize("seed", range(int(os.environ.get("TCP_SEEDS", 25))))
def test_whatever_goes_wrong_each_gets_the_right_bytes_or_hears_of_the_freeing(network, seed):
    chance, answers, freed = random.Random(seed), [], set()
    values = [DATA[start : start + chance.randrange(70_000, 2_500_000)] for start in range(3)]
    blobs = {network.pes[0].keep([value]): value for value in values}

    def ask():
        blob, seen = chance.choice(list(blobs)), []
        answers.append((blob, seen))
        storage, for_whole_host = network.pes[chance.choice(OTHERS)], chance.random() < 0.8
        storage.localize(blob, lambda local: seen.append(content([local])), for_whole_host)

    def break_connections():
        server = chance.choice(network.pes)._server
        for client in list(server._clients if server else ()):
            server._close(client)

    def free():
        if chance.random() < 0.2:
            freed.add(blob := chance.choice(list(blobs)))
            network.free(blob)

    def turn():
        chance.choice(network.loops).turn(0)

    def deliver():
        if network.wire:
            network.wire.rotate(chance.randrange(3))
            pe, data = network.wire.popleft()
            network.routers[pe].receive(data)

    actions = [ask, break_connections, free, lambda: network.tick(STALL), turn, deliver]
    for action in chance.choices(actions, [3, 1, 1, 1, 30, 10], k=300):
        action()
    run_until(network, lambda: all(seen for _, seen in answers), ticking=True)
    for blob, seen in answers:
        assert seen == [blobs[blob]] or (blob in freed and seen == [b""])
    for blob in blobs:
        network.free(blob)
    network.deliver()
    assert not network.holders()
