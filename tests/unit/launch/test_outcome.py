"""How the launcher explains the end of a job, from the events that it has seen."""

import pytest

from charm_gpusched.launch import charmrun_frames as frames
from charm_gpusched.launch.messages import PeEnded
from charm_gpusched.launch.outcome import PeConnected, PoolNotice, RouteClosed, RunOutcome

CONNECTED = [PeConnected(pe) for pe in range(5)]
SURVIVING = [*CONNECTED, PoolNotice(frames.SURVIVE, "")]


def after(events):
    """Host a has only PE 0. b and c each have an agent and a worker."""
    outcome = RunOutcome({"a": range(1), "b": range(1, 3), "c": range(3, 5)}, ["app.py"])
    return outcome, [outcome.note(event) for event in events]


def closed(host):
    return RouteClosed(host, {host}, 255, "ssh exited with code 255.", "")


@pytest.mark.parametrize(
    ("events", "charmrun_code", "exit_code", "message"),
    [
        ([*CONNECTED, PeEnded("b", 1, 1, b""), PeEnded("c", 4, -9, b"")], 1, 1, "PE 4 on c was"),
        ([PeEnded("b", 2, 3, b""), PeEnded("c", 4, -9, b"")], None, 3, "app.py exited with code 3"),
        ([PeEnded("b", 2, 3, b""), PeEnded("a", 0, 0, b"")], None, 0, "app.py exited with code 0"),
        ([PeEnded("b", 2, 0, b"")], None, 1, "app.py exited with code 0 on b"),
        ([closed("b")], None, 1, "Cannot start on b: ssh"),
        ([*CONNECTED, closed("b")], 1, 1, "Lost b: ssh"),
        (CONNECTED, -9, 137, "charmrun was killed"),
    ],
)
def test_the_likeliest_cause_is_named(events, charmrun_code, exit_code, message):
    ending = after(events)[0].ending(charmrun_code)
    assert ending.exit_code == exit_code and ending.message.startswith(message)


@pytest.mark.parametrize("last", [closed("c"), closed("a"), PeEnded("a", 0, -9, b"")])
def test_a_started_pool_goes_on_while_it_has_pe_0_and_a_way_to_any_worker(last):
    _, deadlines = after([*SURVIVING, PeEnded("c", 4, -9, b""), closed("b"), last])
    assert set(deadlines[:-1]) == {None} and deadlines[-1] is not None


def test_only_hosts_whose_pes_have_not_all_connected_are_waited_for():
    assert after(CONNECTED[:4])[0].unconnected_hosts == ["c"]
