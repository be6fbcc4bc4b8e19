"""Random orders of events. The simulation itself checks ownership and budgets at every step."""

import os
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from charm_gpusched.core import messages as m
from charm_gpusched.core.readings import GpuReading, MemoryReading
from charm_gpusched.core.resources import STRATEGIES, WHOLE, PlacementGroup, Resources
from support.simulation import GIB, Simulation

BUNDLES = [
    Resources(),
    Resources(gpus=2),
    Resources(gpus=0.5),
    Resources(gpus=1 / 3, cpus=1),
    Resources(gpu_memory="5GiB"),
    Resources(gpus=0, cpus=3),
    Resources(gpus=0, memory="40GiB"),
    Resources(cpus=8, memory="20GiB"),
    Resources(device="a:0"),
]
bundles = st.sampled_from(BUNDLES)
groups = st.builds(
    PlacementGroup, st.lists(bundles, min_size=1, max_size=3), st.sampled_from(STRATEGIES)
)
jobs = st.fixed_dictionaries(
    {
        "count": st.integers(0, 30),
        "requests": st.lists(bundles | bundles | groups, min_size=1, max_size=3),
        "retries": st.integers(0, 2),
        "ncores": st.none() | st.integers(1, 3),
        "chunksize": st.none() | st.just(4),
        "maxtasksperchild": st.none() | st.integers(1, 3),
        "max_failures": st.none() | st.just(3),
        "setup": st.sampled_from(["", "model"]),
        "caller_computes": st.booleans(),
    }
)
layouts = st.sampled_from([{"a": 1}, {"a": 4}, {"a": 2, "b": 2}, {"a": 3, "b": 1, "c": 0}])
examples = settings(
    max_examples=int(os.environ.get("PROPERTY_EXAMPLES", 120)), derandomize=True, deadline=None
)


def submit(sim, count, requests, **spec):
    return sim.submit(count, lambda index: requests[index % len(requests)], **spec)


def ordinary_steps(sim, chance):
    seconds = chance.choice([1e-5, 1e-5, 0.01, 1])
    finishes = [lambda runner=runner: sim.finish(runner, seconds) for runner in sim.busy()]
    return 2 * sim.wire_steps() + sim.exit_steps() + finishes


def mishap(sim, chance):
    device = chance.choice(sim.cluster.devices)
    free = chance.choice([1, 16 * GIB])
    job, index = chance.choice(list(sim.requests) or [(1, 0)])
    steps = [
        lambda: sim.control("drain", device.id, chance.random() < 0.5),
        lambda: sim.control("resume", device.id),
        lambda: sim.control("cancel", f"{job}.{index}"),
        lambda: sim.tell(m.GpuObserved(device.id, GpuReading(free))),
        lambda: sim.tell(m.MemoryObserved(device.host, MemoryReading(free, 64 * GIB))),
        lambda: sim.wait(chance.choice([0.2, 400])),
    ]
    if chance.random() < 0.1:
        steps.append(lambda: sim.tell(m.JobCancelled(job)))
        steps.append(lambda: sim.tell(m.GpuObserved(device.id, GpuReading(fault="lost"))))
    if sim.processes:
        victim = chance.choice(list(sim.processes))
        steps.append(lambda: sim.exit(victim, m.Cause.CRASH))
    if sim.busy():
        runner = chance.choice(list(sim.busy()))
        causes = [m.Cause.ERROR, m.Cause.OUT_OF_MEMORY, m.Cause.BROKEN_CONTEXT, m.Cause.RETRY_ON]
        steps += [lambda: sim.fail(runner, chance.choice(causes))] * 3
        steps += [lambda: sim.exit(runner, m.Cause.TIMEOUT), lambda: sim.give_back(runner)]
    chance.choice(steps)()


def play(sim, planned, chance, mishap_rate):
    for _ in range(600):
        sim.now += 0.01
        if planned and chance.random() < 0.05:
            submit(sim, **planned.pop())
        elif chance.random() < mishap_rate:
            mishap(sim, chance)
        elif steps := ordinary_steps(sim, chance):
            chance.choice(steps)()


def assert_books_are_clear(sim):
    sim.wait(1000)
    sim.settle()
    state = sim.engine.state
    assert not sim.processes and not state.jobs and not state.fleet.runners
    assert all(
        card.free_share == WHOLE and not card.booked_bytes for card in state.live.cards.values()
    )
    for account in state.live.hosts.values():
        assert account.free_bytes == account.host.memory and not account.health.working
        assert account.free_cpu_units == account.host.cpus * WHOLE


@examples
@given(layouts, st.lists(jobs, min_size=1, max_size=4), st.integers(0, 10**6))
def test_everything_feasible_runs_once_without_a_tick(layout, planned, seed):
    sim = Simulation(layout)
    play(sim, [job | {"max_failures": None} for job in planned], random.Random(seed), 0)
    sim.run()
    assert not sim.unfinished()
    starts = [start[:2] for start in sim.starts]
    for task, outcome in sim.outcomes.items():
        request = sim.requests[task]
        if isinstance(outcome, m.Failure):
            assert outcome.cause is m.Cause.UNSCHEDULABLE and request != Resources()
        else:
            is_group = isinstance(request, PlacementGroup)
            assert outcome == ([task] * len(request.bundles) if is_group else task)
            assert starts.count(task) == len(request.bundles)
    assert_books_are_clear(sim)


@examples
@given(layouts, st.lists(jobs, min_size=1, max_size=4), st.integers(0, 10**6))
def test_every_task_ends_exactly_once_whatever_happens(layout, planned, seed):
    sim = Simulation(layout)
    play(sim, list(planned), random.Random(seed), 0.12)
    sim.settle()
    for device in sim.cluster.devices:
        sim.tell(m.GpuObserved(device.id, GpuReading(16 * GIB)))
        sim.tell(m.MemoryObserved(device.host, MemoryReading(60 * GIB, 64 * GIB)))
        sim.control("resume", device.id)
    sim.run()
    assert not sim.unfinished()
    for task, outcome in sim.outcomes.items():
        assert isinstance(outcome, m.Failure) or task in (outcome, outcome[0])
    assert_books_are_clear(sim)
