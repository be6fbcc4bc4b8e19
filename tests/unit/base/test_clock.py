from types import SimpleNamespace

import pytest

from charm_gpusched.base.clock import RunningClock


@pytest.fixture
def times(monkeypatch):
    times = SimpleNamespace(wall=100, cpu=7)
    stand_in = SimpleNamespace(monotonic=lambda: times.wall, process_time=lambda: times.cpu)
    monkeypatch.setattr("charm_gpusched.base.clock.time", stand_in)
    return times


def test_the_time_for_which_the_process_was_stopped_is_left_out(times):
    clock, readings = RunningClock(), []
    for times.wall in 100.5, 4000, 4000.25:
        readings.append(clock.now())
    assert readings == [0.5, 1.5, 1.75]


def test_a_long_gap_counts_as_far_as_the_process_computed_in_it(times):
    clock = RunningClock()
    times.wall, times.cpu = 160, 27
    assert clock.now() == 20
