"""The guards of base/ports.py, on bare sockets at loopback addresses."""

import contextlib
import random
import select
import socket

import pytest

from charm_gpusched.base import ports


@pytest.fixture
def bound():
    """A function that gives a UDP socket at an address."""
    with contextlib.ExitStack() as sockets:

        def bind(host=ports.LOOPBACK, port=0):
            datagrams = sockets.enter_context(ports.udp_socket())
            datagrams.bind((host, port))
            datagrams.settimeout(10)
            return datagrams

        yield bind


def arrivals(receiver, senders, last):
    """The addresses of those senders that get through. `last` must, and marks the end."""
    for sender in *senders, last:
        sender.sendto(b"hello", receiver.getsockname())
    return list(iter(lambda: receiver.recvfrom(5)[1], last.getsockname()))


def test_only_the_named_address_and_port_get_through(bound):
    receiver, friend, last = bound(), bound("127.0.0.2"), bound("127.200.0.2")
    _, port = friend.getsockname()
    # The last two differ from the friend only in the bits on either side of the filter's split.
    strangers = [bound("127.0.0.2"), *(bound(f"127.0.{n}.2", port) for n in (64, 128))]
    ports.admit_only(receiver, [friend.getsockname(), last.getsockname()])
    assert arrivals(receiver, [*strangers, friend], last) == [friend.getsockname()]
    ports.admit_only(receiver, [last.getsockname()])
    assert arrivals(receiver, [*strangers, friend], last) == []


def test_the_filter_serves_1024_pes_wherever_each_stands_in_it(bound):
    """tests/e2e/test_ports.py has the limits, which depend on a setting of the kernel."""
    receiver, last = bound(), bound()
    table = [(f"127.1.{pe // 500}.{pe // 2 % 250 + 1}", 20_000 + pe) for pe in range(1023)]
    ports.admit_only(receiver, [*table, last.getsockname()])
    for pe in 0, 249, 250, 1022, *random.Random(0).sample(range(1, 249), 20):
        host, port = table[pe]
        with bound(host, port) as friend, bound(host, port + 2) as stranger:
            assert arrivals(receiver, [stranger, friend], last) == [table[pe]]


def test_only_datagrams_with_the_whole_token_get_through(bound):
    receiver, sender, token = bound(), bound(), bytes(range(240, 256))
    ports.admit_only_with(receiver, token)
    for data in b"", token[:15], token[:15] + b"?", b"?" + token[1:], token + b"news":
        sender.sendto(data, receiver.getsockname())
    assert receiver.recv(99) == token + b"news"


def test_a_filter_that_is_ignored_is_noticed(monkeypatch):
    assert ports.filters_work(ports.LOOPBACK)
    monkeypatch.setattr(ports, "_attach", lambda *_: None)
    assert not ports.filters_work(ports.LOOPBACK)


def test_no_client_without_the_key_is_waited_for():
    with contextlib.ExitStack() as sockets:
        listener = sockets.enter_context(socket.socket())
        listener.bind((ports.LOOPBACK, 0))
        ports.listen(listener)

        def connect(first_words):
            client = sockets.enter_context(socket.create_connection(listener.getsockname()))
            client.sendall(first_words)

        connect(b"")
        assert not select.select([listener], [], [], 0)[0]
        for wrong in b"k", b"kex and more":
            connect(wrong)
            with pytest.raises(ConnectionError):
                ports.accept_with(listener, b"key")
        connect(b"key and more")
        assert sockets.enter_context(ports.accept_with(listener, b"key")).recv(99) == b" and more"
