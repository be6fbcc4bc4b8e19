"""The tests can signal only their own processes, and they see all of those."""

import contextlib
import re
import signal
import subprocess
import sys

import psutil
import pytest

from support import fence, roles
from support.apps import held, start_in, started
from support.conditions import wait_until
from support.machines import TESTS


@pytest.fixture(params=[{}, {fence.MARK: "of another test"}], ids=["unmarked", "marked otherwise"])
def bystander(request):
    """A process outside every host and without this test's mark, which answers while it lives."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    env = {"LANG": "C", **request.param}
    with subprocess.Popen(["cat"], env=env, start_new_session=True, **pipes) as process:
        yield process


def answers(bystander):
    bystander.stdin.write(b"?")
    return bystander.stdout.read(1) == b"?"


def test_only_a_process_with_the_tests_mark_gets_a_signal(local, bystander):
    stranger, own = psutil.Process(bystander.pid), local.spawn("sleep", "600")
    with pytest.raises(fence.NotOursError):
        local.kill(stranger)
    with pytest.raises(fence.NotOursError):
        fence.signal_group(stranger, signal.SIGKILL, local.environment[fence.MARK])
    with pytest.raises(psutil.NoSuchProcess):
        local.process(bystander.pid)
    local.kill(local.process(wait_until(local.processes)[0].pid))
    assert own.wait().returncode == -signal.SIGKILL and answers(bystander)
    with pytest.raises(psutil.NoSuchProcess):
        local.kill(own)


def test_a_tests_program_is_refused_too(local, bystander):
    source = "import psutil, sys, support.fence as f; f.kill(psutil.Process(int(sys.argv[1])))"
    own = local.spawn("sleep", "600")
    refused = local.spawn(sys.executable, "-c", source, bystander.pid).wait()
    assert "NotOursError" in refused.output and answers(bystander)
    local.spawn(sys.executable, "-c", source, own.pid).wait(check=True)
    assert own.wait().returncode == -signal.SIGKILL


def test_a_host_sees_only_its_own_processes_and_a_crash_ends_only_those(two_hosts, bystander):
    def names_seen_from(host):
        listing = two_hosts.spawn("sh", "-c", "grep -h '' /proc/[0-9]*/comm", host=host).wait()
        return listing.output.split()

    neighbour = two_hosts.spawn("tail", "-f", "/dev/null", host="hosta")
    # An orphan in a session of its own, without the mark.
    two_hosts.spawn("env", "-i", "setsid", "--fork", "sleep", "600", host="hostb").wait(check=True)
    wait_until(lambda: "sleep" in names_seen_from("hostb") and "tail" in names_seen_from("hosta"))
    assert not {"cat", "tail"} & set(names_seen_from("hostb"))
    (orphan,) = two_hosts.network.processes("hostb")
    assert set(two_hosts.leftovers()) == {orphan, neighbour.process}

    two_hosts.network.crash("hostb")
    wait_until(lambda: not orphan.is_running())
    assert neighbour.returncode is None and answers(bystander)
    assert "sleep" not in names_seen_from("hostb") and "sh" in names_seen_from("hostb")


def test_a_login_gives_the_commands_output_and_exit_code(two_hosts):
    login = two_hosts.spawn(two_hosts.remote_shell, "hostb", "hostname; exit 3").wait()
    assert (login.output, login.returncode) == ("hostb\n", 3)


def check_that_every_role_is_found(machines, runner, host=None):
    agent, processes = machines.agent(host), machines.processes(host)
    assert runner in roles.runners(processes)
    assert roles.workers(processes) == [roles.worker_of(runner)]
    assert [watchdog.parent() for watchdog in roles.watchdogs(processes)] == [agent]
    with pytest.raises(pytest.fail.Exception):
        machines.wait_until_no_process_is_left(timeout=0)


@pytest.mark.parametrize("form", ["plain", "Charm4py", "charmrun"])
def test_every_process_of_a_run_has_the_mark_by_which_leftovers_are_found(local, form):
    local.driver.set(1)
    program = start_in(form, local, "pool.map(hold, 'a')")
    wait_until(lambda: started(local))
    (runner,) = held(local)
    check_that_every_role_is_found(local, runner)

    def overlooked():
        others = set(program.process.children(recursive=True)) - set(local.processes())
        with contextlib.suppress(psutil.NoSuchProcess):
            others = [process for process in others if process.status() != psutil.STATUS_ZOMBIE]
        return others

    wait_until(lambda: not overlooked(), explain=overlooked)


@pytest.mark.parametrize("form", ["plain", "Charm4py", "charmrun"])
def test_so_has_every_process_on_the_hosts(two_hosts, form):
    two_hosts.driver.set(1)
    start_in(form, two_hosts, "pool.map(hold, 'ab')")
    wait_until(lambda: len(started(two_hosts)) == 2, 60)
    for host in two_hosts.hosts:
        (runner,) = held(two_hosts, f"*.{host}.*")
        check_that_every_role_is_found(two_hosts, runner, host)
        wait_until(
            lambda h=host: set(two_hosts.network.processes(h)) == set(two_hosts.processes(h))
        )


def test_no_end_to_end_test_sends_a_signal_past_the_fence():
    direct = re.compile(
        r"\bos\.kill|\.kill\(\)|\.suspend\(\)|\.send_signal\([^,()]*\)|process\.term"
    )
    assert direct.search((TESTS / "support" / "fence.py").read_text())
    files = [path for path in (TESTS / "e2e").rglob("*.py") if path.name != "test_fence.py"]
    assert files and [path.name for path in files if direct.search(path.read_text())] == []
