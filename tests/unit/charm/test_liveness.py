"""Who counts as lost, and when."""

from hypothesis import given
from hypothesis import strategies as st

from charm_gpusched.charm.liveness.verdicts import (
    FENCE_SECONDS,
    PERIOD,
    Heartbeat,
    HostLease,
    Judge,
    LossFinding,
    MuteHosts,
    Silence,
)

TIMEOUT = 10
PES = {"a": (0, 1), "b": (2, 3, 4)}


def run(judge, start, end, *reports):
    """Each period, these reports arrive. Returns the news, and the PEs condemned by the end."""
    news, condemned = [], []
    for tick in range(int(start / PERIOD), int(end / PERIOD)):
        now = tick * PERIOD
        condemned = [pe for each in reports for pe in judge.observe(each, now).condemned]
        news += judge.take_news(now)
    return news, condemned


def test_a_silent_host_rests_first_and_is_lost_later_and_for_good():
    judge, home = Judge(PES, TIMEOUT), Heartbeat("a", 0)
    assert run(judge, 0, 5, home) == ([Silence("b", True)], [])
    assert run(judge, 5, 6, home, Heartbeat("b", 0)) == ([Silence("b", False)], [])
    assert run(judge, 6, 18, home) == ([Silence("b", True)], [])
    ((loss,), _) = run(judge, 18, 20, home)
    assert loss.pes == [2, 3, 4] and "host_timeout" in loss.reason
    assert run(judge, 20, 40, home, Heartbeat("b", 0)) == ([], [2, 3, 4])


def test_a_stopped_pe_is_lost_only_once_its_host_has_ended_it():
    judge, home = Judge(PES, TIMEOUT), Heartbeat("a", 0)
    assert run(judge, 0, 9, home, Heartbeat("b", 0, stopped=[3])) == ([], [])
    assert run(judge, 9, 30, home, Heartbeat("b", 0, stopped=[3])) == ([], [3])
    ((loss,), _) = run(judge, 30, 40, home, Heartbeat("b", 0, ended=[3]))
    assert loss.pes == [3] and loss.reason.startswith("stopped for 10 s")


def test_a_run_that_is_stopped_as_a_whole_loses_nothing():
    reports = Heartbeat("a", 0, stopped=[0, 1]), Heartbeat("b", 0, stopped=[2, 3, 4])
    assert run(Judge(PES, TIMEOUT), 0, 100, *reports) == ([], [])


def test_pes_that_die_together_are_announced_together():
    judge = Judge(PES, TIMEOUT)
    assert run(judge, 0, PERIOD, Heartbeat("b", 0, ended=[3]))[0] == []
    news, _ = run(judge, PERIOD, 5, Heartbeat("b", 0, ended=[3, 4]))
    assert news == [LossFinding([3, 4], "the processes have died", FENCE_SECONDS)]


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(1, 60)), max_size=8))
def test_a_host_has_ended_its_tasks_before_it_is_taken_for_lost(stretches):
    """In each stretch of periods, the link may drop what goes either way."""
    judge, lease, now, fenced_at = Judge(PES, TIMEOUT), HostLease(TIMEOUT), 0, None
    for report_arrives, verdict_arrives, periods in [*stretches, (False, False, 100)]:
        for _ in range(periods):
            now += PERIOD
            if fenced_at is None and lease.has_expired(now):
                fenced_at = now
            if report_arrives and fenced_at is None:
                verdict = judge.observe(Heartbeat("b", now), now)
                if verdict_arrives:
                    lease.renew(verdict)
            if any(isinstance(news, LossFinding) for news in judge.take_news(now)):
                assert fenced_at is not None and now - fenced_at >= FENCE_SECONDS
                return
    raise AssertionError("the host was never lost")


def test_a_host_whose_pes_do_not_answer_matters_only_while_there_is_work():
    mute = MuteHosts(TIMEOUT)
    assert not any(mute.find({"b": 1}, False, now) for now in range(30))
    assert not any(mute.find({"b": now}, True, now) for now in range(30, 60))
    assert [mute.find({"b": 59}, True, now) for now in range(60, 71)][-2:] == [[], ["b"]]
