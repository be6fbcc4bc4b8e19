"""Runners that are started ahead."""

import pytest

from charm_gpusched.base.model.readings import MemoryReading
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.resources import PlacementGroup, Resources
from support.simulation import GIB, Simulation

PAIR = PlacementGroup([Resources()] * 2)


def with_spares(layout=None, count=8, request=None, **settings):
    sim = Simulation(layout or {"a": 2}, **settings)
    sim.submit(count, request, maxtasksperchild=None if request is PAIR else 1)
    sim.settle()
    return sim


@pytest.mark.parametrize("request_", [None, PAIR, Resources(gpus=0.5), Resources(gpus=0, cpus=4)])
@pytest.mark.parametrize("layout", [{"a": 4}, {"a": 1, "b": 3}])
def test_every_later_task_runs_in_a_spare_and_none_is_wasted(request_, layout):
    sim = with_spares(layout, 24, request_)
    while sim.unfinished():
        spares = set(sim.spares())
        runners = list(sim.busy())
        for runner in runners[::2] + runners[1::2]:  # Groups end interleaved.
            sim.finish(runner)
        sim.settle()
        assert set(sim.busy()) == spares
    assert not sim.processes and all(attempt == 0 for _, _, attempt, _ in sim.starts)


def test_a_spare_goes_ahead_only_when_the_runner_before_it_has_gone():
    sim = with_spares({"a": 1})
    (first,), (spare,) = sim.busy(), sim.spares()
    sim.finish(first)
    sim.settle(exits=False)
    assert list(sim.spares()) == [spare]
    sim.settle()
    assert list(sim.busy()) == [spare]


def test_it_is_started_when_the_tasks_that_are_left_take_as_long_as_a_start():
    sim = Simulation({"a": 1})
    sim.submit(20, maxtasksperchild=10)
    sim.run(rounds=5)
    assert not sim.spares()
    sim.run(rounds=1)
    assert sim.spares()


def test_runners_that_stay_get_none():
    sim = Simulation({"a": 2})
    sim.submit(20)
    sim.run(rounds=3)
    assert len(sim.processes) == 2


def test_the_setting_turns_them_off():
    assert not with_spares(spare_runners=False).spares()


@pytest.mark.parametrize("start_up", [{"is_on_gpu": True}, {"memory": 65 * GIB}])
def test_imports_that_take_gpu_memory_or_too_much_of_the_hosts_get_none(start_up):
    sim = Simulation({"a": 2})
    sim.start_up |= start_up
    sim.submit(8, maxtasksperchild=1)
    sim.settle()
    assert not sim.spares()


def test_they_count_against_the_hosts_budget():
    sim = with_spares(request=Resources(memory="31.5GiB"))
    assert len(sim.busy()) == 2 and len(sim.spares()) == 1
    sim.submit(1, Resources(gpus=0, memory="1GiB"))
    sim.settle()
    sim.wait(0.25)
    sim.settle()
    assert len(sim.busy()) == 3 and not sim.spares()


def test_none_is_started_that_would_make_real_memory_short():
    sim = Simulation({"a": 2})
    sim.tell(m.MemoryObserved("a", MemoryReading(9.5 * GIB, 64 * GIB)))
    sim.submit(8, maxtasksperchild=1)
    sim.settle()
    assert len(sim.spares()) == 1


def test_in_a_shortage_they_go_before_any_task():
    sim = with_spares()
    sim.tell(m.MemoryObserved("a", MemoryReading(1, 64 * GIB)))
    sim.settle()
    assert not sim.spares() and len(sim.busy()) == 2 and not sim.notices


@pytest.mark.parametrize(
    "mishap",
    [
        lambda sim: sim.control("drain", "a"),
        lambda sim: sim.tell(m.JobCancelled(1)),
        lambda sim: sim.tell(m.Shutdown()),
        lambda sim: sim.lose(1),
    ],
)
def test_they_go_when_they_cannot_be_used(mishap):
    sim = with_spares(request=PAIR)
    mishap(sim)
    sim.settle()
    sim.wait(0.25)
    sim.settle()
    assert not sim.processes


def test_those_of_an_open_job_last_for_the_idle_timeout():
    sim = Simulation({"a": 1})
    sim.add(sim.open(maxtasksperchild=1), 1)
    sim.run()
    sim.wait(299)
    sim.settle()
    assert sim.spares()
    sim.wait(1)
    sim.settle()
    assert not sim.processes


@pytest.mark.parametrize("request_", [None, PAIR])
def test_one_that_gives_up_costs_no_task_anything_and_is_the_last(request_):
    sim = with_spares(request=request_)
    sim.exit(next(iter(sim.spares())))
    sim.run(rounds=2)
    assert not sim.spares()
    sim.run()
    assert len(sim.outcomes) == 8 and all(attempt == 0 for _, _, attempt, _ in sim.starts)


def test_many_calls_do_not_pile_them_up():
    sim = Simulation({"a": 2})
    for _ in range(20):
        sim.submit(3, maxtasksperchild=1)
    while sim.unfinished():
        sim.run(rounds=1)
        assert len(sim.spares()) <= 2


def test_a_warm_runner_does_not_vouch_for_another_calls_imports():
    sim = Simulation({"a": 1})
    sim.submit(1)
    sim.run()
    sim.submit(8, maxtasksperchild=2)
    sim.settle()
    assert sim.busy() and not sim.spares()
