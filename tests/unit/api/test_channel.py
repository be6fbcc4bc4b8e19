import socket

import pytest

from charm_gpusched.api.plain.channel import Channel
from charm_gpusched.base.loop import Loop


@pytest.fixture
def ends():
    """The sender, the receiver, what that has got, and their loop."""
    loop, received = Loop(), []
    sender, receiver = (
        Channel(loop, end, lambda message, _: received.append(message), lambda: None)
        for end in socket.socketpair()
    )
    yield sender, receiver, received, loop
    sender.close()
    receiver.close()
    loop.close()


def test_send_now_needs_no_turn_of_the_loop(ends):
    sender, receiver, received, _ = ends
    sender.send_now("call")
    receiver.read_all()
    assert received == ["call"]


@pytest.mark.parametrize("first", ["send", "send_now"])
def test_send_now_overtakes_nothing(ends, first):
    sender, _, received, loop = ends
    getattr(sender, first)(bytes(5_000_000))
    sender.send_now("second")
    while len(received) < 2:
        loop.turn(1)
    assert received == [bytes(5_000_000), "second"]


def test_send_now_leaves_a_closed_socket_to_the_loop(ends):
    sender, receiver, _, loop = ends
    receiver.close()
    sender.send_now("call")
    loop.turn(0)
    assert not sender.is_open
    sender.send_now("another")
