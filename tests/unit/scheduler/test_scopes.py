"""No failure costs more than its scope: a task, a runner, a GPU or a host."""

import heapq
import random

import pytest

from charm_gpusched.base.model.attempts import Cause, Failure
from charm_gpusched.base.model.readings import GpuReading
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.resources import PlacementGroup, Resources
from support.simulation import GIB, Simulation

SMALL = Resources(gpus=0, cpus=0.1)


def causes(sim):
    return [o.cause for o in sim.outcomes.values() if isinstance(o, Failure)]


def setup_fails_on(host):
    return lambda *task: Cause.SETUP if task[3][0].startswith(host) else None


def test_a_setup_that_works_nowhere_ends_the_call_after_one_try():
    sim = Simulation({"a": 2, "b": 2})
    sim.submit(100)
    sim.run(lambda *_: Cause.SETUP)
    assert causes(sim) == [Cause.SETUP] * 100 and len(sim.starts) == 4 and not sim.notices


@pytest.mark.parametrize("in_an_earlier_call", [False, True])
def test_a_setup_that_has_worked_is_tried_again_at_no_cost(in_an_earlier_call):
    sim = Simulation({"a": 1})
    for count in [1, 1] if in_an_earlier_call else [2]:
        sim.submit(count, setup_key="model", maxtasksperchild=1, retries=0)
        sim.run(lambda *_: Cause.SETUP if len(sim.starts) == 2 else None)
    assert not causes(sim) and [start[2] for start in sim.starts] == [0, 0, 0]


def test_the_tries_are_spread_out_and_runners_side_by_side_count_as_one():
    sim = Simulation({"a": 8})
    sim.submit(100, maxtasksperchild=1)
    sim.run(rounds=1)
    delays = []
    while sim.settle() or sim.busy():
        delays.append({process.spec.delay for process in sim.busy().values()})
        sim.run(lambda *_: Cause.SETUP, rounds=1)
    assert delays == [{0}, {1}, {3}, {9}] and causes(sim) == [Cause.SETUP] * 92


def test_a_host_where_it_keeps_failing_is_left_out_of_that_call_and_named():
    sim = Simulation({"a": 2, "b": 2})
    sim.submit(40, retries=0)
    sim.run(setup_fails_on("b"))
    assert not causes(sim) and not sim.unfinished()
    assert sum(start[3][0][0] == "b" for start in sim.starts) <= 10
    assert sum("b is left out of this call" in notice for notice in sim.notices) == 1
    sim.submit(4)
    sim.settle()
    assert len(sim.running()) == 4


@pytest.mark.parametrize(
    "needs_b", [Resources(device="b"), PlacementGroup([Resources()] * 2, "STRICT_SPREAD")]
)
def test_only_the_tasks_that_need_that_host_fail(needs_b):
    sim = Simulation({"a": 1, "b": 1})
    sim.submit(9, lambda index: needs_b if index == 4 else Resources(device="a"))
    sim.run(setup_fails_on("b"))
    assert causes(sim) == [Cause.SETUP] and sim.outcomes[1, 4].place.host == "b"
    assert not sim.unfinished()


def test_warm_runners_go_on_where_new_ones_cannot_start():
    sim = Simulation({"a": 2})
    job = sim.open()
    for _ in range(2):
        sim.add(job, 20)
        sim.run(setup_fails_on("a:1"))
    assert "left out" in sim.notices[-1] and not causes(sim) and not sim.unfinished()


def test_tasks_wait_where_a_host_has_no_room_for_their_runners():
    sim = Simulation({"a": 1})
    sim.most_processes = 5
    sim.submit(40, SMALL, retries=0)
    sim.settle()
    assert len(sim.running()) == 5
    sim.run()
    assert not causes(sim) and not sim.unfinished() and {start[2] for start in sim.starts} == {0}
    assert len(sim.notices) == 1


@pytest.mark.parametrize(("room", "request_"), [(0, SMALL), (2, PlacementGroup([SMALL] * 3))])
def test_what_can_never_have_room_fails(room, request_):
    sim = Simulation({"a": 1})
    sim.most_processes = room
    sim.submit(2, request_)
    sim.run()
    assert causes(sim) == [Cause.SETUP] * 2


@pytest.mark.parametrize("seed", range(30))
def test_an_outage_of_storage_quarantines_no_gpu(seed):
    """Tasks read their input as they start, which fails for 6 s."""
    sim, chance, ends, timed = Simulation({"a": 4}), random.Random(seed), [], set()
    sim.submit(120, retries=5)
    while sim.settle() or sim.busy():
        for runner in sorted(sim.busy().keys() - timed):
            fails = 20 < sim.now < 26
            seconds = chance.uniform(0.2, 1) if fails else chance.choice([1, 2, 30])
            heapq.heappush(ends, (sim.now + seconds, runner, fails))
            timed.add(runner)
        sim.now, runner, fails = heapq.heappop(ends)
        timed.remove(runner)
        sim.fail(runner, Cause.RETRY_ON) if fails else sim.finish(runner)
    assert not sim.quarantines and not sim.unfinished()


def test_a_slow_reading_does_not_take_a_runner_that_has_left_for_a_stranger():
    sim = Simulation({"a": 1})
    sim.submit(1, maxtasksperchild=1)
    sim.run()
    sim.tell(m.GpuObserved("a:0", GpuReading(GIB, attributed=False, other_run=True), seconds=0.4))
    assert sim.engine.status(sim.now)["gpus"][0]["state"] == "idle"


def test_gpus_that_another_run_of_the_user_has_are_taken_last():
    sim = Simulation({"a": 2, "b": 2})
    for name in "a:0", "a:1", "b:0":
        sim.tell(m.GpuObserved(name, GpuReading(16 * GIB, other_run=True)))
    sim.submit(4)
    sim.settle()
    first_devices = {index: devices for _, index, _, devices in sim.starts}
    assert len(first_devices) == 4 and first_devices[0] == ("b:1",)


def test_a_throttled_job_starts_only_what_its_caller_waits_for():
    sim = Simulation({"a": 2})
    job = sim.submit(50, lambda index: Resources(gpus=0.5 if index % 3 else 1))
    sim.tell(m.JobThrottled(job, 10))
    other = sim.submit(5)
    sim.run()
    assert set(sim.outcomes) == {(job, n) for n in range(10)} | {(other, n) for n in range(5)}
    sim.tell(m.JobThrottled(job, None))
    sim.run()
    assert not sim.unfinished()


def test_a_runner_that_waits_for_a_gpu_does_not_start_on_it_once_it_is_lost():
    sim = Simulation({"a": 2, "b": 2})
    sim.submit(1, Resources(device="b:1"))
    sim.run()
    sim.submit(2, Resources(gpus=2))
    sim.settle(exits=False)
    sim.lose(5)
    sim.run()
    assert [start[3] for start in sim.starts[1:]] == [("a:0", "a:1")] * 2
