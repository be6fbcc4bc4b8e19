"""A pool whose SLURM jobs come and go: what it asks for, what it gives back, and when it stops."""

import pytest

from charm_gpusched.base.model.attempts import Cause, Failure
from charm_gpusched.base.model.cluster import names_host
from charm_gpusched.base.model.readings import GpuReading
from charm_gpusched.base.model.slurm_jobs import SlurmEnd
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.resources import PlacementGroup, Resources
from support.simulation import Simulation, steps_in_the_scheduler
from support.slurm_simulation import SlurmSimulation

NO_FAULT = [SlurmEnd.TIME_LIMIT, SlurmEnd.PREEMPTED, SlurmEnd.CANCELLED, SlurmEnd.RELEASED]


def started(tasks, most=16, request=None, call=None, **machine):
    """A pool with one call, whose first job has just begun."""
    sim = SlurmSimulation(most, **machine)
    sim.submit(tasks, request, **call or {})
    sim.pass_time(1)
    sim.start(1)
    return sim


def start_next(sim, **job):
    """Wait for a request, and grant it."""
    while not (asked := [number for number, state in sim.states().items() if state == "asked"]):
        assert sim.now < 10_000, "no job was asked for"
        sim.pass_time(1)
    sim.start(asked[0], **job)
    return asked[0]


def finish_one(sim, seconds=1, **how):
    sim.pass_time(seconds)
    sim.finish(next(iter(sim.busy())), seconds, **how)
    sim.settle()


def failures(sim):
    return [outcome for outcome in sim.outcomes.values() if isinstance(outcome, Failure)]


def logged(sim, event):
    return [entry for entry in sim.log if entry["event"] == event]


def note(sim):
    return sim.status()["allocations"]["note"]


# One job, from its request to its end.


def test_a_job_is_asked_for_runs_the_tasks_and_is_given_back():
    sim = SlurmSimulation(16, limit=600, idle_timeout=30)
    sim.pass_time(5)
    assert not sim.asked
    sim.submit(1)
    sim.pass_time(1)
    sim.queue(1)
    assert sim.status()["waiting"][0]["reason"] == "Resources() waits for a SLURM job"
    sim.grant(1)
    sim.join(1)
    sim.pass_time(10)
    assert not sim.processes
    sim.begin(1)
    sim.settle()
    finish_one(sim, 10)
    row = {"allocation": 1, "job": "1", "state": "running", "reason": None, "seconds_left": 580}
    jobs = [row | {"hosts": ["a@1"], "gpus": 1}]
    assert sim.status()["allocations"] == {"most": 16, "note": None, "jobs": jobs}
    assert [(gpu["id"], gpu["busy_share"]) for gpu in sim.status()["gpus"]] == [("a@1:0", 0.5)]
    sim.pass_time(29)
    assert sim.states() == {1: "running"}
    sim.pass_time(3)
    assert not sim.jobs and not sim.status()["gpus"] and len(sim.engine._state.health.hosts) == 1
    changes = logged(sim, "allocation")
    states = "asked queued starting starting running ending ended"
    assert [entry["state"] for entry in changes] == states.split()
    assert changes[3]["gpus"] == [{"id": "a@1:0", "uuid": "GPU-a@1-0", "name": ""}]
    assert changes[-1]["how"] == "released"
    assert sim.notices == [
        "SLURM job 1 waits in the queue: Priority.",
        "SLURM job 1 was given back, as it was idle.",
    ]


def test_a_pool_without_allocations_has_no_such_status():
    assert "allocations" not in Simulation({"a": 1}).engine.status(0)


def test_hosts_may_join_before_the_news_of_the_queue_and_the_grant():
    sim = SlurmSimulation(1, limit=100)
    sim.submit(1)
    sim.pass_time(1)
    sim.join(1)
    sim.begin(1)
    sim.queue(1)
    sim.grant(1)
    (row,) = sim.status()["allocations"]["jobs"]
    assert (row["job"], row["state"], row["seconds_left"]) == ("1", "running", 100)


@pytest.mark.parametrize(
    ("name", "matches"),
    [("a", True), ("a.site", True), ("a@12", True), ("A.site@12", True), ("a@1", False)],
)
def test_a_user_may_leave_the_job_out_of_a_hosts_name(name, matches):
    assert names_host(name, "a.site@12") is matches


def test_pins_and_drains_name_a_gpu_without_its_job():
    sim = started(1, request=Resources(device="a:1"), layout={"a": 2})
    assert sim.devices_of(1, 0) == ("a@1:1",)
    sim.control("drain", "a:1", graceful=True)
    sim.end(1, SlurmEnd.PREEMPTED)
    assert sim.answers[-1].message == "Drained a@1:1."


# Demand.


def test_until_a_job_has_joined_each_request_waits_for_slurms_answer_to_the_last():
    sim = SlurmSimulation(16)
    sim.submit(100)
    for number in 1, 2, 3, 4:
        sim.pass_time(10)
        assert len(sim.asked) == number
        sim.queue(number)
    sim.pass_time(10)
    assert len(sim.asked) == 4 and len(sim.notices) == 1


@pytest.mark.parametrize(
    ("tasks", "request_", "call", "jobs"),
    [
        (4, Resources(), {}, 1),
        (9, Resources(), {}, 3),
        (9, Resources(gpus=0.5), {}, 2),
        (3, PlacementGroup([Resources()] * 3), {}, 3),
        (100, Resources(), {"ncores": 6}, 2),
        (100, Resources(), {}, 5),
    ],
)
def test_it_asks_for_as_many_jobs_as_the_waiting_tasks_fill(tasks, request_, call, jobs):
    sim = started(tasks, 5, request_, call, layout={"a": 4})
    for _ in range(5):
        sim.pass_time(5)
        for number in [number for number, job in sim.jobs.items() if not job.hosts]:
            sim.start(number)
    assert len(sim.asked) == jobs


def test_many_small_calls_count_like_one_large_one():
    sim = started(1)
    for _ in range(3):
        sim.submit(1)
    sim.pass_time(10)
    assert len(sim.asked) == 4


def test_throttled_tasks_ask_for_nothing():
    sim = SlurmSimulation(16)
    sim.submit(100)
    sim.tell(m.JobThrottled(1, 2))
    start_next(sim)
    sim.pass_time(10)
    assert len(sim.asked) == 2


def test_a_long_task_that_waits_inside_a_runner_keeps_its_job_in_the_queue():
    sim = started(3, call={"prefetch": True})
    finish_one(sim, 10)
    sim.pass_time(10)
    assert sim.states() == {1: "running", 2: "asked"}
    sim.start(2)
    assert sim.devices_of(1, 2) == ("a@2:0",)


@pytest.mark.parametrize(
    "event", [m.Shutdown(), m.JobCancelled(2), m.ControlRequest(None, "cancel", "2.2")]
)
def test_a_cancelled_task_that_is_still_inside_a_runner_asks_for_nothing(event):
    sim = started(1)
    sim.run()
    sim.submit(3, prefetch=True)
    finish_one(sim)
    sim.tell(event)
    for _ in range(10):
        sim.wait(1)  # The worker does not answer.
    assert len(sim.asked) == 1


def test_queued_jobs_are_withdrawn_when_the_tasks_have_gone():
    sim = started(3)
    sim.pass_time(5)
    sim.queue(2)
    sim.run()
    sim.pass_time(4)
    assert len(sim.asked) == 3 and sim.states() == {1: "running"}


def test_a_job_that_is_granted_while_it_is_withdrawn_gets_no_task():
    sim = started(2)
    sim.pass_time(5)
    sim.run()
    for _ in range(4):
        sim.wait(1)
    assert sim.jobs[2].is_released
    sim.submit(2)
    sim.start(2)
    assert len(sim.running()) == 1


def test_demand_that_flickers_asks_for_nothing():
    sim = started(1, idle_timeout=0)
    for _ in range(30):
        sim.submit(2)
        sim.pass_time(1)
        sim.run(seconds=0)
        sim.pass_time(1)
    assert sim.states() == {1: "running"} and len(sim.asked) == 1


def test_demand_in_bursts_does_not_submit_and_cancel_in_a_loop():
    sim = started(1)
    for _ in range(20):
        sim.run()
        sim.pass_time(30)
        sim.submit(2)
        sim.pass_time(10)
    assert len(sim.asked) == 4


def test_runners_exit_before_their_job_is_released():
    sim = started(1, idle_timeout=10)
    sim.run()
    sim.wait(10)
    sim.settle(exits=False)
    sim.wait(1)
    assert sim.states() == {1: "ending"} and not sim.jobs[1].is_released
    sim.pass_time(2)
    assert not sim.jobs


def test_a_job_stays_until_its_results_are_fetched():
    sim = started(1, idle_timeout=10)
    sim.finish(1, large=True)
    sim.deliver_event(sim.processes[1].pe)
    sim.wait(100)
    assert sim.states() == {1: "running"}
    sim.pass_time(3)
    assert not sim.jobs and not sim.unfinished()


def test_a_request_that_no_job_fits_waits_for_the_first_and_then_fails():
    sim = SlurmSimulation(16, idle_timeout=5)
    sim.submit(3, Resources(gpus=2))
    sim.pass_time(100)
    assert not sim.outcomes
    sim.start(1)
    sim.pass_time(10)
    sim.submit(1, Resources(gpus=2))
    assert [failure.cause for failure in failures(sim)] == [Cause.UNSCHEDULABLE] * 4
    assert "the most that any host has is 1 GPU" in failures(sim)[-1].message
    assert len(sim.asked) == 1 and not sim.jobs and not note(sim)


def test_a_request_that_an_earlier_job_fitted_waits_for_another_like_it():
    sim = started(1, request=Resources(gpus=2), layout={"a": 2}, idle_timeout=5)
    sim.end(1, SlurmEnd.PREEMPTED)
    start_next(sim, layout={"b": 1})
    start_next(sim)
    assert sim.devices_of(1, 0) == ("a@3:0", "a@3:1")


def test_a_group_stays_within_one_job():
    sim = started(4, layout={"a": 1, "b": 1})
    start_next(sim)
    sim.submit(1, PlacementGroup([Resources()] * 2, "SPREAD"))
    for index in 0, 2:
        sim.finish(sim.running()[1, index])
    sim.settle()
    assert (2, 0) not in sim.running()
    sim.finish(sim.running()[1, 3])
    sim.settle()
    assert {p.spec.place.host for p in sim.busy().values() if p.job == 2} == {"a@2", "b@2"}
    sim.submit(1, PlacementGroup([Resources()] * 3))
    sim.run()
    assert sim.outcomes[3, 0].cause is Cause.UNSCHEDULABLE


# Blame.


@pytest.mark.parametrize("how", NO_FAULT)
@pytest.mark.parametrize("hears_of_pes_first", [False, True])
@pytest.mark.parametrize("request_", [Resources(), PlacementGroup([Resources()] * 2)])
def test_the_end_of_a_job_costs_a_task_nothing(how, hears_of_pes_first, request_):
    sim = started(1, request=request_, layout={"a": 1, "b": 1})
    for number in range(1, 6):
        sim.pass_time(100)
        sim.notices.clear()
        if hears_of_pes_first:
            sim.kill(number)
        sim.settle()
        sim.wait(1)
        sim.saved[1, 0] = f"step {number}"
        sim.tell(m.JobThrottled(1, 0))  # Or the call fails when its only job is cancelled.
        sim.end(number, how)
        (notice,) = sim.notices
        assert notice.endswith("That interrupts 1 task.")
        sim.control("resume", "allocations")
        sim.tell(m.JobThrottled(1, None))
        start_next(sim)
    sim.run()
    assert not failures(sim) and not sim.unfinished()
    assert {entry["outcome"] for entry in logged(sim, "attempt")} == {"interrupted"}
    assert not sim.status()["tasks"]["retries"] and not sim.status()["lost"]
    assert not logged(sim, "lost") and not logged(sim, "gpu")


def test_an_interrupted_attempt_is_logged_in_unix_time():
    sim = started(1)
    sim.now += 20
    sim.tell(m.Tick(5000))
    sim.end(1, SlurmEnd.PREEMPTED)
    assert [(entry["start"], entry["end"]) for entry in logged(sim, "attempt")] == [(4980, 5000)]


def test_a_lost_worker_counts_once_its_job_proves_to_go_on():
    sim = started(1, layout={"a": 4})
    for _ in range(3):
        sim.lose(sim.processes[sim.running()[1, 0]].pe)
        sim.settle()
    assert sim.running() and not sim.notices
    sim.pass_time(12)
    assert "3 workers that were lost" in sim.outcomes[1, 0].message and not sim.running()
    assert len(sim.status()["lost"]) == 3 and "is lost: it was unplugged" in sim.notices[0]


def test_a_task_that_kills_its_jobs_only_worker_fails_after_three_jobs():
    sim = started(1)
    for number in 1, 2, 3:
        sim.pass_time(100)
        sim.lose(sim.processes[sim.running()[1, 0]].pe)
        sim.pass_time(5)
        assert number not in sim.jobs
        if number < 3:
            start_next(sim)
    assert "3 workers that were lost" in sim.outcomes[1, 0].message


def test_results_that_go_with_a_preempted_job_cost_nothing():
    sim = started(1)
    for number in 1, 2, 3, 4:
        (runner,) = sim.busy()
        sim.finish(runner, large=True)
        sim.deliver_event(sim.processes[runner].pe)
        sim.end(number, SlurmEnd.PREEMPTED)
        start_next(sim)
    sim.run()
    assert sim.outcomes == {(1, 0): (1, 0)}


def test_a_groups_result_runs_again_if_only_an_early_rank_had_kept_its_part():
    sim = started(1, request=PlacementGroup([Resources()] * 2), layout={"a": 2})
    first, last = sim.busy()
    sim.finish(first, large=True)
    sim.pass_time(2)
    sim.finish(last)
    sim.deliver_event(sim.processes[last].pe)
    sim.end(1, SlurmEnd.PREEMPTED)
    start_next(sim)
    sim.run()
    assert not sim.unfinished()


def test_a_retry_outlives_the_job_on_which_the_task_had_failed():
    sim = started(1, call={"retries": 2})
    sim.fail(1, Cause.RETRY_ON)
    sim.settle()
    sim.end(1, SlurmEnd.PREEMPTED)
    start_next(sim)
    sim.run(lambda job, index, attempt, devices: Cause.RETRY_ON if attempt == 2 else None)
    assert sim.outcomes == {(1, 0): (1, 0)}


# Time.


@pytest.mark.parametrize("call", [{}, {"prefetch": True}, {"chunksize": 10}])
def test_no_task_starts_that_would_not_end_in_time(call):
    sim = SlurmSimulation(1, limit=100)
    sim.queue_seconds = 5
    sim.map("model", 9, 30, **call)
    sim.play()
    assert len(sim.starts) == 9 and len(sim.asked) == 3
    assert "too little time left" in sim.notices[-1] and not note(sim)


def test_a_job_with_little_time_left_still_takes_short_tasks():
    sim = started(3, 1, limit=100)
    sim.submit(1, priority=-1)
    finish_one(sim, 60)
    assert list(sim.running()) == [(2, 0)]
    assert sim.status()["waiting"][0]["reason"].endswith("a SLURM job with enough time left")


def test_a_fresh_job_takes_a_task_that_is_expected_to_outlast_it():
    sim = started(2, 1, limit=100)
    finish_one(sim, 90)
    start_next(sim, limit=50)
    assert sim.devices_of(1, 1) == ("a@2:0",)


@pytest.mark.parametrize("hears_of_pes_first", [False, True])
@pytest.mark.parametrize("has_saved", [False, True])
def test_a_task_that_is_cut_off_and_has_not_saved_waits_for_a_fresh_job(
    has_saved, hears_of_pes_first
):
    sim = started(2, limit=100)
    start_next(sim, limit=1000)
    sim.pass_time(110)
    sim.control("cancel", "1.1")
    sim.saved[1, 0] = "weights" * has_saved
    if hears_of_pes_first:
        sim.kill(1)
    sim.settle()
    sim.end(1, SlurmEnd.TIME_LIMIT)
    sim.settle()
    assert bool(sim.running()) is has_saved
    if not has_saved:
        start_next(sim)
        assert sim.devices_of(1, 0) == ("a@3:0",)


def test_a_short_task_that_is_cut_off_by_chance_needs_no_fresh_job():
    sim = started(3, limit=1000)
    start_next(sim)
    sim.pass_time(200)
    sim.finish(sim.running()[1, 0], 2)
    sim.finish(sim.running()[1, 1], 2)
    sim.pass_time(1)
    sim.end(1, SlurmEnd.TIME_LIMIT)
    sim.settle()
    assert sim.devices_of(1, 2) == ("a@2:0",)


@pytest.mark.parametrize("load_seconds", [0, 40])
@pytest.mark.parametrize("checkpoint", [None, "results"])
def test_a_task_that_wastes_two_whole_jobs_fails(checkpoint, load_seconds):
    sim = SlurmSimulation(1, limit=100, load_seconds=load_seconds)
    sim.queue_seconds = 5
    sim.map("model", 1, 500, checkpoint=checkpoint, retries=3)
    sim.play()
    (failure,) = failures(sim)
    assert failure.cause is Cause.TIMEOUT and len(sim.starts) == 2
    assert "longer --time" in failure.message and "context().directory" in failure.message
    assert ("checkpoint=" in failure.message) is (checkpoint is None)


def test_saving_in_every_other_job_keeps_a_task_going():
    sim = started(1, limit=100)
    for number in range(1, 9):
        sim.pass_time(100)
        sim.saved[1, 0] = "step" * (number // 2)
        sim.end(number, SlurmEnd.TIME_LIMIT)
        start_next(sim)
    assert sim.running()


# No flood.


def refuse_all(sim, seconds):
    for _ in range(seconds):
        sim.pass_time(1)
        for number in [number for number, job in sim.jobs.items() if not job.hosts]:
            sim.end(number, SlurmEnd.REFUSED, "SLURM says: invalid partition.")


def test_three_refusals_with_growing_waits_stop_the_pool_until_it_is_resumed():
    sim = SlurmSimulation(16)
    sim.submit(100)
    refuse_all(sim, 5)
    assert note(sim) == "SLURM says: invalid partition. The pool asks for no other job for 11 s."
    refuse_all(sim, 500)
    assert sim.asked == [1, 16, 76] and len(sim.notices) == 3
    sim.submit(1)
    assert not sim.unfinished()
    for message in note(sim), sim.notices[-1], failures(sim)[0].message, failures(sim)[-1].message:
        assert "invalid partition" in message and "resume allocations" in message
    sim.control("resume", "allocations")
    assert sim.answers[-1].ok and not note(sim)
    sim.submit(1)
    start_next(sim)
    assert sim.running()


def test_requests_that_fail_together_are_one_strike():
    sim = started(100)
    sim.pass_time(5)
    refuse_all(sim, 10)
    assert len(sim.asked) == 5 and len(sim.notices) == 1
    refuse_all(sim, 500)
    assert len(sim.asked) == 7 and "stopped asking" in note(sim) and not sim.outcomes


@pytest.mark.parametrize("how", [SlurmEnd.FAILED, SlurmEnd.TIME_LIMIT, SlurmEnd.RELEASED])
def test_jobs_that_end_before_they_start_are_strikes(how):
    sim = SlurmSimulation(16)
    sim.submit(100)
    for _ in range(500):
        sim.pass_time(1)
        for number in list(sim.jobs):
            sim.grant(number)
            sim.end(number, how)
    assert len(sim.asked) == 3 and len(failures(sim)) == 100


@pytest.mark.parametrize("limit", [100, 10_000])
def test_jobs_whose_gpus_are_broken_are_strikes(limit):
    sim = SlurmSimulation(16, limit=limit)
    sim.submit(100)
    for _ in range(1500):
        sim.pass_time(1)
        for number in [number for number, job in sim.jobs.items() if not job.hosts]:
            sim.grant(number)
            sim.join(number)
            sim.tell(m.GpuObserved(f"a@{number}:0", GpuReading(fault="it fell off the bus")))
            sim.begin(number)
        assert len(sim.jobs) <= 4
    assert len(sim.asked) <= 16 and len(failures(sim)) == 100
    assert "could run none of the tasks" in failures(sim)[0].message


def test_a_slow_setup_that_fails_in_every_new_job_is_no_work():
    sim = started(100, 1, idle_timeout=10, load_seconds=1000)
    finish_one(sim)
    sim.end(1, SlurmEnd.PREEMPTED)
    for _ in range(3):
        start_next(sim)
        while sim.busy():
            sim.pass_time(30)
            sim.fail(next(iter(sim.busy())), Cause.SETUP)
            sim.settle()
    sim.pass_time(20)
    assert len(sim.asked) == 4 and len(failures(sim)) == 99


def test_only_work_in_a_job_that_was_asked_for_since_clears_the_strikes():
    sim = started(100, 3)
    refuse_all(sim, 20)
    finish_one(sim)
    assert len(sim.notices) == 2 and note(sim)
    number = start_next(sim)
    sim.finish(max(sim.busy()))
    sim.settle()
    refuse_all(sim, 500)
    assert len(sim.asked) == number + 3


@pytest.mark.parametrize("how", [SlurmEnd.TIME_LIMIT, SlurmEnd.PREEMPTED])
def test_a_sites_cap_of_one_job_does_not_end_a_sweep(how):
    sim, number = started(100), 1
    for _ in range(3):
        finish_one(sim)
        refuse_all(sim, 200)
        finish_one(sim)
        assert "stopped asking" in note(sim)
        sim.end(number, how)
        number = start_next(sim)
    sim.run()
    assert len(sim.outcomes) == 100 and not failures(sim)


def test_the_first_job_is_the_only_one_until_it_is_seen_to_wait():
    sim = SlurmSimulation(16)
    sim.submit(100)
    sim.pass_time(1)
    sim.queue(1, reason="")
    sim.pass_time(1)
    assert len(sim.asked) == 1
    sim.queue(1)
    sim.pass_time(1)
    assert len(sim.asked) == 2


def test_a_cancelled_job_is_not_replaced_even_while_the_cause_is_unknown():
    sim = started(2)
    start_next(sim)
    sim.kill(2)
    sim.tell(m.HostSilent("a@2", True))
    for _ in range(30):
        sim.wait(1)
        sim.settle()
    sim.end(2, SlurmEnd.CANCELLED)
    sim.pass_time(500)
    assert len(sim.asked) == 2 and "at most 1 job, until" in note(sim)
    sim.end(1, SlurmEnd.PREEMPTED)
    sim.end(start_next(sim), SlurmEnd.CANCELLED)
    assert len(failures(sim)) == 2 and "resume allocations" in failures(sim)[0].message


# Scale.


def test_cost_and_status_do_not_grow_with_the_jobs_that_have_ended():
    def cost_after(jobs):
        sim = started(1000, 1)
        for number in range(1, jobs):
            finish_one(sim)
            sim.end(number, SlurmEnd.PREEMPTED)
            start_next(sim)
        sim.pass_time(1)
        assert len(sim.status()["gpus"]) == len(sim.states()) == 1
        return steps_in_the_scheduler(lambda: (sim.wait(1), sim.status()))

    assert cost_after(100) == cost_after(3)


@pytest.mark.slow
def test_500_jobs_at_once_stay_busy_through_their_time_limits():
    sim = SlurmSimulation(500, limit=50)
    sim.queue_seconds = 0.25
    sim.check = lambda: None  # It looks at every GPU after each command.
    sim.map("model", 1400, 24)
    sim.play(until=45)
    assert len(sim.running()) == 500
    sim.play(until=70)
    ended = len(sim.asked) - len(sim.jobs)
    assert ended > 250 and ended * 2 * 24 / sim.granted_seconds > 0.95
    sim.play()
    assert len(sim.starts) == len(sim.outcomes) == 1400 and not failures(sim)
