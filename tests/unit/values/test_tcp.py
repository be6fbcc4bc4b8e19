"""Blobs over real TCP on loopback, between five hosts of one PE each."""

import os
import random
import signal
import socket
import threading
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from charm_gpusched.base.framing import frame
from charm_gpusched.base.processes import descriptors
from charm_gpusched.values import blobs
from charm_gpusched.values.transfer import tcp, tcp_sockets, through_charm
from support.storages import Storages, content, open_memory_files

DATA = os.urandom(5 * 2**20 + 5)
HALF = len(DATA) // 2
OTHERS = 1, 2, 3, 4


@pytest.fixture
def clock(monkeypatch):
    """The time by which failed sources are paused. Only tests move it."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(tcp, "time", clock)
    return clock


@pytest.fixture
def network(monkeypatch, clock):
    monkeypatch.setattr(tcp_sockets, "_CLIENT_PATIENCE", 60)  # Load must not look like silence.
    files = open_memory_files()
    with Storages([1] * 5) as storages:
        yield storages
    run_until(None, lambda: open_memory_files() <= files)


class Traffic:
    """Counts the bytes that each server and Charm++ send, and can hold a server up."""

    def __init__(self, network, monkeypatch):
        self.sent = Counter()
        self.stops_at = {}
        """For a PE, the offset in a blob from which its server is silent."""
        self.breaks_at = {}
        """For a PE, the offset at which its next connection breaks."""
        self._network, self._sendfile, self._lock = network, os.sendfile, threading.Lock()
        monkeypatch.setattr(os, "sendfile", self._send)
        for router, storage in zip(network.routers, network.pes, strict=True):
            router.on({through_charm.BlobPiece: self._counting(storage._transports[-1]._on_piece)})

    def _counting(self, on_piece):
        def handle(piece):
            self.sent["Charm++"] += len(piece.data)
            on_piece(piece)

        return handle

    def _send(self, to, file, offset, length):
        with socket.socket(fileno=os.dup(to)) as connection:
            address = connection.getsockname()
        servers = filter(None, map(self._network.server, range(5)))
        (pe,) = [server.source.pe for server in servers if server.source.address == address]
        while offset >= self.stops_at.get(pe, len(DATA)):
            time.sleep(0.001)
        if offset >= self.breaks_at.get(pe, len(DATA)):
            del self.breaks_at[pe]
            raise ConnectionResetError
        end = min(
            offset + length, *(at.get(pe, len(DATA)) for at in (self.stops_at, self.breaks_at))
        )
        with self._lock:
            self.sent[pe] += end - offset
        return self._sendfile(to, file, offset, end - offset)


@pytest.fixture
def traffic(network, monkeypatch):
    traffic = Traffic(network, monkeypatch)
    yield traffic
    traffic.stops_at.clear()


@pytest.fixture
def stranger(monkeypatch):
    """A listener that never answers, whose address every PE gives out as its own."""
    own_source = tcp.TcpTransport._own_source
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        monkeypatch.setattr(
            tcp.TcpTransport, "_own_source", lambda self: own_source(self)._replace(address=address)
        )
        yield listener


def run_until(network, condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        if network:
            network.deliver(1)
        time.sleep(0.0002)


def finish(network, *asked):
    run_until(network, lambda: all(asked))
    return list(map(content, asked))


def fetch(network, data=DATA):
    """Have PE 1 fetch a new blob of PE 0, and return what it gets."""
    return finish(network, network.ask(1, network.pes[0].keep([data]), for_whole_host=False))[0]


def spread_half(network, traffic, owner, askers):
    """Start to spread a blob, and stop when every asker has half of it."""
    blob, traffic.stops_at[owner] = network.pes[owner].keep([DATA]), HALF
    asked = [network.ask(pe, blob) for pe in askers]
    copies = [network.pes[pe]._copies[blob.id] for pe in askers]
    run_until(network, lambda: all(copy.received == HALF for copy in copies))
    return blob, asked


def request_for(blob, key):
    return key + frame(tcp_sockets._REQUEST.pack(*blob.id, 0))


def test_the_owner_sends_one_copy_which_is_passed_on_while_it_arrives(network, traffic):
    blob, asked = spread_half(network, traffic, 0, OTHERS)
    assert not any(asked)
    traffic.stops_at.clear()
    assert finish(network, *asked) == [DATA] * 4
    assert traffic.sent == {0: len(DATA), 1: 2 * len(DATA), 2: len(DATA)}
    network.free(blob)
    network.deliver()
    assert not network.holders()


def test_more_items_than_threads_all_come_over_tcp_and_open_no_port_at_the_worker(network, traffic):
    parts = [DATA[number : number + 200_000] for number in range(50)]
    kept = [network.pes[0].keep([part]) for part in parts]
    assert not network.server(0)
    assert finish(network, *[network.ask(1, blob, for_whole_host=False) for blob in kept]) == parts
    assert traffic.sent == {0: 50 * 200_000} and not network.server(1)
    for blob in kept:
        network.free(blob)
    network.deliver()
    assert not network.holders()


@pytest.mark.parametrize("has_files", [True, False])
def test_one_host_opens_no_port(monkeypatch, has_files):
    if not has_files:
        monkeypatch.setattr(blobs, "file_holding", lambda _: None)
    with Storages([3]) as host:
        blob = host.pes[1].keep([DATA])
        assert finish(host, host.ask(0, blob), host.ask(2, blob)) == [DATA] * 2
        assert not any(map(host.server, range(3)))


def test_hosts_without_memory_files_use_tcp_too(network, traffic, monkeypatch):
    monkeypatch.setattr(blobs, "file_holding", lambda _: None)
    blob = network.pes[0].keep([DATA])
    assert finish(network, *[network.ask(pe, blob) for pe in OTHERS]) == [DATA] * 4
    assert "Charm++" not in traffic.sent


def test_a_small_blob_does_not_wait_for_a_large_one(network, traffic):
    _, (large,) = spread_half(network, traffic, 0, [1])
    assert fetch(network, DATA[:70_000]) == DATA[:70_000] and not large


@pytest.mark.parametrize("fate", ["silent", "without its copy"])
def test_those_below_a_failed_host_go_on_from_the_owner(network, traffic, monkeypatch, fate):
    blob = network.pes[0].keep([DATA])
    assert finish(network, network.ask(1, blob)) == [DATA]
    traffic.stops_at[1] = HALF
    if fate == "silent":
        connect = tcp_sockets.connect

        def connect_impatiently(source):
            connection = connect(source)
            connection.settimeout(0.1 if source.pe == 1 else 60)
            return connection

        monkeypatch.setattr(tcp_sockets, "connect", connect_impatiently)
    else:
        network.pes[1]._drop(blob.id)
    assert finish(network, *[network.ask(pe, blob) for pe in (2, 3, 4)]) == [DATA] * 3
    assert not network.notices and "Charm++" not in traffic.sent


def test_nobody_waits_for_an_owner_that_is_lost_in_a_transfer(network, traffic):
    _, asked = spread_half(network, traffic, 4, [0, 1, 2])
    network.lose(4)
    assert asked == [[b""]] * 3 and network.holders() == [4]


@pytest.mark.parametrize(("port", "pause"), [("silent", 2), ("refusing", 30)])
def test_a_failed_port_is_paused(network, traffic, stranger, clock, monkeypatch, port, pause):
    if port == "refusing":
        stranger.shutdown(socket.SHUT_RDWR)
    monkeypatch.setattr(tcp_sockets, "_CLIENT_PATIENCE", 0.05)
    tries, connect = [], tcp_sockets.connect
    monkeypatch.setattr(tcp_sockets, "connect", lambda to: tries.append(clock.now) or connect(to))
    for clock.now in range(pause + 2):
        assert fetch(network, DATA[:70_000]) == DATA[:70_000]
    assert tries == [0, pause] and traffic.sent == {"Charm++": (pause + 2) * 70_000}


def test_a_refused_connection_is_reported_once(network, stranger):
    stranger.shutdown(socket.SHUT_RDWR)
    assert fetch(network) == fetch(network) == DATA
    (notice,) = network.notices
    host, port = stranger.getsockname()
    assert notice.startswith(f"PE 1 gets no TCP connection to host0 ({host}, port {port})")


def test_a_host_that_has_died_is_not_reported_as_behind_a_firewall(network, stranger):
    stranger.shutdown(socket.SHUT_RDWR)
    answers = network.ask(1, network.pes[2].keep([DATA]))
    network.deliver(1)
    network.stopped.add(2)
    run_until(network, lambda: network.pes[1]._transports[0]._unreachable)
    network.deliver()
    network.lose(2)
    assert answers == [b""] and not network.notices


def test_nothing_is_taken_from_another_program_on_that_port(network, stranger):
    answers = network.ask(1, network.pes[0].keep([DATA]))
    network.deliver()
    with stranger.accept()[0] as connection:
        connection.sendall(bytes(1000))
        assert finish(network, answers) == [DATA]


def test_tcp_takes_over_again_from_charm_in_the_middle_of_a_blob(network, traffic, clock):
    traffic.breaks_at[0] = 1000
    answers = network.ask(1, network.pes[0].keep([DATA]))
    run_until(network, lambda: traffic.sent["Charm++"])
    clock.now += 2
    assert finish(network, answers) == [DATA]
    assert traffic.sent[0] > 1000 and traffic.sent.total() == len(DATA) and not network.notices


def test_a_client_without_the_key_gets_nothing(network):
    blob, source = network.pes[0].keep([DATA]), network.pes[0]._transports[0]._own_source()

    def answer_to(key):
        with socket.create_connection(source.address) as connection:
            connection.sendall(request_for(blob, key))
            return connection.makefile("rb").read()

    with pytest.raises(ConnectionResetError):
        answer_to(source.server_key)
    assert answer_to(source.client_key) == source.server_key + DATA


def test_a_stranger_who_stays_silent_holds_nothing_up(network, traffic, monkeypatch):
    monkeypatch.setattr(descriptors, "most_connections", lambda: 1)
    source = network.pes[0]._transports[0]._own_source()
    connect = socket.create_connection
    with connect(source.address) as silent, connect(source.address) as hesitant:
        hesitant.sendall(b"he")
        assert fetch(network) == DATA and traffic.sent == {0: len(DATA)}
        with pytest.raises(BlockingIOError):  # So it was still connected.
            silent.recv(1, socket.MSG_DONTWAIT)


def test_connections_beyond_the_budget_of_descriptors_go_through_charm(
    network, traffic, monkeypatch
):
    monkeypatch.setattr(descriptors, "most_connections", lambda: 1)
    spread_half(network, traffic, 0, [2])
    assert fetch(network) == DATA and traffic.sent["Charm++"] == len(DATA)


def test_without_threads_blobs_go_through_charm(network, traffic, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    network.pes[0]._transports[0]._own_source()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert fetch(network) == DATA and traffic.sent == {"Charm++": len(DATA)}


def test_sending_to_a_closed_connection_raises_no_signal(network, monkeypatch):
    signals, errors, sendfile = [], [], os.sendfile

    def send_to_closed_peer(_, *rest):
        ours, theirs = socket.socketpair()
        theirs.close()
        try:
            with ours:
                return sendfile(ours.fileno(), *rest)
        except OSError as error:
            errors.append(type(error))
            raise

    monkeypatch.setattr(os, "sendfile", send_to_closed_peer)
    handler = signal.signal(signal.SIGPIPE, lambda *_: signals.append(1))
    try:
        assert fetch(network) == DATA
        run_until(network, lambda: errors)
    finally:
        signal.signal(signal.SIGPIPE, handler)
    assert errors == [BrokenPipeError] and not signals


@pytest.mark.parametrize("seed", range(int(os.environ.get("TCP_SEEDS", 15))))
def test_whatever_goes_wrong_each_gets_the_right_bytes_or_hears_of_the_freeing(
    network, traffic, clock, seed
):
    chance, answers, freed = random.Random(seed), [], set()
    values = [DATA[start : start + chance.randrange(70_000, 2_500_000)] for start in range(3)]
    kept = {network.pes[0].keep([value]): value for value in values}

    def ask():
        blob, seen = chance.choice(list(kept)), []
        answers.append((blob, seen))
        storage, for_whole_host = network.pes[chance.choice(OTHERS)], chance.random() < 0.8
        storage.localize(blob, lambda local: seen.append(content([local])), for_whole_host)

    def break_a_connection():
        traffic.breaks_at[chance.randrange(5)] = chance.randrange(500_000)

    def free():
        if chance.random() < 0.2:
            freed.add(blob := chance.choice(list(kept)))
            network.free(blob)

    def wait():
        clock.now += 5

    def turn():
        chance.choice(network.loops).turn(0)

    def deliver():
        if network.wire:
            network.wire.rotate(chance.randrange(3))
            pe, data = network.wire.popleft()
            network.routers[pe].receive(data)

    actions = [ask, break_a_connection, free, wait, turn, deliver]
    for action in chance.choices(actions, [3, 3, 1, 1, 30, 10], k=300):
        action()
    run_until(network, lambda: all(seen for _, seen in answers))
    for blob, seen in answers:
        assert seen == [kept[blob]] or (blob in freed and seen == [b""])
    for blob in kept:
        network.free(blob)
    network.deliver()
    assert not network.holders()
