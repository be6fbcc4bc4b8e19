"""Which processes the watchdog signals."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from charm_gpusched.base.processes import reaper
from charm_gpusched.charm.liveness.local_pes import LocalPes, ProcessId
from support.conditions import wait_until

NAMESAKE = "import sys; open('/proc/self/comm', 'w').write(sys.argv[1]); sys.stdin.read()"
WORKER = """
import os, subprocess, sys
subprocess.Popen([sys.executable, sys.argv[1], str(os.getpid()), "2", "/bin/cat"])
sys.stdin.read()
"""


@pytest.fixture
def start():
    """Starts Python programs, all of which end when their standard input closes."""
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            child = subprocess.Popen([sys.executable, "-c", *arguments], stdin=subprocess.PIPE)
            stack.enter_context(child)
            stack.callback(child.kill)
            return child

        yield start


def test_it_ends_a_stopped_pes_runner_and_spares_a_namesake_of_its_reaper(start):
    worker = start(WORKER, reaper.__file__)
    namesake = start(NAMESAKE, reaper.name_for(worker.pid))
    wait_until(lambda: psutil.Process(namesake.pid).name() == reaper.name_for(worker.pid))
    family = psutil.Process(worker.pid).children
    _, runner = wait_until(lambda: len(found := family(recursive=True)) == 2 and found)
    pes = LocalPes({1: ProcessId.of(worker.pid)})
    wait_until(lambda: pes.end([1], signal.SIGSTOP, now=0) or pes.ended)
    assert pes.stopped() == {1} and not runner.is_running() and namesake.poll() is None


def test_a_pid_that_another_process_has_taken_counts_as_dead_and_is_not_signalled(start):
    successor = start("import sys; sys.stdin.read()")
    earlier = ProcessId.of(os.getpid())._replace(pid=successor.pid)
    pes = LocalPes({1: earlier})
    pes.end([1], signal.SIGKILL, now=0)
    successor.stdin.close()
    assert pes.dead() == pes.ended == {1} and successor.wait() == 0
