"""A run that is stopped, as by Ctrl-Z, loses nothing."""

import contextlib
import signal
import time

import psutil
import pytest

from support.apps import app, held, script, shown, start_in, started
from support.conditions import wait_until
from support.roles import worker_of
from support.terminal import Terminal

CTRL_Z = "\x1a"
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


@contextlib.contextmanager
def typed_into_a_shell(machines, command):
    terminal = Terminal(machines, "bash", "--norc", PS1="ready> ", TERM="xterm")
    with contextlib.closing(terminal):
        terminal.answer("ready> ", f"{command}\n")
        yield terminal
        terminal.type("exit\n")
        terminal.process.wait(30)


def press_ctrl_z(terminal, machines):
    """And wait until the runners and their workers have stopped."""
    runners = held(machines)
    processes = runners + list(map(worker_of, runners))
    terminal.type(CTRL_Z)
    terminal.expect("Stopped")
    wait_until(lambda: {process.status() for process in processes} == {psutil.STATUS_STOPPED})


@pytest.mark.parametrize("frame", [app, script])
def test_ctrl_z_stops_the_tasks_on_every_host_and_fg_resumes_them(two_hosts, frame):
    two_hosts.driver.set(1)
    body = "show([pool.map(hold, 'ab', timeout=600), pool.size])"
    two_hosts.write("app.py", frame(body, "configure(host_timeout=2)"))
    with typed_into_a_shell(two_hosts, "charm-gpusched run --nodelist nodes app.py") as terminal:
        wait_until(lambda: len(started(two_hosts)) == 2)
        press_ctrl_z(terminal, two_hosts)
        time.sleep(3)  # Longer than a single PE may be stopped.
        two_hosts.write("release", "")
        terminal.type('fg; echo "code $?"\n')
        terminal.expect('SHOWN [["a", "b"], 2]')
        terminal.expect("code 0")
    assert len(started(two_hosts)) == 2
    two_hosts.wait_until_no_process_is_left()


def test_a_host_that_is_cut_off_meanwhile_never_resumes_its_tasks(two_hosts):
    two_hosts.driver.set(1)
    body = "show([pool.map(hold, 'ab', retries=0), pool.size])"
    two_hosts.write("app.py", app(body, "configure(host_timeout=2)"))
    with typed_into_a_shell(two_hosts, "charm-gpusched run --nodelist nodes app.py") as terminal:
        wait_until(lambda: len(started(two_hosts)) == 2)
        press_ctrl_z(terminal, two_hosts)
        (runner,) = held(two_hosts, "*.hostb.*")
        two_hosts.network.cut("hostb")
        wait_until(lambda: not runner.is_running())
        two_hosts.write("release", "")
        terminal.type('fg; echo "code $?"\n')
        terminal.expect('SHOWN [["a", "b"], 1]')
        terminal.expect("code 0")


def test_a_bar_gives_the_cursor_back_each_time(local):
    local.driver.set(1)
    local.write("app.py", app("show(pool.map(hold, 'a'))"))
    with typed_into_a_shell(local, "charm-gpusched run app.py") as terminal:
        for _ in range(2):
            terminal.expect(HIDE_CURSOR)
            press_ctrl_z(terminal, local)
            assert terminal.screen.rfind(SHOW_CURSOR) > terminal.screen.rfind(HIDE_CURSOR)
            terminal.type("fg\n")
        local.write("release", "")
        terminal.expect('SHOWN ["a"]')


@pytest.mark.parametrize(("frame", "name"), [(app, "TERM"), (app, "KILL"), (script, "KILL")])
def test_a_stopped_run_that_is_killed_leaves_nothing(local, frame, name):
    local.driver.set(1)
    local.write("app.py", frame("pool.map(hold, 'a')"))
    with typed_into_a_shell(local, "charm-gpusched run app.py") as terminal:
        wait_until(lambda: started(local))
        press_ctrl_z(terminal, local)
        terminal.type(f"kill -{name} %1\n")
        wait_until(lambda: [process.pid for process in local.processes()] == [terminal.process.pid])
        terminal.type("jobs\n")


@pytest.mark.parametrize("form", ["plain", "charmrun"])
def test_time_for_which_all_processes_are_stopped_does_not_count(local, form):
    local.driver.set(2)
    body = "show([pool.map(hold, 'ab', timeout=5), pool.size])"
    program = start_in(form, local, body, "configure(host_timeout=2)")
    wait_until(lambda: len(started(local)) == 2)
    processes = local.processes()
    assert set(held(local)) < set(processes)
    for process in processes:
        local.send_signal(process, signal.SIGSTOP)
    time.sleep(6)
    for process in processes:
        local.send_signal(process, signal.SIGCONT)
    local.write("release", "")
    assert shown(program.wait(check=True)) == [[["a", "b"], 2]]
