"""Any order of calls, messages and mishaps. A failure shrinks to the few steps that cause it.

The simulation checks ownership, budgets, `ncores` and drains at every step, from the workers' side.
Here each outcome is compared with what was done to its task. STATE_MACHINE_RUNS runs more.
"""

import os
import sys
from collections import defaultdict
from math import inf

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from charm_gpusched.base.model.attempts import Cause, Failure
from charm_gpusched.base.model.readings import GpuReading, MemoryReading
from charm_gpusched.base.model.slurm_jobs import SlurmEnd
from charm_gpusched.scheduler import engine, resources
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.allocations import brakes, record, scaling, time_limits
from charm_gpusched.scheduler.placement import balance, dispatch, starting
from charm_gpusched.scheduler.placement.fitting import why_never
from charm_gpusched.scheduler.policy import losses, retries
from charm_gpusched.scheduler.resources import STRATEGIES, PlacementGroup, Resources
from charm_gpusched.scheduler.state import health, jobs, ledger, tasks
from support.simulation import GIB, Simulation
from support.slurm_simulation import SlurmSimulation

ONE_GPU = [Resources(), Resources(device="a:0"), Resources(cpus=8, memory="20GiB")]
BUNDLES = [
    *ONE_GPU,
    Resources(gpu_memory="5GiB"),
    Resources(gpus=0.25, gpu_memory="7GiB"),
    Resources(gpus=2),
    Resources(gpus=0.5),
    Resources(gpus=1 / 3, cpus=1),
    Resources(gpus=0, cpus=3),
    Resources(gpus=0, memory="40GiB"),
]
RETRIED = {Cause.CRASH, Cause.OUT_OF_MEMORY, Cause.BROKEN_CONTEXT, Cause.RETRY_ON}

bundles = st.sampled_from(BUNDLES)
groups = st.builds(
    PlacementGroup, st.lists(bundles, min_size=1, max_size=3), st.sampled_from(STRATEGIES)
)
common = {
    "retries": st.integers(0, 2),
    "ncores": st.none() | st.integers(1, 3),
    "max_failures": st.none() | st.integers(1, 3),
    "setup_key": st.sampled_from(["", "model", "other model"]),
    "priority": st.sampled_from([0, 0, 1, -1]),
}
in_runners = st.fixed_dictionaries(
    {
        "requests": st.lists(bundles | bundles | groups, min_size=1, max_size=3),
        "chunksize": st.none() | st.just(4),
        "maxtasksperchild": st.none() | st.integers(1, 3),
        "prefetch": st.booleans(),
        **common,
    }
)
in_pes = st.fixed_dictionaries(
    {
        "requests": st.lists(st.sampled_from(ONE_GPU), min_size=1, max_size=2),
        "isolate": st.just(False),
        **common,
    }
)
calls = in_runners | in_runners | in_pes
picks = st.integers(0, 30)
counts = st.integers(0, 12)


def pick(choices, number):
    return list(choices)[number % len(choices)]


def running(condition=lambda self: True):
    return precondition(lambda self: not self.is_shut_down and condition(self))


class Pool(RuleBasedStateMachine):
    @initialize(
        layout=st.sampled_from([{"a": 1}, {"a": 4}, {"a": 2, "b": 2}, {"a": 3, "b": 1, "c": 0}]),
        first=calls,
    )
    def start(self, layout, first):
        self.begin(Simulation(layout), first)

    def begin(self, sim, first):
        self.sim = sim
        self.requests = {}
        self.injected = defaultdict(dict)
        """For each task, the causes of failure that each of its attempts met."""
        self.cancelled = set()
        self.failed_setups = set()
        self.children = {}
        """For each suspended runner, the job that its task waits for."""
        self.ever_lost = 0
        self.crashed_at_start = self.was_crowded = self.is_shut_down = False
        self.checked = 0
        self.submit(first, 8, closed=True)
        self.sim.settle()

    # Callers.

    @running()
    @rule(call=calls, count=counts, closed=st.booleans())
    def call(self, call, count, closed):
        self.submit(call, count, closed)

    def submit(self, call, count, closed, nesting=0):
        spec = dict(call)
        requests, priority = spec.pop("requests"), spec.pop("priority")
        job = self.sim.open(nesting=nesting, **spec)
        self.requests[job] = lambda index: requests[index % len(requests)]
        self.sim.add(job, count, self.requests[job], priority=priority)
        if closed:
            self.sim.close(job)
        return job

    @running(lambda self: self.sim.open_jobs)
    @rule(which=picks, count=counts, close=st.booleans())
    def add_to_an_open_job(self, which, count, close):
        job = pick(sorted(self.sim.open_jobs), which)
        self.sim.add(job, count, self.requests[job])
        if close:
            self.sim.close(job)

    @running()
    @rule(call=in_runners, count=counts, expected=counts, is_awaited=st.booleans())
    def open_a_stage(self, call, count, expected, is_awaited):
        job = self.submit(call, 0, closed=False)
        self.sim.tell(m.StageOpened(job, self.requests[job](0)), m.TasksExpected(job, expected))
        self.sim.add(job, count // 6, self.requests[job])
        if is_awaited:
            self.sim.tell(m.StageAwaited())

    @running(lambda self: self.in_pes())
    @rule(which=picks, call=calls, count=counts)
    def call_from_a_task(self, which, call, count):
        runner = pick(self.in_pes(), which)
        nesting = self.sim.specs[self.sim.processes[runner].job].nesting + 1
        self.children[runner] = self.submit(call, count, True, nesting)
        self.sim.suspend(runner)
        self.sim.settle()

    @running(lambda self: self.sim.unfinished())
    @rule(which=picks, whole_call=st.sampled_from([False, False, True]))
    def cancel(self, which, whole_call):
        job, index = pick(self.sim.unfinished(), which)
        self.cancelled.add(job if whole_call else (job, index))
        if whole_call:
            self.sim.tell(m.JobCancelled(job))
        else:
            self.sim.control("cancel", f"{job}.{index}")

    @running(lambda self: self.sim.unfinished())
    @rule(which=picks, priority=st.integers(-2, 2))
    def change_a_priority(self, which, priority):
        job, index = pick(self.sim.unfinished(), which)
        self.sim.control("priority", f"{job}.{index}", priority=priority)

    @running(lambda self: self.sim.cluster.devices)
    @rule(which=picks, verb=st.sampled_from(["drain", "resume"]), graceful=st.booleans())
    def command(self, which, verb, graceful):
        self.sim.control(verb, pick(self.sim.cluster.devices, which).id, graceful)

    @running(lambda self: len(self.sim.specs) > 3)
    @rule()
    def shut_down(self):
        self.is_shut_down = True
        self.sim.tell(m.Shutdown())

    # The network, the workers and the clock.

    @rule(
        order=st.lists(picks, min_size=1, max_size=12),
        seconds=st.sampled_from([1e-5, 0.01, 1]),
        large=st.booleans(),
    )
    def advance(self, order, seconds, large):
        sim = self.sim
        for number in order:
            sim.now += 0.01
            self.wake_parents()
            finishes = [lambda r=r: sim.finish(r, seconds, large) for r in sim.busy()]
            if steps := sim.wire_steps() + sim.exit_steps() + finishes:
                pick(steps, number)()

    @rule(rounds=st.integers(0, 3), seconds=st.sampled_from([1e-5, 1]))
    def run(self, rounds, seconds):
        self.wake_parents()
        self.sim.run(seconds=seconds, rounds=rounds)

    @rule(seconds=st.sampled_from([0.2, 400]))
    def wait(self, seconds):
        self.sim.wait(seconds)

    # Mishaps.

    @precondition(lambda self: self.sim.busy())
    @rule(
        which=picks,
        cause=st.sampled_from([c for c in Cause if c < Cause.UNSCHEDULABLE][::-1]),
        times=st.integers(1, 4),
    )
    def fail(self, which, cause, times):
        """Several times over, to use up retries."""
        for _ in range(times):
            if not self.sim.busy():
                return
            runner = pick(self.sim.busy(), which)
            process = self.sim.processes[runner]
            if cause in (Cause.CRASH, Cause.TIMEOUT):
                if process.spec.isolate:
                    self.inject(process, cause)
                    self.sim.exit(runner, cause)
            else:
                self.inject(process, cause)
                self.sim.fail(runner, cause)
            if times > 1:
                self.sim.settle()

    @precondition(lambda self: self.in_runners())
    @rule(which=picks)
    def kill_any_runner(self, which):
        runner = pick(self.in_runners(), which)
        process = self.sim.processes[runner]
        if process.tasks:
            self.inject(process, Cause.CRASH)
        else:
            self.crashed_at_start |= not process.tasks_run
        self.sim.exit(runner, Cause.CRASH)

    @precondition(lambda self: set(self.in_runners()) & set(self.sim.busy()))
    @rule(which=picks)
    def run_long(self, which):
        self.sim.give_back(pick([r for r in self.in_runners() if r in self.sim.busy()], which))

    @running(lambda self: self.living())
    @rule(which=picks, whole_host=st.booleans(), at_once=st.booleans())
    def lose(self, which, whole_host, at_once):
        self.lose_pe(pick(self.living(), which), whole_host, at_once)

    @running(lambda self: self.sim.busy())
    @rule(which=picks)
    def lose_a_result_before_it_is_fetched(self, which):
        sim, runner = self.sim, pick(self.sim.busy(), which)
        pe = sim.processes[runner].pe
        sim.finish(runner, large=True)
        while sim.events[pe]:
            sim.deliver_event(pe)
        self.lose_pe(pe, whole_host=False, at_once=False)

    def lose_pe(self, pe, whole_host, at_once):
        sim = self.sim
        host = sim.cluster.host_of(pe)
        pes = [p for p in host.pes if p in self.living()] if whole_host else [pe]
        self.ever_lost += 1
        sim.lose(*pes)
        self.cancel_orphans()
        if at_once:
            sim.settle()

    def cancel_orphans(self):
        for runner in [runner for runner in self.children if runner not in self.sim.processes]:
            self.cancelled.add(orphan := self.children.pop(runner))
            self.sim.tell(m.JobCancelled(orphan))

    @rule(which=picks, is_silent=st.booleans())
    def fall_silent(self, which, is_silent):
        self.sim.tell(m.HostSilent(pick(self.sim.cluster.hosts, which).name, is_silent))

    @precondition(lambda self: self.sim.cluster.devices)
    @rule(which=picks, free=st.sampled_from([16 * GIB, 9 * GIB, 1, None]))
    def read_gpu(self, which, free):
        self.was_crowded |= free != 16 * GIB
        reading = GpuReading(free, fault=None if free else "lost")
        if (device := pick(self.sim.cluster.devices, which)).pe not in self.sim.lost:
            self.sim.tell(m.GpuObserved(device.id, reading))

    @rule(which=picks, free=st.sampled_from([60 * GIB, 7 * GIB, 1]))
    def read_memory(self, which, free):
        host = pick(self.sim.cluster.hosts, which).name
        self.sim.tell(m.MemoryObserved(host, MemoryReading(free, 64 * GIB)))

    # What must hold.

    @invariant()
    def retries_are_bounded(self):
        if not self.sim.quarantines and not self.was_crowded:  # Those make a failure free.
            for (job, _), attempts in self.injected.items():
                free = 1 + self.ever_lost  # A cross-check, and failures that a loss has hidden.
                assert len(attempts) <= self.sim.specs[job].retries + 1 + free, "retries"

    @invariant()
    def each_outcome_has_its_cause(self):
        for task, outcome in list(self.sim.outcomes.items())[self.checked :]:
            request = self.sim.requests[task]
            if isinstance(outcome, Failure):
                assert self.explains(task, outcome.cause), f"{task} had no cause for {outcome}"
            elif isinstance(request, PlacementGroup):
                assert outcome == [task] * len(request.bundles)
            else:
                assert outcome == task
        self.checked = len(self.sim.outcomes)

    def explains(self, task, cause):
        sim, job = self.sim, task[0]
        if cause is Cause.SETUP:
            return job in self.failed_setups
        if cause is Cause.UNSCHEDULABLE:
            has_shrunk = sim.quarantines or sim.lost
            whole_pool = ledger.LiveLedger.of(sim.cluster.hosts)
            return has_shrunk or why_never(whole_pool, sim.requests[task])
        if cause is Cause.CANCELLED:
            causes = [getattr(o, "cause", cause) for t, o in sim.outcomes.items() if t[0] == job]
            failures, limit = len(causes) - causes.count(cause), sim.specs[job].max_failures
            return {job, task} & self.cancelled or (limit and failures >= limit)
        if "workers that were lost" in sim.outcomes[task].message:
            return len(sim.lost) >= 3
        attempts = self.injected[task]
        has_spent_retries = cause not in RETRIED or len(attempts) > sim.specs[job].retries
        was_injected = any(cause in causes for causes in attempts.values())
        if self.crashed_at_start:  # The scheduler blames a task that the worker has not heard of.
            return was_injected or cause is Cause.CRASH
        return was_injected and has_spent_retries

    def teardown(self):
        """With every obstacle lifted, all ends without the help of a tick, and nothing is left."""
        if not hasattr(self, "sim") or sys.exc_info()[0]:
            return
        sim = self.sim
        sim.settle()
        if self.is_shut_down:
            assert not self.in_runners() and not sim.engine.has_runner_processes
            return
        for host in sim.cluster.hosts:
            sim.tell(m.HostSilent(host.name, False))
        sim.tell(m.StageAwaited())
        for job in sorted(sim.open_jobs):
            sim.close(job)
        for device in sim.cluster.devices:
            sim.tell(m.GpuObserved(device.id, GpuReading(16 * GIB)))
            sim.tell(m.MemoryObserved(device.host, MemoryReading(60 * GIB, 64 * GIB)))
            sim.control("resume", device.id)
        self.run_to_the_end()
        assert not sim.unfinished(), "tasks were left waiting"
        self.each_outcome_has_its_cause()
        sim.wait(1000)
        sim.settle()
        self.assert_nothing_is_left()

    def run_to_the_end(self):
        self.sim.run()
        while self.wake_parents():
            self.sim.run()

    def assert_nothing_is_left(self):
        sim, state = self.sim, self.sim.engine._state
        counted = sim.engine.status(sim.now)["tasks"]
        assert not sim.processes and not len(state.jobs) and not counted["queued"]
        assert counted["done"] + counted["failed"] + counted["cancelled"] == len(sim.outcomes)
        assert not list(state.underfilled) and not state.pending_controls
        for booked in state.ledger.booked.values():
            assert not (booked.runners or booked.cpu_units or booked.host_bytes)
            assert not any([*booked.shares.values(), *booked.gpu_bytes.values()])

    def inject(self, process, cause):
        index, attempt, _ = process.tasks[0]
        self.injected[process.job, index].setdefault(attempt, set()).add(cause)
        if cause is Cause.SETUP:
            self.failed_setups.add(process.job)

    def wake_parents(self):
        waited_for = {job for job, _ in self.sim.unfinished()}
        ready = [runner for runner, job in self.children.items() if job not in waited_for]
        for runner in ready:
            del self.children[runner]
            self.sim.wake(runner)
        return ready

    def living(self):
        pes = [pe for host in self.sim.cluster.hosts for pe in host.pes]
        return [pe for pe in pes if pe and pe not in self.sim.lost]

    def in_pes(self):
        return [runner for runner, process in self.sim.busy().items() if not process.spec.isolate]

    def in_runners(self):
        return [runner for runner, process in self.sim.processes.items() if process.spec.isolate]


class PoolOnSlurm(Pool):
    """All of the above in jobs that come and go. The pretend SLURM watches the cap and releases."""

    @initialize(
        most=st.integers(1, 6),
        layout=st.sampled_from([{"a": 1}, {"a": 2}, {"a": 2, "b": 1}]),
        limit=st.sampled_from([30, 1000, inf]),
        first=calls,
    )
    def start(self, most, layout, limit, first):
        self.real_losses = 0
        self.begin(SlurmSimulation(most, layout, limit), first)
        self.sim.wait(1)
        for number in list(self.sim.jobs):
            self.sim.start(number)

    def submit(self, call, count, closed):
        """Only a plain `Pool` has such jobs, and it runs no task inside a PE."""
        return super().submit(call | {"isolate": True}, count, closed)

    @precondition(lambda self: self.on_their_way())
    @rule(which=picks, steps=st.integers(1, 4), joins_first=st.booleans(), is_small=st.booleans())
    def bring_a_job_nearer(self, which, steps, joins_first, is_small):
        self.bring_nearer(pick(self.on_their_way(), which), steps, joins_first, is_small)

    def bring_nearer(self, number, steps, joins_first=False, is_small=False):
        sim, job = self.sim, self.sim.jobs[number]
        for _ in range(steps):
            if not job.is_queued and not joins_first:
                sim.queue(number)
            elif not job.is_granted and (job.hosts or not joins_first):
                sim.grant(number)
            elif not job.hosts:
                sim.join(number, {"a": 1} if is_small else None)
            elif job.started == inf:
                sim.begin(number)

    @precondition(lambda self: self.sim.jobs)
    @rule(which=picks, how=st.sampled_from(SlurmEnd), hears_of_pes_first=st.booleans())
    def end_a_job(self, which, how, hears_of_pes_first):
        self.end(pick(self.sim.jobs, which), how, hears_of_pes_first)

    @running(lambda self: self.sim.busy())
    @rule(how=st.sampled_from([SlurmEnd.PREEMPTED, SlurmEnd.TIME_LIMIT]), is_saving=st.booleans())
    def replace_jobs_again_and_again(self, how, is_saving):
        sim = self.sim
        for _ in range(3):
            sim.wait(20)
            sim.saved |= dict.fromkeys(sim.running() if is_saving else (), str(sim.now))
            for number in [number for number, job in sim.jobs.items() if job.hosts]:
                self.end(number, how, hears_of_pes_first=True)
            self.grant_all()

    @running()
    @rule()
    def resume_allocations(self):
        self.sim.control("resume", "allocations")

    def end(self, number, how, hears_of_pes_first=False):
        sim, job = self.sim, self.sim.jobs[number]
        self.ever_lost += 1
        self.real_losses += len(job.pes) * (how is SlurmEnd.FAILED)
        sim.kill(number)
        self.cancel_orphans()
        if hears_of_pes_first:
            sim.settle()
        sim.end(number, SlurmEnd.PREEMPTED if how is SlurmEnd.REFUSED and job.hosts else how)

    def lose_pe(self, pe, whole_host, at_once):
        self.real_losses += len(self.sim.cluster.host_of(pe).pes) if whole_host else 1
        super().lose_pe(pe, whole_host, at_once)

    def grant_all(self):
        sim = self.sim
        sim.wait(61)
        for number in [number for number, job in sim.jobs.items() if job.is_released]:
            self.end(number, SlurmEnd.RELEASED)
        for number in self.on_their_way():
            self.bring_nearer(number, 4)
        sim.settle()

    def on_their_way(self):
        return [number for number, job in self.sim.jobs.items() if job.started == inf]

    @invariant()
    def the_status_lists_the_jobs_that_slurm_has(self):
        assert list(self.sim.states()) == list(self.sim.jobs)
        hosts = [host for job in self.sim.jobs.values() for host in job.hosts]
        state = self.sim.engine._state
        assert {"login", *(host.name for host in hosts)} == set(state.health.hosts)
        assert set(state.ledger.booked) == set(state.health.hosts.values())

    def explains(self, task, cause):
        message = self.sim.outcomes[task].message
        if "No SLURM job is left" in message:
            return "resume allocations" in message and self.ever_lost
        if cause is Cause.UNSCHEDULABLE:
            shapes = [ledger.LiveLedger.of(hosts) for hosts in self.sim.shapes]
            return shapes and all(why_never(shape, self.sim.requests[task]) for shape in shapes)
        if "whole SLURM jobs" in message:
            return self.ever_lost >= 2
        if "workers that were lost" in message:
            return self.real_losses >= 3
        return super().explains(task, cause)

    def run_to_the_end(self):
        for _ in range(200):
            super().run_to_the_end()
            if not self.sim.unfinished():
                return
            self.grant_all()

    def assert_nothing_is_left(self):
        self.sim.pass_time(2)
        self.sim.wait(1000)
        for number in self.on_their_way():
            if not self.sim.jobs[number].is_released:
                self.end(number, SlurmEnd.FAILED)
        self.sim.pass_time(5)
        assert not self.sim.jobs, "a job was kept"
        super().assert_nothing_is_left()


SETTINGS = settings(
    max_examples=int(os.environ.get("STATE_MACHINE_RUNS", 200)),
    stateful_step_count=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    report_multiple_bugs=False,
)


def test_every_task_ends_once_and_for_its_own_cause():
    run_state_machine_as_test(Pool, settings=SETTINGS)


def test_that_holds_while_slurm_jobs_come_and_go():
    run_state_machine_as_test(PoolOnSlurm, settings=SETTINGS)


def ignore_ncores(patch):
    patch(tasks.Job, "is_below_ncores", True)


def start_on_drained_gpus(patch):
    patch(health.GpuHealth, "admits", lambda self, declares_memory: not self.is_broken)


def retry_for_ever(patch):
    def plan(state, task, runner, failure):
        again = retries.Retry(task.demand.hints, costs=True) if failure.cause in RETRIED else None
        return stock(state, task, runner, failure) or again

    stock = retries.plan
    patch(retries, "plan", plan)


def fail_interrupted_tasks(patch):
    def restart(self, job, task):
        if not task.has_ended:
            self.fail(job, task, Failure(Cause.CRASH, "interrupted"))

    patch(jobs.Jobs, "restart", restart)


def forget_gpu_bytes(patch):
    def change(self, grants, sign):
        stock(self, [grant._replace(gpu_bytes=0) for grant in grants], sign)

    stock = ledger.Ledger.change
    patch(resources.Resources, "share_of", lambda self, _: resources.units(self.gpus or 1))
    patch(ledger.Ledger, "change", change)


def blame_tasks_for_one_loss(patch):
    patch(losses, "MOST_LOSSES", 1)


def forget_lost_results(patch):
    patch(engine, "_HANDLERS", {**engine._HANDLERS, m.ResultsLost: lambda *_: None})


def keep_every_idle_runner(patch):
    patch(starting, "_in_the_way", lambda *_: [])


def keep_every_reservation(patch):
    patch(dispatch, "_is_still_good", lambda _, reservation: reservation.queue.startable)


def never_replace_a_model(patch):
    patch(balance, "may_replace", lambda state, runner, queue: runner.model is queue.job.model)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (ignore_ncores, "ncores is exceeded"),
        (start_on_drained_gpus, "drained or quarantined"),
        pytest.param(retry_for_ever, "retries", marks=pytest.mark.slow),
        (fail_interrupted_tasks, "had no cause"),
        (forget_gpu_bytes, "GPU bytes"),
        (blame_tasks_for_one_loss, "had no cause"),
        (forget_lost_results, "left waiting"),
        (keep_every_idle_runner, "two owners"),
        (keep_every_reservation, "left waiting"),
        (never_replace_a_model, "left waiting"),
    ],
)
def test_it_finds_a_broken_scheduler(monkeypatch, fault, words):
    fault(monkeypatch.setattr)
    assert_that_it_fails(Pool, words)


def ignore_the_cap(patch):
    patch(brakes.Brakes, "allow", lambda self, jobs: not self.has_stopped)


def ask_for_many_at_once(patch):
    patch(scaling, "MOST_ON_THEIR_WAY", 6)


def ask_without_demand(patch):
    patch(scaling, "jobs_wanted", lambda *_, enough: enough)


def blame_tasks_for_time_limits(patch):
    def on_cut_off(allocation, lost):
        losses.count_loss(allocation.state, lost)

    patch(time_limits, "on_cut_off", on_cut_off)


def release_busy_jobs(patch):
    patch(record.AllocationRecord, "runners", [])


def keep_every_job(patch):
    patch(record.AllocationRecord, "release_if_ready", lambda self: None)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (ignore_the_cap, "more jobs than the cap"),
        (ask_for_many_at_once, "flood"),
        (ask_without_demand, "no task waits"),
        (blame_tasks_for_time_limits, "had no cause"),
        (release_busy_jobs, "it was busy"),
        (keep_every_job, "a job was kept|left waiting"),
    ],
)
def test_it_finds_broken_rules_for_slurm_jobs(monkeypatch, fault, words):
    fault(monkeypatch.setattr)
    assert_that_it_fails(PoolOnSlurm, words)


def assert_that_it_fails(machine, words):
    # It stops at the first find. When that comes depends on which modules Hypothesis has seen.
    until_found = settings(SETTINGS, phases=[Phase.generate], max_examples=5000)
    with pytest.raises(AssertionError, match=words):
        run_state_machine_as_test(machine, settings=until_found)
