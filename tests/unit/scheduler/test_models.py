"""Which runners stay, and how calls with different initializers divide the GPUs."""

import random
from collections import Counter

import pytest

from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.resources import PlacementGroup, Resources
from support.simulation import Simulation
from support.timed_simulation import TimedSimulation

HALF = Resources(gpus=0.5)


def models(sim):
    return Counter(sim.specs[process.job].setup_key for process in sim.processes.values())


def rounds(sim, count, tasks, seconds, request=None):
    for _ in range(count):
        for model in "ab":
            sim.map(model, tasks, seconds, request)
            sim.play()


@pytest.mark.parametrize(
    ("layout", "wanted", "kept"),
    [
        ({"a": 1}, Resources(), "d"),
        ({"a": 2, "b": 1}, Resources(), "bcd"),
        ({"a": 1}, HALF, "cd"),
        ({"a": 1}, Resources(gpu_memory="5GiB"), "bcd"),
        ({"a": 4}, Resources(memory="30GiB"), "cd"),
        ({"a": 1}, Resources(gpus=0, cpus=3), "cd"),
    ],
)
def test_idle_runners_stay_while_others_fit_beside_them_and_the_oldest_goes(layout, wanted, kept):
    sim = Simulation(layout)
    for model in "abcd":
        sim.submit(1, wanted, setup_key=model)
        sim.run()
    assert models(sim) == Counter(kept)


def test_six_rounds_of_two_stages_load_each_model_once_on_each_gpu():
    sim = TimedSimulation({"a": 2})
    rounds(sim, 6, tasks=2, seconds=0.2, request=HALF)
    assert sim.loads == {"a": 2, "b": 2}


@pytest.mark.parametrize("tasks", [4, 20, 40])
def test_short_rounds_that_could_each_fill_the_gpus_soon_stop_loading(tasks):
    sim = TimedSimulation({"a": 4})
    rounds(sim, 2, tasks, 0.2)
    loads = sim.loads.total()
    rounds(sim, 4, tasks, 0.2)
    assert sim.loads.total() == loads


def test_long_rounds_take_all_the_gpus():
    sim = TimedSimulation({"a": 4})
    rounds(sim, 2, tasks=100, seconds=2)
    assert sim.now < 4 * (3 + 100 * 2 / 4) + 1


def test_tasks_that_turn_out_long_get_the_gpus_of_an_idle_model():
    sim = TimedSimulation({"a": 4})
    rounds(sim, 2, tasks=4, seconds=0.1)
    began = sim.now
    sim.map("a", 4, 1000)
    assert sim.play() - began < 1000 + 30


def test_two_equal_stages_load_once_on_each_gpu_and_keep_them_busy():
    sim = TimedSimulation({"a": 4})
    last = sim.pipeline(150, a=0.2, b=0.2)
    sim.play()
    assert sim.loads == {"a": 2, "b": 2} and sim.first_result(last) == pytest.approx(3.4)
    assert sim.busy_share(since=3) > 0.98


@pytest.mark.parametrize(("first", "second"), [(0.1, 0.3), (0.3, 0.1)])
def test_unequal_stages_move_one_gpu(first, second):
    sim = TimedSimulation({"a": 4})
    sim.pipeline(300, a=first, b=second)
    sim.play()
    assert sim.loads.total() == 5 and sim.busy_share(since=3) > 0.92


def test_no_gpu_moves_for_less_than_its_load_costs():
    sim = TimedSimulation({"a": 4}, load_seconds=30)
    sim.pipeline(300, a=0.1, b=0.3)
    sim.play()
    assert sim.loads.total() == 4


@pytest.mark.parametrize("stages", [(0.3, 0.5), (0.1, 0.2, 0.4)])
def test_gpus_do_not_go_back_and_forth_when_no_division_is_even(stages):
    sim, chance = TimedSimulation({"a": 2, "b": 2}, load_seconds=1), random.Random(0)
    draws = {f"m{n}": lambda s=s: chance.expovariate(1 / s) for n, s in enumerate(stages)}
    sim.pipeline(1000, **draws)
    sim.play()
    assert sim.loads.total() <= 20 and sim.busy_share(since=1) > 0.88


def test_calls_divide_the_gpus_by_their_backlog():
    sim = TimedSimulation({"a": 8})
    sim.map("a", 200, 3)
    sim.map("b", 200, 1)
    sim.play(until=30)
    assert models(sim) == {"a": 6, "b": 2}


def test_many_small_calls_of_two_models_do_not_reload_for_each():
    sim = TimedSimulation({"a": 4})
    for model in "ab" * 100:
        sim.map(model, 2, 0.2)
    sim.play()
    assert sim.loads.total() <= 7


@pytest.mark.parametrize("large", [Resources(gpus=2), PlacementGroup([Resources()] * 2)])
def test_models_that_cannot_fit_side_by_side_take_long_turns(large):
    sim = TimedSimulation({"a": 2})
    sim.map("a", 400, 0.2)
    sim.map("b", 4, 0.2, large)
    sim.play(until=25)
    assert {job for job, *_ in sim.spans} == {1, 2}
    sim.play()
    assert sim.loads["a"] <= 8


def test_stages_on_one_gpu_take_turns_and_read_enough_ahead_for_one():
    sim = TimedSimulation({"a": 1})
    last = sim.pipeline(300, a=0.2, b=0.2)
    sim.play(until=40)
    assert sim.first_result(last) < 25 and sim.engine._state.jobs.get(1).read_ahead == 75
    sim.play()
    assert sim.busy_share(since=0) > 0.8


def test_a_stage_whose_caller_does_not_wait_starts_after_a_moment():
    sim = Simulation({"a": 2})
    job = sim.open(setup_key="a")
    sim.tell(m.StageOpened(job, Resources()))
    sim.add(job, 4)
    for running in 0, 2:
        sim.wait(0.25)
        sim.settle()
        assert len(sim.running()) == running


def test_a_second_pipeline_finds_both_models_loaded():
    sim = TimedSimulation({"a": 4})
    for _ in range(2):
        sim.pipeline(150, a=0.2, b=0.2)
        sim.play()
    assert sim.loads.total() == 4


def test_the_status_has_the_initializers_part_of_the_run():
    sim = TimedSimulation({"a": 4})
    sim.map("a", 2, 1)
    found = sim.engine.status(sim.play())["initializers"]
    assert found == {"calls": 2, "seconds": 6, "share": 0.75, "runners": 2}
