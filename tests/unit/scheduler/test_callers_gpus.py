"""GPU memory that the caller or a desktop holds, for which no task waits."""

import pytest

from charm_gpusched.base.model.attempts import Cause
from charm_gpusched.base.model.readings import ForeignProcess, GpuReading
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.resources import Resources
from support.simulation import GIB, Simulation, gpus

AFTER_JAX = GpuReading(4 * GIB, caller=12 * GIB)


def crowded(cards=1, reading=AFTER_JAX, **settings):
    sim = Simulation({"a": cards}, **settings)
    sim.tell(m.GpuObserved("a:0", reading))
    return sim


@pytest.mark.parametrize("policy", ["free_memory", "no_own_process", "exclusive"])
def test_the_callers_gpu_takes_tasks(policy):
    sim = crowded(gpu_policy=policy)
    sim.submit(1)
    sim.run()
    assert sim.outcomes == {(1, 0): (1, 0)}


def test_a_colleague_beside_the_caller_still_counts():
    sim = crowded(reading=GpuReading(GIB, foreign=(ForeignProcess(7),), caller=12 * GIB))
    sim.submit(1)
    sim.wait(100)
    assert not sim.starts and not sim.outcomes


@pytest.mark.parametrize("reading", [AFTER_JAX, GpuReading(15 * GIB, graphics=GIB)])
def test_out_of_memory_is_reported_after_its_retries_and_names_the_caller(reading):
    sim = crowded(reading=reading)
    sim.submit(1, retries=2)
    sim.run(lambda *_: Cause.OUT_OF_MEMORY)
    assert len(sim.starts) == 3 and sim.now < 10
    blame = "calls the pool holds 12GiB of the 16GiB on GPU a:0"
    assert (blame in sim.outcomes[1, 0].message) == bool(reading.caller)


def test_a_task_that_does_not_fit_beside_the_caller_moves_for_free():
    sim = crowded(2)
    sim.submit(6, retries=0)
    sim.run(lambda *task: Cause.OUT_OF_MEMORY if task[3] == ("a:0",) else None)
    assert sim.outcomes == {(1, index): (1, index) for index in range(6)}
    assert len(sim.starts) > 6 and sim.quarantines == 0


def test_unless_it_is_pinned_there():
    sim = crowded(2)
    sim.submit(1, Resources(device="a:0"), retries=0)
    sim.run(lambda *_: Cause.OUT_OF_MEMORY)
    assert "calls the pool holds" in sim.outcomes[1, 0].message


@pytest.mark.parametrize("is_freed", [True, False])
def test_a_request_for_more_than_the_caller_leaves_fails_soon(is_freed):
    sim = crowded()
    for _ in range(3):
        sim.submit(1, Resources(gpu_memory="8GiB"))
    sim.wait(5)
    assert not sim.outcomes and "only 4GiB that others and the caller" in sim.notices[0]
    if is_freed:
        sim.tell(m.GpuObserved("a:0", GpuReading(15 * GIB, caller=GIB)))
    sim.wait(5)
    sim.run()
    assert not sim.unfinished() and len(sim.starts) == 3 * is_freed
    assert is_freed or "holds 12GiB of the 16GiB on GPU a:0" in sim.outcomes[3, 0].message


@pytest.mark.parametrize("cards", [1, 2])
def test_in_exclusive_process_mode_the_caller_has_the_card_to_itself(cards):
    sim = crowded(gpus("a", cards, exclusive_process=True), GpuReading(16 * GIB - 9, caller=9))
    sim.submit(2)
    sim.wait(10)
    sim.run()
    assert [start[3] for start in sim.starts] == [("a:1",)] * 2 * (cards - 1)
    assert cards == 2 or "holds all of GPU a:0" in sim.outcomes[1, 0].message


@pytest.mark.parametrize(
    ("processes", "uuids", "runs"), [(1, ["a0"], True), (2, ["a0"], False), (1, [], False)]
)
def test_in_a_container_the_caller_is_asked(processes, uuids, runs):
    reading = GpuReading(4 * GIB, foreign=(ForeignProcess(7),) * processes, attributed=False)
    sim = crowded(reading=reading)
    sim.submit(1)
    sim.wait(1)
    assert sim.answers == [m.AskCallersGpus(1)]
    sim.tell(m.CallerOnGpus(uuids), m.GpuObserved("a:0", reading))
    sim.run()
    assert bool(sim.starts) == runs


def test_a_retry_stops_waiting_for_memory_that_turns_out_to_be_the_callers():
    sim = crowded(reading=GpuReading(4 * GIB, attributed=False), gpu_policy="any")
    sim.submit(1, retries=1)
    sim.run(lambda *_: Cause.OUT_OF_MEMORY)
    assert len(sim.starts) == 1
    sim.tell(m.GpuObserved("a:0", AFTER_JAX))
    sim.wait(1)
    sim.run()
    assert sim.outcomes == {(1, 0): (1, 0)}
