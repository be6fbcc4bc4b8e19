"""A run goes on without a host or a PE, and never hangs where it cannot."""

import json
import signal
import textwrap

import pytest

from support import daemons, roles
from support.apps import app, held, shown, start_in, started
from support.batch_jobs import Job
from support.conditions import wait_until

QUICK = "configure(host_timeout=3)\n"
FORMS = pytest.mark.parametrize("form", ["Charm4py", "plain"])


def launch(machines, form, body, top=""):
    return start_in(form, machines, body, QUICK + textwrap.dedent(top))


def wait_for_tasks(machines, count):
    wait_until(lambda: len(started(machines)) >= count, 90)


def worker_on(machines, host):
    """Of one of the tasks that are held there."""
    return roles.worker_of(held(machines, f"*.0.{host}.*")[0])


def release(machines):
    (machines.directory / "release").touch()


def attempts(machines):
    return sorted(name.split(".", 1)[1] for name in started(machines))


@FORMS
def test_a_crashed_host_costs_only_its_own_tasks(two_hosts, form):
    two_hosts.driver.set(2)
    body = """
        table = pool.put(bytes(2**20))
        results = pool.map(lambda n: (hold(n), len(table)), range(4), retries=0)
        show([results, pool.size, pool.status()["tasks"]["retries"]])
        with raises(UnschedulableError, "Host hostb is lost"):
            pool.apply(abs, [1], resources=Resources(device="hostb:0"))
        for control in pool.drain, pool.resume:
            with raises(ControlError, "is lost"):
                control("hostb:0")
        sys.exit(7)
    """
    program = launch(two_hosts, form, body)
    wait_for_tasks(two_hosts, 4)
    two_hosts.network.crash("hostb")
    program.wait_for_output("Host hostb is lost")

    def states():
        return [
            gpu["state"] for gpu in json.loads(two_hosts.cli("status", "--json").output)["gpus"]
        ]

    wait_until(lambda: states() == ["busy", "busy", "lost", "lost"])
    assert two_hosts.cli("status").output.count("Host hostb is lost") == 1
    release(two_hosts)
    assert program.wait().returncode == 7, program.output
    assert shown(program) == [[[[n, 2**20] for n in range(4)], 2, 0]]
    assert attempts(two_hosts) == 2 * ["0.hosta"] + 2 * ["0.hostb"] + 2 * ["1.hosta"]
    assert program.output.count("The run goes on with 2 workers, and runs 2 tasks again") == 1
    two_hosts.wait_until_no_process_is_left()


@pytest.mark.parametrize("form", ["Charm4py", "charmrun"])
def test_a_host_that_is_cut_off_has_stopped_its_tasks_before_they_start_elsewhere(two_hosts, form):
    two_hosts.driver.set(1)
    top = """
        import fcntl
        def alone(name):
            with open(f"lock.{name}", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return hold(name) if context().host == "hostb" else name
    """
    body = """
        future = pool.map_async(alone, range(2))
        show(future.get())
        until(Path("release").exists)
        show(pool.map(abs, [-1, -2]))
    """
    program = launch(two_hosts, form, body, top)
    wait_for_tasks(two_hosts, 1)
    assert set(held(two_hosts)) < set(two_hosts.network.processes("hostb"))
    two_hosts.network.cut("hostb")
    wait_until(lambda: shown(program), 60, lambda: program.output)
    wait_until(lambda: not two_hosts.network.processes("hostb"))
    if form != "charmrun":  # That would now learn of the PEs' deaths, and end the job.
        two_hosts.network.restore("hostb")
    release(two_hosts)
    assert shown(program.wait(check=True)) == [[0, 1], [1, 2]]
    two_hosts.wait_until_no_process_is_left()


def test_before_the_pools_start_a_cut_between_the_pes_ends_the_run_but_slow_pes_do_not(two_hosts):
    """The tests' stand-in for ssh goes on working across the cut."""
    two_hosts.driver.set(1)
    two_hosts.write("charm-gpusched.toml", "host_timeout = 2")
    top = """
        import ctypes
        class Slow(Chare):
            def keep_the_gil(self):
                ctypes.PyDLL(None).sleep(5)
    """
    body = """
        Group(Slow).keep_the_gil(ret=True).get()
        show("was slow")
        until(Path("release").exists)
        pool.map(abs, [1])
    """
    program = start_in("Charm4py", two_hosts, body, top)
    program.wait_for_output("was slow")
    two_hosts.network.cut("hostb")
    release(two_hosts)
    assert program.wait().returncode == 1
    assert "No datagram has passed between hostb and hosta for 2 s" in program.output
    two_hosts.wait_until_no_process_is_left()


def test_a_short_outage_costs_nothing(two_hosts):
    two_hosts.driver.set(1)
    body = """
        future = pool.map_async(hold, range(2))
        until(Path("was-cut").exists)
        late = pool.apply_async(abs, [-1], resources=Resources(gpus=0, device="hostb"))
        pool.apply_async(abs, [-1], resources=Resources(device="hostb:0"))
        until(lambda: "silent" in str(pool.status()["waiting"]))
        show("silent")
        show([future.get(), late.get()])
    """
    program = launch(two_hosts, "Charm4py", body, "configure(host_timeout=60)")
    wait_for_tasks(two_hosts, 2)
    two_hosts.network.cut("hostb")
    (two_hosts.directory / "was-cut").touch()
    program.wait_for_output("silent")
    release(two_hosts)
    two_hosts.network.restore("hostb")
    assert shown(program.wait(check=True))[1] == [[0, 1], 1]
    assert attempts(two_hosts) == ["0.hosta", "0.hostb"] and "lost" not in program.output


@pytest.mark.parametrize(
    ("form", "number"),
    [
        ("plain", signal.SIGKILL),
        ("plain", signal.SIGSEGV),
        ("Charm4py", signal.SIGSTOP),
        ("charmrun", signal.SIGSTOP),
    ],
)
def test_a_worker_that_is_killed_or_stopped_costs_its_one_gpu(two_hosts, form, number):
    two_hosts.driver.set(2)
    program = launch(two_hosts, form, "show([pool.map(hold, range(4), retries=0), pool.size])")
    wait_for_tasks(two_hosts, 4)
    runner = held(two_hosts, "*.hostb.*")[0]
    two_hosts.send_signal(roles.worker_of(runner), number)
    program.wait_for_output("on hostb is lost")
    assert not runner.is_running()
    release(two_hosts)
    assert shown(program.wait(check=True)) == [[[0, 1, 2, 3], 3]]
    assert len(attempts(two_hosts)) == 5
    two_hosts.wait_until_no_process_is_left()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_host_whose_starter_has_gone_is_lost_at_once(two_hosts, number):
    two_hosts.driver.set(1)
    body = "show(pool.map(hold, range(2), retries=0))"
    program = launch(two_hosts, "plain", body, "configure(host_timeout=600)")
    wait_for_tasks(two_hosts, 2)
    two_hosts.send_signal(two_hosts.agent("hostb").parent(), number)
    program.wait_for_output("Host hostb is lost")
    release(two_hosts)
    assert shown(program.wait(check=True)) == [[0, 1]]


def test_a_worker_stands_in_for_a_lost_agent_and_a_watchdog_is_started_again(two_hosts):
    two_hosts.driver.set(2)
    body = """
        table = pool.put(bytes(2**20))
        work = lambda item: (hold(item[0]), len(item[1]) + len(table))
        show(pool.map(work, [(n, bytes(2**17)) for n in range(12)], retries=0))
        show([pool.size, pool.status()["lost"]])
    """
    program = launch(two_hosts, "Charm4py", body)
    wait_for_tasks(two_hosts, 4)
    agent = two_hosts.agent("hostb")
    (first,) = roles.watchdogs(agent.children())
    two_hosts.kill(first)
    wait_until(lambda: set(roles.watchdogs(agent.children())) - {first})
    two_hosts.kill(agent)
    program.wait_for_output("(the agent) on hostb is lost")
    release(two_hosts)
    results, (size, (loss,)) = shown(program.wait(check=True))
    assert results == [[n, 2**20 + 2**17] for n in range(12)] and len(attempts(two_hosts)) == 12
    assert size == 4 and loss["pes"] == [3]
    two_hosts.wait_until_no_process_is_left()


@FORMS
def test_a_result_that_has_not_reached_the_caller_is_made_again(two_hosts, form):
    two_hosts.driver.set(1)
    top = """
        import numpy
        def large(name):
            if context().host == "hostb":
                hold(name)
            return numpy.full(2**22, name), context().attempt
    """
    body = """
        future = pool.map_async(large, range(2), retries=0)
        until(lambda: pool.status()["tasks"]["done"] == 2)
        show("on its way")
        show([[int(array.sum()), attempt] for array, attempt in future.get()])
        show(pool.status()["tasks"]["done"])
    """
    program = launch(two_hosts, form, body, top)
    wait_for_tasks(two_hosts, 1)
    two_hosts.network.throttle("hostb", "1mbit")
    release(two_hosts)
    program.wait_for_output("on its way")
    two_hosts.network.crash("hostb")
    _, results, done = shown(program.wait(check=True))
    assert [total for total, _ in results] == [0, 2**22] and done == 2
    assert sorted(attempt for _, attempt in results) == [0, 1]


def test_a_group_is_requeued_as_one(two_hosts):
    two_hosts.driver.set(2)
    body = """
        group = PlacementGroup([Resources(), Resources()], "SPREAD")
        def rank():
            return hold(context().rank), context().attempt, context().host
        show(pool.apply(rank, resources=group, retries=0))
    """
    program = launch(two_hosts, "plain", body)
    wait_for_tasks(two_hosts, 2)
    two_hosts.network.crash("hostb")
    wait_for_tasks(two_hosts, 4)
    release(two_hosts)
    assert shown(program.wait(check=True)) == [[[0, 1, "hosta"], [1, 1, "hosta"]]]


def test_a_task_that_kills_its_workers_fails_after_three(local):
    local.driver.set(4)
    top = """
        def kill_own_pe(number):
            return os.abort() if number == 2 else number
    """
    body = """
        with raises(TaskCrashedError, "3 workers that were lost") as caught:
            pool.map(kill_own_pe, range(6), isolate=False, retries=0)
        show([sorted(caught.error.partial_results), pool.size])
    """
    assert shown(launch(local, "Charm4py", body, top).wait(check=True)) == [[[0, 1, 3, 4, 5], 1]]


def test_the_calls_of_a_lost_task_are_cancelled(local):
    local.driver.set(2)
    top = """
        @coro
        def parent():
            Path(f"parent.{context().attempt}").write_text(str(os.getpid()))
            return pool.map(hold, [f"child{context().attempt}"], resources=Resources(gpus=0))
    """
    program = launch(local, "Charm4py", "show(pool.apply(parent))", top)
    wait_for_tasks(local, 1)
    (child,) = held(local)
    local.kill(local.process(int((local.directory / "parent.0").read_text())))
    wait_until(lambda: started(local, "child1.*"))
    wait_until(lambda: not child.is_running())
    release(local)
    assert shown(program.wait(check=True)) == [["child1"]]


OWN_CHARE = """
    import psutil
    from support import fence, roles

    class Own(Chare):
        def where(self):
            return charm.myPe()
"""


@pytest.mark.parametrize(
    ("before", "after", "goes_on"),
    [
        ("own = Group(Own)", "", False),
        ("own = Chare(Own, onPE=2)", "", False),
        ("", "Group(Own).where(ret=True).get()", False),
        ("", "charm.waitQD()", False),
        ("", "charm.thisProxy[2].myPe(ret=True).get()", False),
        (
            "charm.thisProxy.updateGlobals({'A': 1}, awaitable=True).get(); charm.waitQD(); "
            "own = Chare(Own, onPE=1); own.where(ret=True).get(); "
            "charm.sleep(4)  # What was broadcast just before a loss may not have arrived.",
            "assert own.where(ret=True).get() == 1; charm.sleep(0.01)",
            True,
        ),
    ],
)
def test_the_programs_own_chares_never_wait_for_a_lost_pe(local, before, after, goes_on):
    local.driver.set(2)
    body = f"""
        {before}
        die = lambda: context().pe == 2 and fence.kill(roles.worker_of(psutil.Process()))
        meeting = lambda n: (context().attempt or meet("both", n, 2), die())
        pool.map(meeting, range(2))
        show("survived")
        {after}
    """
    program = launch(local, "Charm4py", body, OWN_CHARE).wait()
    assert program.returncode == (not goes_on), program.output
    assert ("own chares, broadcasts or quiescence need it" in program.output) != goes_on
    assert bool(shown(program)) == bool(after)
    local.wait_until_no_process_is_left()


def test_the_exit_does_not_wait_for_a_host_that_has_just_crashed(two_hosts):
    two_hosts.driver.set(1)
    body = "show(pool.map(abs, [-1, -2]))\nuntil(Path('release').exists)"
    program = launch(two_hosts, "Charm4py", body, "configure(host_timeout=600)")
    wait_until(lambda: shown(program))
    two_hosts.network.crash("hostb")
    release(two_hosts)
    program.wait(check=True)
    two_hosts.wait_until_no_process_is_left()


def test_what_charm_resends_to_a_crashed_host_stays_out_of_the_send_buffer(two_hosts):
    """There it would wait for ARP, and once the buffer is full every send would block."""
    two_hosts.driver.set(1)
    body = """
        future = pool.map_async(hold, range(2))
        until(Path("crashed").exists)
        pool.drain("hostb")
    """
    program = launch(two_hosts, "Charm4py", body, "configure(host_timeout=600)")
    wait_for_tasks(two_hosts, 2)
    two_hosts.network.crash("hostb")
    (two_hosts.directory / "crashed").touch()
    program.wait_for_output("Draining")  # A message for hostb is now unacknowledged.

    def has_stopped_asking():
        return "FAILED" in two_hosts.spawn("ip", "neighbour", "show", "10.77.0.2").wait().output

    wait_until(lambda: all(has_stopped_asking() for _ in range(10)))


def test_a_slurm_job_outlives_two_of_five_hosts_and_one_more_worker(five_hosts, tmp_path_factory):
    five_hosts.driver.set(daemons.GPUS_PER_NODE)
    body = """
        long = pool.apply_async(hold, ["long"], resources=Resources(device="hostb:0"), retries=0)
        results = pool.map(hold, range(60), retries=0)
        Path("release").touch()
        show([results, long.get(), pool.size])
    """
    five_hosts.write("app.py", app(body, "configure(host_timeout=8)"))
    folder = tmp_path_factory.mktemp("slurm")  # Short enough for the paths of its sockets.
    with daemons.slurm(five_hosts.network, folder) as configuration:
        five_hosts.environment["SLURM_CONF"] = str(configuration)
        template = five_hosts.cli("jobscript", "--nodes=5", "--gpus-per-node=2", "app.py")
        job = Job(five_hosts, five_hosts.write("job.sh", template.output))
        wait_for_tasks(five_hosts, 10)
        five_hosts.kill(worker_on(five_hosts, "hostc"))
        for host in "hostd", "hoste":
            five_hosts.network.crash(host)
            down = f"NodeName={host}", "State=DOWN", "Reason=crashed"
            five_hosts.spawn("scontrol", "update", *down).wait(check=True)  # As SlurmdTimeout does.
        job.wait_for_log(" is lost", 3)
        for number in range(60):
            (five_hosts.directory / f"release.{number}").touch()
        job.wait(0)
        assert f"SHOWN {json.dumps([list(range(60)), 'long', 5])}" in job.log
        assert list(started(five_hosts, "long.*")) == ["long.0.hostb"]
        assert len(started(five_hosts)) == 61 + 5
        five_hosts.wait_until_no_process_is_left()
