"""The notice that no task has touched its GPU."""

import pytest

from charm_gpusched.base.model.readings import GpuReading
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.resources import Resources
from support.simulation import GIB, Simulation

UNTOUCHED = GpuReading(free=16 * GIB)


def running(request=None):
    sim = Simulation({"a": 2})
    sim.submit(2, request)
    sim.settle()
    return sim


def notices_after(sim, seconds, first=UNTOUCHED, second=UNTOUCHED):
    for _ in range(seconds):
        sim.wait(1)
        sim.tell(m.GpuObserved("a:0", first), m.GpuObserved("a:1", second))
    return sum("touched its GPU" in notice for notice in sim.notices)


def test_it_comes_once_after_a_minute_of_tasks():
    sim = running()
    assert notices_after(sim, 59) == 0
    assert notices_after(sim, 2) == notices_after(sim, 200) == 1


def test_idle_time_does_not_count():
    sim = running()
    notices_after(sim, 40)
    sim.run()
    assert notices_after(sim, 100) == 0
    sim.submit(1)
    sim.settle()
    assert notices_after(sim, 25) == 1


def test_one_touch_is_enough_for_the_whole_run():
    sim = running()
    notices_after(sim, 1, second=GpuReading(free=15 * GIB, own=GIB))
    assert notices_after(sim, 100) == 0


@pytest.mark.parametrize("reading", [GpuReading(), GpuReading(16 * GIB, attributed=False)])
def test_nothing_is_said_where_nvml_cannot_tell(reading):
    assert notices_after(running(), 100, reading, reading) == 0


def test_nor_of_tasks_that_asked_for_no_gpu():
    assert notices_after(running(Resources(gpus=0)), 100) == 0
