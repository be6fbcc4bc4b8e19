"""Commands from outside, and other people's use of the GPUs."""

import json
import os
import re
import signal

import pytest

from support.apps import app, held, shown, started
from support.conditions import require, wait_until
from support.driver import GIB, GPU_IS_LOST, NOT_SUPPORTED, FakeGpu


def status(machines, **where):
    return json.loads(machines.cli("status", "--json", **where).output)


def states(machines):
    """Read straight from the record, which is quicker than the command."""
    for path in machines.state_dir.glob("run-*/status.json"):
        return [gpu["state"] for gpu in json.loads(path.read_text())["gpus"]]
    return None


@pytest.fixture
def colleague(local):
    """The pid of a live process of another user."""
    require(os.geteuid() == 0, "only root can start a process as another user")
    return local.spawn("setpriv", "--reuid=65534", "sleep", "600").pid


def test_drain_cancel_and_resume_from_the_second_host(two_hosts):
    two_hosts.driver.set(1)
    body = "show(list(map(str, pool.map(hold, range(4), retries=0, return_exceptions=True))))"
    program = two_hosts.start(app(body), 4)
    wait_until(lambda: states(two_hosts) == ["busy", "busy"] and len(started(two_hosts)) == 2)
    before = status(two_hosts, host="hostb")
    assert [gpu["tasks"] for gpu in before["gpus"]] == [["1.0"], ["1.1"]]
    assert before["tasks"]["queued"] == 2 and "free GPU" in before["waiting"][0]["reason"]

    (runner,) = held(two_hosts, "1.0.hostb.*")
    two_hosts.cli("drain", "hostb:0", host="hostb")
    assert not runner.is_running()
    assert states(two_hosts) == ["busy", "drained"]
    two_hosts.write("release.0", "")
    wait_until(lambda: "1.1.hosta" in started(two_hosts))
    assert list(started(two_hosts, "*.hostb.*")) == ["1.0.hostb"]

    two_hosts.cli("cancel", "1.2", host="hostb")
    two_hosts.spawn("python", "-c", "import charm_gpusched as g; g.connect().resume('hostb')").wait(
        check=True
    )
    wait_until(lambda: "3.0.hostb" in started(two_hosts))
    two_hosts.write("release", "")
    (results,) = shown(program.wait(check=True))
    assert results[:2] == ["0", "1"] and "cancelled" in results[2] and results[3] == "3"


def test_a_run_that_keeps_the_gil_is_alive_and_a_killed_one_is_dead(local):
    local.driver.set(1)
    body = "pool.map(abs, [1])\nshow('computing')\nimport ctypes; ctypes.PyDLL(None).sleep(600)"
    program = local.start(app(body), 2)
    wait_until(lambda: shown(program) and status(local)["computing"])
    assert status(local)["state"] == "running"
    refused = local.cli("drain", "0", check=False)
    assert refused.returncode and "pending" in refused.output
    local.kill(program.charmrun)
    wait_until(lambda: status(local)["state"] == "dead")


def test_each_of_two_runs_finds_its_own_charmrun(local):
    body = """
        from charm_gpusched.hosts.survey import find_charmrun
        show(find_charmrun().pid)
        until(Path("release").exists, charm.sleep)
    """
    programs = [local.start(app(body), 2), local.spawn("charmrun", "+p2", "app.py", "++local")]
    for program in programs:
        program.wait_for_output("SHOWN")
        assert shown(program) == [program.charmrun.pid]
    local.write("release", "")


def test_the_pools_own_commands_and_waiting_with_every_gpu_drained(local):
    local.driver.set(1)
    body = """
        running = pool.apply_async(hold, ["a"], isolate=False)
        until(lambda: list(Path().glob("started.*")), charm.sleep)
        show(pool.drain(0))
        waiting = pool.apply_async(abs, [-1])
        until(Path("go on").exists, charm.sleep)
        with raises(ControlError, "none of this run's GPUs"):
            pool.resume(5)
        pool.resume(0)
        show([running.get(), waiting.get()])
    """
    program = local.start(app(body), 2)
    program.wait_for_output("it runs with isolate=False")
    assert not shown(program)
    local.write("release", "")
    program.wait_for_output(":0 is drained (undo with")
    local.write("go on", "")
    assert shown(program.wait(check=True))[1] == ["a", 1]


@pytest.mark.parametrize("policy", ["any", "free_memory", "no_own_process", "exclusive"])
def test_policies_follow_the_driver_in_mid_run(local, colleague, policy):
    mine = os.getpid()
    uses = [
        ({colleague: 8 * GIB}, "free_memory exclusive"),
        ({}, ""),
        ({mine: GIB // 4}, "no_own_process exclusive"),
        ({}, ""),
    ]
    local.driver.set(2)
    body = """
        pool.map(lambda _: fake_cuda.allocate(15 * 2**30), [0], resources=Resources(device=1))
        def hold_memory(item):  # Or in a container the pool could not tell its runners' pids.
            fake_cuda.allocate(1)
            return where(item)

        for step in range(4):
            until(Path(f"step{step}").exists, charm.sleep)
            until(lambda: pool.status()["gpus"][0]["utilization"] == step + 1, charm.sleep)
            show(sorted({names for _, names in pool.map(hold_memory, range(8))}))
    """
    program = local.start(app(body, f"configure(gpu_policy={policy!r})"), 3)
    for step, (processes, _) in enumerate(uses):
        local.driver.update(0, processes=processes, utilization=step + 1)
        local.write(f"step{step}", "")
        program.wait_for_output("SHOWN", count=step + 1)
    expected = [["1"] if policy in refusing.split() else ["0", "1"] for _, refusing in uses]
    assert shown(program.wait(check=True)) == expected


def test_with_no_gpu_eligible_the_run_says_who_holds_what_and_waits(local, colleague):
    local.driver.set([FakeGpu(processes={colleague: 8 * GIB})])
    program = local.start(app("show(pool.map(abs, [-1]))"), 2)
    program.wait_for_output(f"only 50% free, used by process {colleague} of nobody (8GiB)")
    local.driver.set(1)
    assert shown(program.wait(check=True)) == [[1]] and program.output.count("gpu_policy") == 1


def test_two_runs_started_together_take_turns_under_no_own_process(local):
    local.driver.set(1)
    top = "configure(gpu_policy='no_own_process', idle_timeout=0.2)"
    body = """
        pool.size
        meet("runs", args[1], 2)
        show(pool.map(hold, [args[1]]))
        until(Path("end").exists, charm.sleep)
    """
    runs = [local.start(app(body, top), 2, args=[name]) for name in "ab"]
    wait_until(lambda: started(local) and any("another run of yours" in r.output for r in runs))
    assert len(started(local)) == 1
    local.write("release", "")
    wait_until(lambda: all(map(shown, runs)))  # The first has given its idle GPU back.
    local.write("end", "")
    assert [shown(run.wait(check=True)) for run in runs] == [[["a"]], [["b"]]]


@pytest.mark.parametrize("blindness", ["processes_error", "memory_error"])
def test_a_driver_that_cannot_tell_does_not_stall_the_pool(local, blindness):
    local.driver.set([FakeGpu(**{blindness: NOT_SUPPORTED})])
    body = """
        def task(_):
            fake_cuda.allocate(12 * 2**30)
            time.sleep(0.4)  # Long enough for readings to come in between.
            return os.getpid()

        show(len(set(pool.map(task, range(4)))))
    """
    assert shown(local.run(app(body, "configure(gpu_policy='exclusive')"), 2)) == [1]


def test_a_lost_gpu_is_quarantined_and_costs_no_retry(local):
    local.driver.set(2)
    program = local.start(app("show(pool.map(hold, range(3), retries=0))"), 3)
    wait_until(lambda: len(started(local)) == 2)
    local.driver.update(1, error=GPU_IS_LOST)
    program.wait_for_output(":1 is quarantined: NVML reports: GPU is lost")
    local.write("release", "")
    assert shown(program.wait(check=True)) == [[0, 1, 2]]


def test_out_of_memory_through_a_colleague_waits_for_room(local, colleague):
    local.driver.set([FakeGpu(processes={colleague: 8 * GIB})])
    body = """
        def task(_):
            if not Path("freed").exists():
                raise RuntimeError("CUDA error: out of memory")
            return context().attempt

        show(pool.map(task, [0]))
    """
    program = local.start(app(body, "configure(gpu_policy='any')"), 2)
    program.wait_for_output("after others took it")
    local.write("freed", "")
    local.driver.set(1)
    assert shown(program.wait(check=True)) == [[1]]


def test_an_unwritable_state_dir_costs_only_a_warning(local):
    env = {"CHARM_GPUSCHED_STATE_DIR": local.write("a file", "") / "state"}
    program = local.run(app("show(pool.map(abs, [-1]))"), 2, env=env)
    assert shown(program) == [[1]] and program.output.count("cannot be written") == 1


def test_output_shows_as_it_is_printed_and_a_long_job_reports_progress(local):
    local.driver.set(1)
    body = "pool.map(lambda n: n and (print('half a line', end=''), hold(n)), range(3))"
    program = local.start(app(body), 2)
    program.wait_for_output("] half a line")
    program.wait_for_output("<lambda>: 1/3 done")
    assert re.search(r"1/3 done, \S+ each, \S+ left, 1/1 GPUs busy", program.output)
    local.write("release", "")
    program.wait(check=True)


def test_a_desktops_gpu_runs(local):
    local.driver.set([FakeGpu(total=8 * GIB, graphics=900 * 2**20)])
    assert shown(local.run(app("show(pool.map(abs, [-1]))"), 2)) == [[1]]


def test_a_gpu_on_which_tasks_raise_any_error_at_once_does_not_drain_the_queue(local):
    local.driver.set(3)
    body = """
        def task(number):
            if context().gpu_ids == [1]:
                raise KeyError("nothing that the pool has heard of")
            until(Path("release").exists)
            return number

        results = pool.map(task, range(100), return_exceptions=True)
        show(sum(isinstance(result, KeyError) for result in results))
    """
    program = local.start(app(body), 4)
    program.wait_for_output(":1, which gets no more until another GPU has tried them: KeyError")
    local.write("release", "")
    assert shown(program.wait(check=True)) == [2] and ":1 is quarantined" in program.output


def test_runs_carry_their_slurm_job_and_arguments(local):
    def start(job, *args):
        env = {"SLURM_JOB_ID": job, "SLURM_ARRAY_JOB_ID": 26, "SLURM_ARRAY_TASK_ID": job}
        return local.start(app("pool.map(hold, [args[2]])"), 2, env=env, args=args)

    programs = start(27, "--rate", "a"), start(28, "--rate", "b")
    wait_until(lambda: len(started(local)) == 2)
    listing = local.cli("status", check=False).output
    assert (
        "app.py --rate a (SLURM job 26_27)" in listing and "--rate b (SLURM job 26_28)" in listing
    )
    for name in "28", "26_28":
        assert "--rate b" in local.cli("status", "--run", name).output
    run_id = json.loads(local.cli("status", "--json", "--run", 27).output)["run"]
    assert "--rate a" in local.cli("status", "--run", run_id[-9:]).output
    assert "There is no run" in local.cli("status", "--run", run_id[:3], check=False).output
    local.write("release", "")
    for program in programs:
        program.wait(check=True)


def test_a_run_that_is_stopped_says_how_to_resume(local):
    local.write("app.py", app("pool.map(lambda n: n and hold(n), range(3), checkpoint='saved')"))
    program = local.spawn("charm-gpusched", "run", "--cpu-workers", 2, "app.py")
    wait_until(lambda: len(started(local)) == 2 and status(local)["tasks"]["done"])
    local.send_signal(program, signal.SIGTERM)
    last_line = program.wait().output.splitlines()[-1]
    assert "1 task done" in last_line and f"To resume from {local.directory}/saved" in last_line
