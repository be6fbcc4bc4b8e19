"""The scheduler's answers to failures, to other people's processes, and to commands."""

from dataclasses import replace

import pytest

from charm_gpusched.base.model.attempts import Cause, Failure
from charm_gpusched.base.model.readings import ForeignProcess, GpuReading, MemoryReading
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.resources import PlacementGroup, Resources
from support.simulation import GIB, Simulation, gpus

COLLEAGUE = ForeignProcess(7, "ada", 4 * GIB)
MYSELF = ForeignProcess(8, "me", GIB // 2, same_user=True)


def states(sim):
    return [gpu["state"] for gpu in sim.engine.status(sim.now)["gpus"]]


def failures(sim):
    return {t[1]: o.cause for t, o in sim.outcomes.items() if isinstance(o, Failure)}


@pytest.mark.parametrize(
    ("cause", "attempts"),
    [
        (Cause.CRASH, 3),
        (Cause.OUT_OF_MEMORY, 3),
        (Cause.BROKEN_CONTEXT, 3),
        (Cause.RETRY_ON, 3),
        (Cause.ERROR, 1),
        (Cause.TIMEOUT, 1),
    ],
)
def test_what_is_retried(cause, attempts):
    sim = Simulation({"a": 2})
    sim.submit(1, retries=2)
    sim.run(lambda *_: cause)
    assert [start[2] for start in sim.starts] == list(range(attempts))
    assert failures(sim) == {0: cause}


def test_within_a_batch_only_the_running_task_is_blamed():
    sim = Simulation({"a": 1})
    sim.submit(500)
    sim.run(lambda _, index, *rest: Cause.CRASH if index == 250 else None, seconds=1e-5)
    assert failures(sim) == {250: Cause.CRASH}
    assert [start[1:3] for start in sim.starts] == [(index, 0) for index in range(500)]


def test_a_broken_context_replaces_the_runner_even_without_a_retry():
    sim = Simulation({"a": 1})
    sim.submit(2)
    sim.run(lambda _, index, *rest: None if index else Cause.BROKEN_CONTEXT)
    assert list(sim.processes) == [2]


def test_a_retry_waits_for_another_gpu():
    sim = Simulation({"a": 2})
    sim.submit(2, retries=1)
    sim.settle()
    sim.exit(sim.running()[1, 0], Cause.CRASH)
    sim.run()
    assert sim.starts[-1] == (1, 0, 1, ("a:1",))


def test_out_of_memory_gets_the_card_to_itself_and_then_the_largest():
    cards = [
        replace(gpu, memory=n * GIB) for gpu, n in zip(gpus("a", 3), (16, 40, 80), strict=True)
    ]
    sim = Simulation({"a": cards})
    sim.submit(1, Resources(gpus=0.5), retries=2)
    tried = []
    while sim.settle() or sim.busy():
        ((runner, process),) = sim.busy().items()
        tried.append((runner, process.spec.gpu_fraction, *process.spec.place.devices))
        sim.fail(runner, Cause.OUT_OF_MEMORY)
    assert tried == [(1, 0.5, "a:0"), (2, 1, "a:1"), (3, 1, "a:2")]


@pytest.mark.parametrize("relief", ["freed", "never"])
def test_out_of_memory_through_others_waits_instead_of_spending_retries(relief):
    sim = Simulation({"a": 1}, gpu_policy="any")
    sim.tell(m.GpuObserved("a:0", GpuReading(4 * GIB, foreign=(COLLEAGUE,))))
    sim.submit(1, retries=1)
    sim.run(lambda *_: Cause.OUT_OF_MEMORY)
    sim.wait(100)
    assert len(sim.starts) == 1 and "after others took it" in sim.notices[0]
    if relief == "freed":
        sim.tell(m.GpuObserved("a:0", GpuReading(16 * GIB)))
    else:
        sim.wait(600)
    sim.run(lambda _, __, attempt, ___: Cause.CRASH if attempt == 1 else None)
    assert sim.outcomes == {(1, 0): (1, 0)}


def test_a_gpu_that_fails_what_succeeds_elsewhere_is_quarantined():
    sim = Simulation({"a": 3})
    sim.submit(40, retries=1)
    sim.run(lambda *task: Cause.CRASH if task[3] == ("a:1",) else None)
    assert states(sim) == ["idle", "quarantined", "idle"] and not failures(sim)
    assert "a:1 is quarantined" in sim.notices[0]
    sim.control("resume", "1")
    assert states(sim) == ["idle"] * 3


def test_failures_on_a_quarantined_gpu_cost_no_retry():
    sim = Simulation({"a": 2})
    sim.submit(1, retries=1)
    sim.settle()
    sim.exit(1, Cause.CRASH)
    sim.settle()
    sim.tell(m.GpuObserved("a:0", GpuReading(fault="lost")))
    sim.run(lambda _, __, attempt, ___: Cause.CRASH if attempt == 1 else None)
    assert sim.outcomes == {(1, 0): (1, 0)}


def test_tasks_that_fail_everywhere_quarantine_nothing():
    sim = Simulation({"a": 3})
    sim.submit(30, retries=2)
    sim.run(lambda _, index, *rest: Cause.CRASH if index < 20 else None)
    assert states(sim) == ["idle"] * 3 and len(failures(sim)) == 20


def test_with_no_gpu_left_the_job_fails_with_the_reason():
    sim = Simulation({"a": 1})
    sim.submit(3)
    sim.settle()
    sim.tell(m.GpuObserved("a:0", GpuReading(fault="fell off the bus")))
    sim.run()
    assert all("fell off the bus" in sim.outcomes[1, index].message for index in range(3))


def test_a_group_is_retried_as_one_for_its_root_cause():
    sim = Simulation({"a": 3})
    sim.submit(1, PlacementGroup([Resources()] * 3), retries=1)
    sim.settle()
    sim.fail(1, Cause.ERROR)  # A bystander notices first: "connection reset".
    sim.exit(2, Cause.CRASH)
    sim.run()
    assert sim.outcomes == {(1, 0): [(1, 0)] * 3}
    assert [start[2] for start in sim.starts] == [0, 0, 0, 1, 1, 1]


def test_max_failures_cancels_the_rest():
    sim = Simulation({"a": 1})
    sim.submit(6, max_failures=2)
    sim.run(lambda _, index, *rest: Cause.ERROR if index % 2 else None)
    assert failures(sim) == {1: Cause.ERROR, 3: Cause.ERROR, 4: Cause.CANCELLED, 5: Cause.CANCELLED}


@pytest.mark.parametrize(("bad", "started"), [(range(99), 8), (range(7), 30), (range(1, 99), 30)])
def test_a_call_stops_early_only_if_its_first_tasks_all_fail(bad, started):
    sim = Simulation({"a": 1})
    sim.submit(30, stop_early=True)
    sim.run(lambda _, index, *rest: Cause.ERROR if index in bad else None)
    assert len(sim.starts) in (started, started + 1) and not sim.unfinished()


def test_a_host_short_of_memory_starts_nothing_then_stops_the_youngest():
    sim = Simulation({"a": 4})
    for _ in range(3):
        sim.submit(1)
        sim.now += 1
    sim.tell(m.MemoryObserved("a", MemoryReading(7 * GIB, 64 * GIB)))
    sim.submit(1)
    sim.settle()
    assert set(sim.running()) == {(1, 0), (2, 0), (3, 0)}
    sim.tell(m.MemoryObserved("a", MemoryReading(GIB, 64 * GIB, largest_runner=24 * GIB)))
    sim.settle()
    sim.tell(m.MemoryObserved("a", MemoryReading(30 * GIB, 64 * GIB)))
    sim.settle()
    assert set(sim.running()) == {(1, 0), (2, 0)}
    assert "task 3.0 was stopped" in sim.notices[0] and "memory='30GiB'" in sim.notices[0]
    sim.run()
    assert not failures(sim) and not sim.unfinished()


def test_a_shortage_that_is_not_ours_still_runs_one_task_at_a_time():
    sim = Simulation({"a": 2})
    sim.tell(m.MemoryObserved("a", MemoryReading(GIB, 64 * GIB)))
    sim.submit(3)
    sim.run(rounds=1)
    assert list(sim.running()) == [(1, 1)]


@pytest.mark.parametrize(
    ("reading", "allowed"),
    [
        (GpuReading(16 * GIB), "any free_memory no_own_process exclusive"),
        (GpuReading(GIB, own=15 * GIB), "any free_memory no_own_process exclusive"),
        (GpuReading(None), "any free_memory no_own_process exclusive"),
        (GpuReading(12 * GIB, foreign=(COLLEAGUE,)), "any no_own_process"),
        (GpuReading(15 * GIB, foreign=(MYSELF,)), "any free_memory"),
        (GpuReading(16 * GIB, other_run=True), "any free_memory"),
    ],
)
@pytest.mark.parametrize("policy", ["any", "free_memory", "no_own_process", "exclusive"])
def test_policies(policy, reading, allowed):
    sim = Simulation({"a": 1}, gpu_policy=policy)
    sim.tell(m.GpuObserved("a:0", reading))
    sim.submit(1)
    sim.settle()
    assert states(sim) == ["busy" if policy in allowed.split() else "occupied"]


def test_waiting_for_an_occupied_gpu_says_once_who_holds_it():
    sim = Simulation({"a": 1})
    sim.tell(m.GpuObserved("a:0", GpuReading(12 * GIB, foreign=(COLLEAGUE,))))
    sim.submit(1)
    sim.wait(2)
    sim.wait(2)
    (notice,) = sim.notices
    assert "only 75% free, used by process 7 of ada (4GiB)" in notice and "gpu_policy" in notice


def test_gpu_memory_replaces_the_free_test_and_respects_what_others_use():
    sim = Simulation({"a": 1})
    sim.tell(m.GpuObserved("a:0", GpuReading(9 * GIB, foreign=(COLLEAGUE,))))
    sim.submit(9, Resources(gpu_memory="4GiB"))
    sim.settle()
    assert len(sim.running()) == 2


@pytest.mark.parametrize("policy", ["free_memory", "exclusive"])
def test_runners_that_nvml_cannot_attribute_are_not_taken_for_foreign(policy):
    sim = Simulation({"a": 1}, gpu_policy=policy)
    sim.submit(3)
    sim.settle()
    sim.tell(m.GpuObserved("a:0", GpuReading(GIB, foreign=(ForeignProcess(9),), attributed=False)))
    sim.run()
    assert not sim.unfinished() and list(sim.processes) == [1]


def test_drain_is_answered_when_the_process_has_gone_and_costs_no_retry():
    sim = Simulation({"a": 2})
    sim.submit(1, retries=0)
    sim.settle()
    sim.control("drain", "a:0")
    sim.settle(exits=False)
    assert not sim.answers and len(sim.starts) == 1
    sim.run()
    assert sim.answers == [m.ControlAnswer(0, True, "Drained a:0.")]
    assert sim.starts[-1][3] == ("a:1",) and not failures(sim)


@pytest.mark.parametrize(("isolate", "graceful"), [(True, True), (False, False)])
def test_a_task_that_may_or_must_finish_makes_the_drain_pending(isolate, graceful):
    sim = Simulation({"a": 1})
    sim.submit(2, isolate=isolate)
    sim.settle()
    sim.control("drain", "a", graceful)
    (note,) = sim.answers
    assert note.pending and "task 1.0" in note.message
    assert ("isolate=False" in note.message) != isolate
    sim.run()
    sim.wait(2)
    assert sim.answers[-1].ok and sim.unfinished() == [(1, 1)] and not sim.processes
    assert "a:0 is drained" in sim.notices[-1]


def test_draining_one_rank_requeues_its_whole_group():
    sim = Simulation({"a": 3})
    sim.submit(1, PlacementGroup([Resources()] * 2), retries=0)
    sim.settle()
    sim.control("drain", "GPU-a-0")
    sim.run()
    assert sorted(start[3] for start in sim.starts[2:]) == [("a:1",), ("a:2",)]
    assert not failures(sim)


def test_a_result_that_crosses_its_cancellation_is_dropped():
    sim = Simulation({"a": 1})
    sim.submit(2)
    sim.settle()
    sim.finish(1)
    sim.control("cancel", "1.0")
    sim.run()
    assert failures(sim) == {0: Cause.CANCELLED} and sim.outcomes[1, 1] == (1, 1)
    assert sim.answers[0].ok


@pytest.mark.parametrize(
    ("verb", "target", "words"),
    [
        ("drain", "0", "could be any of a:0, b:0"),
        ("drain", "c:0\x1b[2J", "'c:0\\x1b[2J' is none of this run's GPUs: a:0, b:0"),
        ("cancel", "one", "no task id"),
        ("cancel", "1.7", "neither queued nor running"),
    ],
)
def test_a_bad_command_is_refused_and_harms_nothing(verb, target, words):
    sim = Simulation({"a": 1, "b": 1})
    sim.submit(2)
    sim.control(verb, target)
    sim.settle()
    assert not sim.answers[0].ok and words in sim.answers[0].message
    assert states(sim) == ["busy", "busy"]


@pytest.mark.parametrize(("verb", "cancelled"), [("check_queued", []), ("withdraw", [(1, 2)])])
def test_only_a_task_that_has_never_started_counts_as_queued(verb, cancelled):
    sim = Simulation({"a": 2})
    sim.submit(3)
    sim.settle()
    sim.control("drain", "a:1")
    sim.settle()
    for task in "1.0", "1.1", "1.2", "1.3":  # Running, queued again, queued, and unknown.
        sim.control(verb, task)
    sim.settle()
    assert [answer.ok for answer in sim.answers[1:]] == [False, False, True, False]
    assert list(sim.outcomes) == cancelled and list(sim.running()) == [(1, 0)]


def test_a_cancelled_task_is_no_failure():
    sim = Simulation({"a": 1})
    sim.submit(4, max_failures=1)
    sim.control("cancel", "1.2")
    assert sim.engine.status(0)["jobs"][0]["cancelled"] == 1
    sim.run()
    counts = sim.engine.status(sim.now)["tasks"]
    assert (counts["done"], counts["failed"], counts["cancelled"], counts["queued"]) == (3, 0, 1, 0)


def run_with_quick_failures(sim, fails):
    """A failure comes at once, while the other GPUs are still in their long tasks."""
    while sim.settle() or sim.busy():
        busy = sim.busy()
        failing = [r for r, p in busy.items() if fails(p.tasks[0][0], *p.spec.place.devices)]
        for runner in failing:
            sim.fail(runner, Cause.ERROR)
        if not failing:
            sim.now += 600
            for runner in busy:
                sim.finish(runner, 600)


def test_a_gpu_on_which_every_task_raises_at_once_does_not_drain_the_queue():
    sim = Simulation({"a": 4})
    sim.submit(100)
    run_with_quick_failures(sim, lambda _, gpu: gpu == "a:1")
    assert len(failures(sim)) == 2 and not sim.unfinished()
    assert sum(start[3] == ("a:1",) for start in sim.starts) <= 20
    assert "fails at once on GPU a:1" in sim.notices[0] and "a:1 is quarantined" in sim.notices[1]


@pytest.mark.parametrize("bad", [range(3, 6), range(3, 12), range(10, 70), range(3, 100)])
def test_a_stretch_of_bad_items_quarantines_nothing(bad):
    sim = Simulation({"a": 4})
    sim.submit(100)
    run_with_quick_failures(sim, lambda index, _: index in bad)
    assert states(sim) == ["idle"] * 4 and set(failures(sim)) == set(bad) and not sim.unfinished()
    assert max(start[2] for start in sim.starts) <= 1


def test_a_graceful_drain_does_not_start_a_group_that_has_yet_to_meet():
    sim = Simulation({"a": 3})
    sim.submit(1, PlacementGroup([Resources()] * 2))
    sim.control("drain", "a:0", graceful=True)
    sim.run()
    assert sorted(start[3] for start in sim.starts) == [("a:1",), ("a:2",)]


@pytest.mark.parametrize(
    ("used", "graphics", "state"),
    [(900, 900, "idle"), (900, 0, "occupied"), (2900, 900, "occupied"), (6000, 6000, "occupied")],
)
def test_a_desktop_does_not_count_against_min_free_percent(used, graphics, state):
    sim = Simulation({"a": gpus("a", 1, memory=8192)})
    sim.tell(m.GpuObserved("a:0", GpuReading(8192 - used, graphics=graphics)))
    assert states(sim) == [state]
