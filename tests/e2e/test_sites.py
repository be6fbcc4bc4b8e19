"""Machines and networks as people have them. test_slurm.py has the SLURM sites."""

import os
import signal
import sys

import pytest

from support.apps import app, shown
from support.conditions import require, wait_until
from support.driver import GIB, FakeGpu

MIB = 2**20

ECHO_ON_HOSTB = """
    show("started")
    for size in 3000, 2**20:
        item = os.urandom(size)
        show(pool.map(bytes, [item], resources=Resources(device="hostb")) == [item])
"""


def test_a_network_that_drops_fragments(two_hosts):
    two_hosts.driver.set(1)
    two_hosts.network.drop_fragments()
    two_hosts.write("app.py", app(ECHO_ON_HOSTB))
    run = "run", "--nodelist=nodes", "app.py"
    assert shown(two_hosts.cli(*run)) == ["started", True, True]
    plain = two_hosts.run(app(ECHO_ON_HOSTB), 4, args=["+max_dgram_size", 1400, "+window_size", 64])
    assert shown(plain) == ["started", True, True]
    assert two_hosts.network.fragments_dropped() == 0

    large = two_hosts.spawn("charm-gpusched", *run, env={"CHARM_GPUSCHED_DATAGRAM_SIZE": 9000})
    wait_until(two_hosts.network.fragments_dropped, explain=lambda: large.output)
    assert True not in shown(large)


@pytest.mark.parametrize("start", ["charm-gpusched run app.py", "charmrun +p3 app.py ++local"])
def test_openmp_binding_at_import_does_not_shrink_the_host(local, start):
    cpus = os.sched_getaffinity(0)
    require(len(cpus) > 1, "needs two CPUs")
    local.driver.set(2)
    # What importing PyTorch does, with the same library.
    top = "import ctypes; ctypes.CDLL('libgomp.so.1'); AT_TOP = len(os.sched_getaffinity(0))"
    body = """
        def cores(_):
            return sorted(os.sched_getaffinity(0))

        show(AT_TOP)
        show(pool.map(cores, [0, 1], resources=lambda gpu: Resources(device=str(gpu))))
        show(pool.map(abs, [1], resources=Resources(cpus=2)))
    """
    local.write("app.py", app(body, top))
    run = local.spawn(*start.split(), env={"OMP_PROC_BIND": "true"}).wait(check=True)
    at_top, (first, second), with_two_cpus = shown(run)
    assert at_top == 1 and not set(first) & set(second) and with_two_cpus == [1]


def test_a_reading_tells_graphics_from_computing(local):
    desktop = {"total": 8 * GIB, "graphics": 900 * MIB}
    cards = [
        (FakeGpu(**desktop), 900),
        (FakeGpu(**desktop, processes={os.getpid(): 2 * GIB}), 900),
        (FakeGpu(**desktop, processes={os.getpid(): None}), 900),
        (FakeGpu(used=900 * MIB, display_active=True, processes_error=3), 900),
        (FakeGpu(used=900 * MIB), 0),
    ]
    local.driver.set([card for card, _ in cards])
    source = """
from charm_gpusched.hosts import nvml, usage
print("SHOWN", [usage.read_gpu(gpu, []).graphics >> 20 for gpu in nvml.list_gpus()[0]])
"""
    run = local.spawn(sys.executable, "-c", source).wait(check=True)
    assert shown(run) == [[mebibytes for _, mebibytes in cards]]


def test_a_reading_tells_whose_the_memory_is(local):
    """Each card has a desktop, and 1 GiB that a process in another container holds."""
    local.driver.set([FakeGpu(graphics=900 * MIB, used=GIB)] * 3)
    source = """
import json, os, subprocess, sys
from charm_gpusched.hosts import nvml, usage
from support import fake_cuda

gpus, me = nvml.list_gpus().gpus, os.getpid()
for gpu, kind in zip(gpus, ["plain", "managed", "graphics"]):
    fake_cuda.allocate(8 << 30, gpu.uuid, kind)
    both = usage.read_gpu(gpu, [me]), usage.read_gpu(gpu, [me], caller_pid=me)
    print("SHOWN", [[round(n / 2**20) for n in (r.own, r.caller, r.graphics)] for r in both])

hold = "from support.fake_cuda import *; allocate(1 << 30); print(flush=True); input()"
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
command = sys.executable, "-c", hold
children = [subprocess.Popen(command, start_new_session=n, **pipes) for n in (False, True)]
[child.stdout.readline() for child in children]
reading = usage.read_gpu(gpus[0], [], caller_pid=me)
(foreign,) = reading.foreign
print("SHOWN", json.dumps([reading.caller >> 30, foreign.pid == children[1].pid]))
[child.communicate(b"\\n") for child in children]
"""
    *kinds, with_children = shown(local.spawn(sys.executable, "-c", source).wait(check=True))
    assert kinds == [[[8192, 0, 1924], [0, 8192, 1924]]] * 3
    assert with_children == [9, True]  # Another pool of the caller's has a session of its own.


def test_a_stopped_run_says_last_what_was_done(local):
    local.driver.set(1)
    body = """
        pool.map(abs, range(3))
        pool.apply_async(hold, ["a"])
        until(lambda: "hold" in str(connect().status()["running"]), charm.sleep)
        show("held")
        charm.sleep(600)
    """
    local.write("app.py", app(body))
    run = local.spawn("charm-gpusched", "run", "app.py")
    run.wait_for_output("held")
    local.send_signal(run, signal.SIGTERM)
    last = run.wait().output.splitlines()[-1]
    assert last.startswith("charm-gpusched: Stopped by SIGTERM: 3 tasks done")
    assert "1 left unfinished" in last and "checkpoint=DIRECTORY" in last
