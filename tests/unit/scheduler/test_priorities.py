import random
from collections import Counter

import pytest

from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.resources import Resources
from support.simulation import Simulation, steps_in_the_scheduler


def order(sim):
    return [f"{job}.{index}" for job, index, *_ in sim.starts]


def listed(sim):
    sim.control("waiting", "")
    return [row["task"] for row in sim.answers[-1].tasks]


def finish_one_by_one(sim, tasks):
    """End the task that has run longest, so that no two GPUs fall free together."""
    for _ in range(tasks):
        sim.now += 1
        running = sim.running()
        sim.finish(next(running[start[:2]] for start in sim.starts if start[:2] in running))
        sim.settle()


@pytest.mark.parametrize("setup", ["", "another initializer"])
@pytest.mark.parametrize("prefetch", [False, True])
def test_a_higher_priority_gets_every_gpu_as_it_comes_free(setup, prefetch):
    sim = Simulation({"a": 2, "b": 1})
    sim.submit(20, prefetch=prefetch)
    sim.run(rounds=2)
    before = len(sim.starts)
    sim.submit(7, priority=1, setup_key=setup, prefetch=prefetch)
    sim.settle()
    assert len(sim.starts) == before
    finish_one_by_one(sim, 8)
    assert order(sim)[before:] == [f"2.{index}" for index in range(7)] + [f"1.{before}"]


def test_equal_priorities_share_and_a_lower_one_waits():
    sim = Simulation({"a": 4})
    for priority in -1, 3, 3:
        sim.submit(50, priority=priority)
    sim.run(rounds=3)
    assert Counter(job for job, _ in sim.running()) == {2: 2, 3: 2}


def test_small_tasks_do_not_take_the_gpus_that_a_higher_priority_gathers():
    sim = Simulation({"a": 4})
    sim.submit(100)
    sim.submit(100, Resources(gpus=2), priority=1)
    sim.settle()
    finish_one_by_one(sim, 4)
    assert sorted(sim.running()) == [(2, 0), (2, 1)]


def test_what_a_lower_priority_has_reserved_goes_to_a_higher_one():
    sim = Simulation({"a": 2})
    sim.submit(1)
    sim.submit(1, Resources(gpus=2))
    sim.submit(1, priority=1)
    sim.settle()
    assert sorted(sim.running()) == [(1, 0), (3, 0)]


def test_a_task_that_cannot_start_neither_holds_up_others_nor_lends_its_job_its_priority():
    sim = Simulation({"a": 2})
    sim.control("drain", "a:0")
    job = sim.open()
    sim.add(job, 1, Resources(device="a:0"), priority=9)
    sim.add(job, 3)
    sim.submit(2, priority=1)
    sim.run()
    assert order(sim) == ["1.1", "2.0", "2.1", "1.2", "1.3"]


@pytest.mark.parametrize("one_job", [False, True])
@pytest.mark.parametrize("levels", [3, 1000])
def test_tasks_start_in_the_listed_order(one_job, levels):
    sim, chance = Simulation({"a": 1}), random.Random(levels)
    priorities = [chance.randrange(levels) for _ in range(100)]
    job = sim.open(prefetch=True)
    sim.add(job, 1)
    for priority in priorities:
        sim.add(job, 1, priority=priority) if one_job else sim.submit(1, priority=priority)
    ranked = sorted(range(100), key=lambda number: -priorities[number])
    expected = [f"1.{number + 1}" if one_job else f"{number + 2}.0" for number in ranked]
    assert listed(sim) == expected
    sim.run()
    assert order(sim)[1:] == expected


def test_calls_that_share_are_listed_in_turns():
    sim = Simulation({"a": 1})
    sim.submit(3)
    sim.submit(2, Resources(cpus=1))
    assert listed(sim) == ["2.0", "1.1", "2.1", "1.2"]
    row = {"function": "job2", "label": "item 0", "priority": 0, "resources": "Resources(cpus=1)"}
    assert sim.answers[-1].tasks[0] == {"task": "2.0", **row}
    sim.run()
    assert order(sim) == ["1.0", "2.0", "1.1", "2.1", "1.2"]


@pytest.mark.parametrize("ncores", [None, 1])
def test_a_command_moves_a_waiting_task_even_a_prefetched_one(ncores):
    sim = Simulation({"a": 1})
    sim.submit(6, prefetch=True, ncores=ncores)
    sim.run(rounds=1)
    assert [task[0] for task in sim.processes[1].tasks] == [1, 2]
    for task, priority in ("1.2", -1), ("item 5", 1), ("1.3", 1), ("1.3", 0):
        sim.control("priority", task, priority=priority)
    assert sim.answers[1].message == "Task 1.5 (item 5) now has priority 1."
    assert listed(sim) == ["1.5", "1.3", "1.4", "1.2"]
    sim.run()
    assert order(sim)[2:] == ["1.5", "1.3", "1.4", "1.2"]


def test_only_a_waiting_task_has_a_priority_to_change():
    sim = Simulation({"a": 1})
    sim.submit(2)
    sim.run(rounds=1)
    for task, words in ("1.0", "neither queued nor running"), ("1.1", "is running"):
        sim.control("priority", task, priority=1)
        assert not sim.answers[-1].ok and words in sim.answers[-1].message


def test_a_lowered_task_still_runs_when_its_caller_waits_for_it_alone():
    sim = Simulation({"a": 1})
    job = sim.submit(50, lambda index: Resources(memory=index + 1))
    sim.control("priority", "1.1", priority=-1)
    sim.tell(m.JobThrottled(job, 2))
    sim.run()
    assert order(sim) == ["1.0", "1.1"]


@pytest.mark.parametrize("one_job", [False, True])
@pytest.mark.parametrize("levels", [5, pytest.param(10**9, marks=pytest.mark.slow)])
def test_mixed_priorities_cost_in_proportion(one_job, levels):
    def run(tasks):
        sim, chance = Simulation({"a": 4}), random.Random(0)
        job = sim.open()
        for _ in range(tasks):
            sim.add(job if one_job else sim.open(), 1, priority=chance.randrange(levels))
        sim.run(seconds=1e-3)
        assert len(sim.outcomes) == tasks

    assert steps_in_the_scheduler(lambda: run(800)) < 5 * steps_in_the_scheduler(lambda: run(200))
