from collections import Counter
from dataclasses import replace

import pytest

from charm_gpusched.base.model.attempts import Cause
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.resources import PlacementGroup, Resources
from support.simulation import GIB, Simulation, gpus, steps_in_the_scheduler


def started(layout, count, request=None, **machine):
    sim = Simulation(layout, **machine)
    sim.submit(count, request)
    sim.settle()
    return sim


def hosts_of_ranks(sim):
    ranks = sorted(sim.processes.values(), key=lambda process: process.spec.rank.rank)
    return [process.spec.place.host for process in ranks]


def test_every_gpu_of_every_host_works_at_once():
    sim = started({"a": 3, "b": 1}, 10)
    assert sorted(sim.devices_of(1, i)[0] for i in range(4)) == ["a:0", "a:1", "a:2", "b:0"]


def test_tasks_start_in_input_order_on_whichever_gpu_is_free():
    sim = started({"a": 2}, 6)
    for index in 1, 2, 3, 4:
        sim.finish(sim.running()[1, index])
        sim.settle()
    assert [(start[1], start[3]) for start in sim.starts] == [
        (0, ("a:0",)),
        *((index, ("a:1",)) for index in range(1, 6)),
    ]


@pytest.mark.parametrize("setup", ["", "another initializer"])
def test_a_later_job_gets_half_of_the_gpus(setup):
    sim = started({"a": 2, "b": 2}, 100)
    sim.submit(100, setup_key=setup)
    sim.run(rounds=3)
    assert Counter(job for job, _ in sim.running()) == {1: 2, 2: 2}


def test_two_jobs_take_turns_on_one_gpu():
    sim = started({"a": 1}, 4)
    sim.submit(4)
    sim.run()
    assert [start[0] for start in sim.starts] == [1, 2] * 4


def test_the_runners_of_an_open_job_share_what_arrives():
    sim = Simulation({"a": 2})
    job = sim.open()
    sim.add(job, 40)
    sim.run(seconds=1e-3)
    sim.add(job, 20)
    sim.settle()
    assert sorted(len(process.tasks) for process in sim.processes.values()) == [6, 10]


def test_ncores_caps_the_tasks_that_run():
    sim = Simulation({"a": 4})
    sim.submit(9, ncores=2)
    sim.run(rounds=2)
    assert len(sim.running()) == 2


def test_runners_stay_warm_between_jobs_with_one_initializer():
    sim = Simulation({"a": 2})
    for setup, runners in ("x", {1, 2}), ("x", {1, 2}), ("y", {3, 4}):
        sim.submit(4, setup_key=setup)
        sim.run()
        assert set(sim.processes) == runners


def test_a_new_runner_waits_until_the_one_in_its_way_has_gone():
    sim = started({"a": 1}, 1)
    sim.run()
    sim.submit(1, setup_key="another")
    sim.settle(exits=False)
    assert list(sim.processes) == [1] and sim.processes[1].dying
    sim.settle()
    assert sim.running() == {(2, 0): 2}


def test_maxtasksperchild_counts_exactly_under_batching():
    sim = Simulation({"a": 1})
    sim.submit(100, maxtasksperchild=7)
    per_runner = Counter()
    while sim.settle() or sim.busy():
        (runner,) = sim.busy()
        per_runner[runner] += 1
        sim.finish(runner, 1e-6)
    assert list(per_runner.values()) == [7] * 14 + [2]


def test_short_tasks_are_batched_and_long_ones_are_not():
    for seconds, least, most in (1e-5, 100, 1000), (0.01, 7, 11), (1, 1, 1):
        sim = started({"a": 1}, 3000)
        sim.run(seconds=seconds, rounds=300)
        assert least <= len(sim.processes[1].tasks) <= most


def test_a_spare_task_waits_at_the_worker_when_the_caller_may_compute():
    sim = Simulation({"a": 1})
    sim.submit(9, prefetch=True)
    sim.run(rounds=2)
    assert len(sim.processes[1].tasks) == 2


@pytest.mark.parametrize(("seconds", "held"), [(0.02, [3, 3]), (1, [1, 1])])
def test_large_items_are_fetched_ahead_only_for_short_tasks(seconds, held):
    sim = Simulation({"a": 1, "b": 1})
    sim.add(sim.open(), 50, size=2**25)
    sim.run(seconds=seconds, rounds=5)
    assert [len(process.tasks) for process in sim.busy().values()] == held


def test_an_idle_gpu_gets_the_tasks_that_another_holds_back():
    sim = Simulation({"a": 2})
    sim.submit(5, prefetch=True)
    sim.run(rounds=1)
    holder = next(runner for runner, process in sim.busy().items() if len(process.tasks) == 2)
    (other,) = set(sim.busy()) - {holder}
    sim.finish(other)
    sim.settle()
    assert [len(process.tasks) for process in sim.busy().values()] == [1, 1]


def test_an_idle_runner_is_stopped_after_idle_timeout():
    sim = started({"a": 1}, 1, idle_timeout=30)
    sim.run()
    for seconds, left in (29, 1), (2, 0):
        sim.wait(seconds)
        sim.settle()
        assert len(sim.processes) == left


@pytest.mark.parametrize(
    ("wanted", "at_once"),
    [
        (Resources(gpus=0, cpus=3), 6),
        (Resources(gpus=0, cpus=12), 1),
        (Resources(gpus=0, cpus=1, memory="20GiB"), 3),
        (Resources(gpus=0.25), 8),
        (Resources(gpus=1 / 3), 6),
        (Resources(gpus=0.1), 20),
        (Resources(gpus=2), 1),
        (Resources(cpus=11), 1),
        (Resources(device="a:1"), 1),
    ],
)
def test_as_many_run_at_once_as_fit(wanted, at_once):
    assert len(started({"a": 2}, 30, wanted, cores=20).running()) == at_once


def test_gpu_memory_goes_by_each_cards_own_size():
    small, large = gpus("a", 2, memory=24 * GIB)
    sim = started({"a": [small, replace(large, memory=80 * GIB)]}, 30, Resources(gpu_memory="8G"))
    assert Counter(start[3] for start in sim.starts) == {("a:0",): 3, ("a:1",): 10}


def test_an_exclusive_process_card_is_never_shared():
    sim = started({"a": gpus("a", 1, exclusive_process=True)}, 5, Resources(gpus=0.25))
    assert len(sim.running()) == 1


def test_tasks_without_a_gpu_block_none():
    sim = started({"a": 2}, 8, Resources(gpus=0))
    sim.submit(2)
    sim.settle()
    assert len(sim.running()) == 10


def test_fewer_cores_than_gpus_still_runs_every_gpu():
    sim = started({"a": 4}, 4, cores=2)
    assert [(p.spec.cores, p.spec.threads) for p in sim.busy().values()] == [((0, 1), 1)] * 4


def test_runners_get_their_own_cores_near_their_gpu():
    first, second = gpus("a", 2)
    cards = replace(first, near_cores={4, 5, 6, 7}), replace(second, near_cores={0, 1, 2, 3})
    for wanted, cores in (
        (Resources(), [(4, 5, 6, 7), (0, 1, 2, 3)]),
        (Resources(cpus=2), [(4, 5), (0, 1)]),
    ):
        specs = [process.spec for process in started({"a": cards}, 2, wanted).busy().values()]
        assert [spec.cores for spec in specs] == cores
        assert [spec.threads for spec in specs] == [len(cores[0])] * 2


def test_several_gpus_are_the_best_connected_free_ones():
    cards = [replace(gpu, links={f"GPU-a-{(gpu.index + 2) % 4}": 100}) for gpu in gpus("a", 4)]
    sim = started({"a": cards}, 2, Resources(gpus=2))
    assert [start[3] for start in sim.starts] == [("a:0", "a:2"), ("a:1", "a:3")]


@pytest.mark.parametrize(
    ("strategy", "size", "per_host"),
    [
        ("PACK", 3, [3]),
        ("PACK", 4, [1, 3]),
        ("STRICT_PACK", 3, [3]),
        ("SPREAD", 4, [2, 2]),
        ("STRICT_SPREAD", 2, [1, 1]),
    ],
)
def test_strategies(strategy, size, per_host):
    sim = started({"a": 2, "b": 3}, 1, PlacementGroup([Resources()] * size, strategy))
    assert sorted(Counter(hosts_of_ranks(sim)).values()) == per_host


def test_a_group_is_packed_where_the_first_choice_would_not_fit():
    sizes = [Resources(gpus=n) for n in (3, 2, 2)]
    assert hosts_of_ranks(started({"a": 4, "b": 3}, 1, PlacementGroup(sizes))) == ["b", "a", "a"]


@pytest.mark.parametrize("large", [Resources(gpus=4), PlacementGroup([Resources()] * 4)])
def test_a_stream_of_small_tasks_does_not_starve_a_large_request(large):
    sim = started({"a": 4}, 1000)
    sim.submit(1, large)
    for _ in range(4):  # One at a time, so the GPUs never fall free together by chance.
        sim.now += 1
        sim.finish(sim.running()[min(sim.running())])
        sim.settle()
    assert list(sim.running()) == [(2, 0)]


def test_a_task_that_waits_does_not_hold_up_later_ones_that_fit_elsewhere():
    sim = started({"a": 2}, 4, lambda index: Resources(device=index // 2))
    assert set(sim.running()) == {(1, 0), (1, 2)}


def test_every_item_may_ask_for_something_else():
    sim = started({"a": 2}, 200, lambda index: Resources(memory=GIB + index))
    sim.run()
    assert [start[1] for start in sim.starts] == list(range(200))
    assert len(sim.processes) == 2 and max(sim.processes) == 2


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (
            Resources(gpus=3),
            "Resources(gpus=3) can never run: the most that any host has is 2 GPUs",
        ),
        (Resources(gpu_memory="17G"), "2 GPUs of 16GiB"),
        (Resources(cpus=9), "8 CPUs"),
        (Resources(memory="1T"), "64GiB of memory"),
        (Resources(device="c:0"), "'c:0' is none of this run's GPUs (a:0, a:1, b:0)"),
        (PlacementGroup([Resources()] * 3, "STRICT_SPREAD"), "there are 2 hosts and 3 workers"),
    ],
)
def test_what_can_never_fit_is_refused_at_once(wanted, words):
    failure = started({"a": 2, "b": 1}, 1, wanted).outcomes[1, 0]
    assert failure.cause is Cause.UNSCHEDULABLE and words in failure.message


def test_cpu_workers_do_not_count_as_real_gpus():
    assert started({"a": 0}, 1).running()
    assert "0 GPUs" in started({"a": 0}, 1, Resources(gpus=1)).outcomes[1, 0].message


def test_a_long_wait_is_explained_once():
    sim = started({"a": 2}, 1)
    sim.submit(1, Resources(gpus=2))
    for _ in range(3):
        sim.wait(20)
    assert sim.notices == ["job2: Resources(gpus=2) waits for a free GPU."]


def test_a_suspended_task_lends_its_gpu_and_gets_it_back():
    sim = Simulation({"a": 1})
    sim.submit(1, isolate=False)
    sim.settle()
    sim.suspend(1)
    sim.submit(1, nesting=1)
    sim.settle()
    sim.tell(m.TaskWoken(1))
    assert not any(sim.commands.values())
    sim.finish(sim.running()[2, 0])
    sim.deliver_event(1)
    assert list(sim.commands[1]) == [m.ResumeTask(1)]


def test_a_task_that_wakes_keeps_to_ncores():
    sim = Simulation({"a": 1, "b": 1})
    sim.submit(2, lambda index: Resources(device="ab"[index]), isolate=False, ncores=1)
    sim.settle()
    sim.suspend(1)
    sim.settle()
    sim.wake(1)
    sim.settle()
    assert list(sim.running()) == [(1, 1)]
    sim.run()
    assert not sim.unfinished()


def test_calls_that_wait_for_one_gpu_hold_up_no_others():
    sim = Simulation({"a": 2})
    sim.control("drain", "a:0")
    for _ in range(200):
        sim.submit(1, Resources(device=0))
    runnable = sim.submit(1, Resources(device=1))
    sim.wait(2)
    sim.settle()
    assert list(sim.running()) == [(runnable, 0)]
    assert sum("a:0 is drained" in notice for notice in sim.notices) == 1


def test_a_call_behind_many_different_ones_that_wait_is_reached():
    sim = Simulation({"a": 2})
    sim.control("drain", "a:0")
    for size in range(1, 200):
        sim.submit(1, Resources(device=0, memory=size))
    runnable = sim.submit(1, Resources(device=1))
    sim.wait(0.25)
    sim.settle()
    assert list(sim.running()) == [(runnable, 0)]


@pytest.mark.parametrize("own_request", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_open_calls_cost_in_proportion(own_request):
    def run(calls):
        sim = Simulation({"a": 4})
        for number in range(calls):
            sim.submit(1, Resources(memory=number + 1 if own_request else None))
        sim.run(seconds=1e-3)
        assert len(sim.outcomes) == calls

    assert steps_in_the_scheduler(lambda: run(400)) < 5 * steps_in_the_scheduler(lambda: run(100))


def test_the_written_status_lists_a_bounded_number_of_calls():
    sim = Simulation({"a": 1})
    for _ in range(30):
        sim.submit(2)
    status = sim.engine.status(0, most_jobs=10)
    assert (len(status["jobs"]), status["more_jobs"], status["tasks"]["queued"]) == (10, 20, 59)
