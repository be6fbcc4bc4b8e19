import socket

import pytest

from charm_gpusched.api.plain.channel import Channel
from charm_gpusched.base.loop import Loop


@pytest.fixture
def ends():
    """The sender, the receiver, what has happened at the receiver, and their loop."""
    loop, happened, (near, far) = Loop(), [], socket.socketpair()
    sender = Channel(loop, near, print, lambda: None)
    receiver = Channel(loop, far, happened.append, lambda: happened.append("closed"))
    yield sender, receiver, happened, loop
    sender.close()
    receiver.close()
    loop.close()


def test_a_small_message_does_not_overtake_one_that_fills_the_socket(ends):
    sender, _, happened, loop = ends
    sender.send(bytes(5_000_000))
    loop.turn(0)
    sender.send("second")
    while len(happened) < 2:
        loop.turn(1)
    assert happened == [bytes(5_000_000), "second"]


def test_last_messages_are_read_though_a_write_finds_the_other_end_gone(ends):
    sender, receiver, happened, _ = ends
    sender.send("last words")
    sender.write_all(patience=1)
    sender.close()
    receiver.send("too late")
    receiver.write_all(patience=1)
    assert happened == ["last words", "closed"]


def test_write_all_gives_up_on_an_end_that_does_not_read(ends):
    sender, receiver, happened, _ = ends
    sender.send(bytes(5_000_000))
    sender.write_all(patience=0.01)
    receiver.read_all()
    assert happened == []
