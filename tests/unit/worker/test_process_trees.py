"""How a runner's process starts, and how what it leaves behind is ended."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from charm_gpusched.base.processes import reaper, sessions
from charm_gpusched.worker.process import _runner_command
from support.cases import until


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_reaper_ends_descendants_of_any_depth_and_session():
    report, far_end = os.pipe()
    inner = "setsid sh -c 'sleep 60 & echo $!; wait' & wait"
    words = [reaper.__file__, str(os.getpid()), str(far_end), "/bin/sh", "-c", inner]
    options = {"stdout": subprocess.PIPE, "pass_fds": [far_end]}
    with subprocess.Popen([sys.executable, "-I", *words], **options) as child:
        os.close(far_end)
        sleeper = psutil.Process(int(child.stdout.readline()))
        child.send_signal(reaper.KILL)
    with open(report, "rb") as file:
        assert file.read() == reaper.KILLED and is_gone(sleeper)


@pytest.mark.parametrize("is_reaped", [False, True])
def test_a_session_is_killed_only_while_its_leader_is_held(is_reaped):
    command = ["sh", "-c", "sleep 60 & echo $!"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as leader:
        sleeper = psutil.Process(int(leader.stdout.readline()))
        os.waitid(os.P_PID, leader.pid, os.WEXITED | os.WNOWAIT)
        if is_reaped:
            leader.wait()
        assert sessions.session_members(leader) == ([] if is_reaped else [sleeper])
        sleeper.send_signal(signal.SIGKILL) if is_reaped else sessions.kill_session(leader)
        until(lambda: is_gone(sleeper))


def test_a_runner_imports_nothing_from_its_working_directory(tmp_path, monkeypatch):
    for name in "json", "random", "re", "enum":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module was run')")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if os.path.isabs(entry)])
    ended = subprocess.run(_runner_command(()), cwd=tmp_path, capture_output=True, text=True)
    assert "RunnerDescriptors" in ended.stderr  # It has got as far as missing those.


def test_a_runner_gets_the_interpreters_options():
    show = "import sys; print(sys.flags, sys.warnoptions, sys._xoptions, flush=True)"
    again = (
        "import os; from charm_gpusched.base.processes.environment import interpreter_flags; "
        f"os.execv(sys.executable, [sys.executable, *interpreter_flags(), '-c', {show!r}])"
    )
    options = "-OO", "-b", "-s", "-Wignore::UserWarning", "-Xutf8", "-Xint_max_str_digits=5000"
    printed = subprocess.check_output([sys.executable, *options, "-c", f"{show}; {again}"])
    first, second = printed.splitlines()
    assert first == second
