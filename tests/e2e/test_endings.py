"""However a run ends, it leaves nothing behind, and it never hangs."""

import pytest

from support.apps import app, held, shown, started
from support.conditions import wait_until
from support.roles import worker_of

ENDS_AT_A_LOSS = "configure(host_timeout=3, survive_losses=False)"
FAMILY = """
    def with_family(name):
        os.system("setsid sleep 600 >/dev/null 2>&1 &")
        return hold(name)

    def start_families():
        big = pool.put(bytes(2**20))
        future = pool.map_async(lambda name: big and with_family(name), range(pool.size))
        until(lambda: len(list(Path().glob("started.*"))) == pool.size, charm.sleep)
        return future
"""


def tasks_and_their_children(machines):
    runners = held(machines)
    reapers = [runner.parent() for runner in runners]
    # The children have left their sessions, and so the reapers have adopted them.
    family = [process for reaper in reapers for process in reaper.children(recursive=True)]
    assert len(family) == 2 * len(runners)
    return family


@pytest.mark.parametrize(
    ("ending", "code"), [("charm.exit()", 0), ("sys.exit(4)", 4), ("1 / 0", 1)]
)
def test_runners_have_gone_when_the_program_has(local, ending, code):
    body = f"start_families()\nshow('up')\nuntil(Path('end').exists, charm.sleep)\n{ending}"
    program = local.start(app(body, FAMILY), 3)
    program.wait_for_output("SHOWN")
    family = tasks_and_their_children(local)
    local.write("end", "")
    assert program.wait().returncode == code
    assert not any(process.is_running() for process in family)


def test_a_runner_that_never_takes_its_task_times_out(local):
    body = """
        import psutil, signal
        from support import fence
        runner = psutil.Process(pool.apply_async(os.getpid, timeout=1).get())
        fence.send_signal(runner, signal.SIGSTOP)
        with raises(TaskTimeoutError):
            pool.apply_async(os.getpid, timeout=1).get()
        show(pool.map(abs, [-1]))
    """
    assert shown(local.run(app(body), 2)) == [[1]]


def test_a_forgotten_exit_is_pointed_out(local):
    local.start(app("pool.map(abs, [1])\nreturn"), 2).wait_for_output("main() has returned")


@pytest.mark.parametrize("victim", ["charmrun", "scheduler", "worker"])
def test_sigkill_leaves_no_orphan_even_while_main_computes(two_hosts, victim):
    two_hosts.driver.set(1)
    body = "start_families()\nshow(os.getpid())\nimport ctypes; ctypes.PyDLL(None).sleep(600)"
    program = two_hosts.start(app(body, FAMILY), 4)
    (scheduler,) = wait_until(lambda: shown(program))
    (runner,) = held(two_hosts, "*.hostb.*")
    victims = {
        "charmrun": program.charmrun,
        "scheduler": two_hosts.process(scheduler),
        "worker": worker_of(runner),
    }
    two_hosts.kill(victims[victim])
    two_hosts.wait_until_no_process_is_left(timeout=5)
    assert program.wait().returncode != 0
    for host in two_hosts.hosts:
        assert two_hosts.spawn("ls", "-A", "/dev/shm", host=host).wait(check=True).output == ""


@pytest.mark.parametrize("waiting_for", ["pool.map(hold, range(2))", "charm.sleep(600)"])
def test_without_survive_losses_a_cut_link_ends_the_run_on_both_sides(two_hosts, waiting_for):
    two_hosts.driver.set(1)
    body = f"pool.size\ncharm.sleep(1)\nshow('up')\n{waiting_for}"
    program = two_hosts.start(app(body, ENDS_AT_A_LOSS), 4)
    wait_until(lambda: shown(program))
    two_hosts.network.cut("hostb")
    assert program.wait().returncode != 0 and "Host hostb is lost" in program.output
    two_hosts.wait_until_no_process_is_left()


@pytest.mark.parametrize(("host", "change"), [("hostb", "set eth0 down"), ("hosta", "del eth0")])
def test_an_interface_that_goes_away_ends_the_run(two_hosts, host, change):
    """Without a route, Charm++ itself never returns from sending."""
    two_hosts.driver.set(1)
    top = ENDS_AT_A_LOSS if host == "hostb" else "configure(host_timeout=3)"
    program = two_hosts.start(app("pool.map(hold, range(2))", top), 4)
    wait_until(lambda: len(started(two_hosts)) == 2)
    two_hosts.spawn("ip", "link", *change.split(), host=host).wait(check=True)
    assert program.wait().returncode != 0 and "Host hostb is lost" in program.output
    two_hosts.wait_until_no_process_is_left()


def test_a_main_that_computes_is_not_a_lost_host(two_hosts):
    two_hosts.driver.set(1)
    body = """
        future = pool.map_async(hold, range(2))
        until(lambda: len(list(Path().glob("started.*"))) == 2, charm.sleep)
        import ctypes
        ctypes.PyDLL(None).sleep(5)  # Longer than host_timeout, holding the GIL.
        charm.sleep(0.5)
        Path("release").touch()
        show(future.get())
    """
    assert shown(two_hosts.run(app(body, "configure(host_timeout=3)"), 4)) == [[0, 1]]
