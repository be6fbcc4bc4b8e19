"""How the launcher explains the end of a job, from the events that it has seen."""

import pytest

from charm_gpusched.launch import charmrun
from charm_gpusched.launch.messages import NoEcho, PeEnded, PeFrame, Pulse
from charm_gpusched.launch.outcome import PulsesDue, RouteClosed, RunOutcome


def said(pe, kind, text=""):
    return PeFrame(pe, kind, text.encode() + b"\0")


CONNECTED = [said(pe, charmrun.FIRST) for pe in range(5)]
SURVIVING = [*CONNECTED, said(0, charmrun.WATCHED, "3"), said(0, charmrun.SURVIVE)]


def after(events):
    """Host a has only PE 0. b and c each have an agent and a worker."""
    outcome = RunOutcome({"a": range(1), "b": range(1, 3), "c": range(3, 5)}, ["app.py"], 5)
    return outcome, [outcome.note(event) for event in events]


def closed(host):
    return RouteClosed(host, {host}, 255, "ssh exited with code 255.", "")


def silence(host, seconds, is_suspended=False):
    return [Pulse(host, is_suspended), *[PulsesDue()] * seconds]


@pytest.mark.parametrize(
    ("events", "exit_code", "message"),
    [
        ([*CONNECTED, PeEnded("c", 4, -9, b""), PeEnded("b", 1, 1, b"")], 1, "PE 4 on c was"),
        ([*CONNECTED, PeEnded("a", 0, 0, b"")], 1, "PE 0 on a exited with code 0"),
        ([*CONNECTED, said(1, charmrun.ENDING, "0"), PeEnded("a", 0, -9, b"")], 1, "PE 0 on a was"),
        ([PeEnded("b", 2, 3, b""), PeEnded("c", 4, -9, b"")], 3, "app.py exited with code 3"),
        ([PeEnded("b", 2, 3, b""), PeEnded("a", 0, 0, b"")], 0, "app.py exited with code 0"),
        ([PeEnded("b", 2, 0, b"")], 1, "app.py exited with code 0 on b"),
        ([closed("b")], 1, "Cannot start on b: ssh"),
        ([*CONNECTED, closed("b")], 1, "Lost b: ssh"),
        ([*CONNECTED, *silence("c", 7)], 1, "Host c has not answered for 5 s"),
        ([*SURVIVING, *silence("a", 5)], 1, "Host a has not answered for 3 s"),
        ([*CONNECTED, NoEcho("c", 7)], 1, "No datagram has passed between c and a for 5 s"),
        (CONNECTED[:4], 1, "The PEs on c did not reach charm.start()"),
        (CONNECTED, 1, "The program did not end in time"),
    ],
)
def test_the_likeliest_cause_is_named(events, exit_code, message):
    ending = after(events)[0].ending()
    assert ending.exit_code == exit_code and ending.message.startswith(message)


@pytest.mark.parametrize("last", [closed("c"), closed("a"), PeEnded("a", 0, -9, b"")])
def test_a_started_pool_goes_on_while_it_has_pe_0_and_a_way_to_any_worker(last):
    _, deadlines = after([*SURVIVING, PeEnded("c", 4, -9, b""), closed("b"), last])
    assert set(deadlines[:-1]) == {None} and deadlines[-1] is not None


@pytest.mark.parametrize(
    "events",
    [silence("c", 6) * 2, silence("c", 99, is_suspended=True), [*SURVIVING, *silence("c", 99)]],
    ids=["short", "announced", "for the watchdogs to judge"],
)
def test_a_silence_that_ends_nothing(events):
    assert set(after(events)[1]) == {None}


def test_missing_echoes_end_nothing_in_a_short_outage_or_once_there_are_watchdogs():
    assert set(after([NoEcho("c", 6), *SURVIVING, NoEcho("c", 99)])[1]) == {None}


def test_the_exit_waits_for_every_pe_but_once_pe_0_has_exited_not_for_long():
    outcome, deadlines = after([*CONNECTED, *(said(pe, charmrun.ENDING, "7") for pe in range(5))])
    assert deadlines[5:] == [3, None, None, None, 0] and outcome.ending() == (7, "", b"")
